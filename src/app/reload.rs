//! Keeps a listener's certificates and users in step with their files, and with the config's.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use metrics::gauge;
use tokio::time::sleep;

use crate::base::{Error, FileSource, FileStamps, Reloading, Result, blocking};
use crate::config::Config;
use crate::protocol::tls::{Issuer, ServerTls};
use crate::protocol::{Address, Authenticator};
use crate::serve::proxy;
use crate::serve::tiered::ReaderProblems;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Half of a config can be valid, and lack some users. So it must first stay the same for this long.
const SETTLING_TIME: Duration = Duration::from_millis(200);

/// What a listener checks its clients with. Each part reloads alone, so that a bad password file
/// does not hold up a new certificate.
pub struct ListenerAccess {
    pub tls: Option<Arc<Reloading<ServerTls>>>,
    pub users: Option<Arc<Reloading<Authenticator>>>,
    issuer: Option<Arc<Reloading<Issuer>>>,
    config_file: Option<(PathBuf, FileStamps)>,
    /// These two may have come from flags.
    address: SocketAddr,
    upstream: Vec<Address>,
}

impl ListenerAccess {
    pub fn open(
        config: &Config,
        address: SocketAddr,
        proxy: Option<&proxy::Settings>,
    ) -> Result<Self> {
        config.issuer()?;
        Ok(Self {
            users: config.users(address)?.map(FileSource::open).transpose()?,
            tls: config.tls()?.map(FileSource::open).transpose()?,
            issuer: proxy.and_then(|it| Some(it.certificates.as_ref()?.issuer.clone())),
            config_file: config.file.clone(),
            address,
            upstream: config.serve.upstream.clone(),
        })
    }

    /// Reloads for ever. What fails to load is a problem until it is mended.
    pub async fn keep_current(mut self, problems: Arc<ReaderProblems>) {
        let note = |part: &str, reloaded: Result<bool>| match reloaded {
            Ok(has_changed) => {
                problems.clear(part);
                if has_changed {
                    tracing::info!("reloaded {part}");
                }
                0
            }
            Err(error) => {
                problems.report(
                    part,
                    None,
                    format_args!("cannot reload, so nothing has changed: {error}"),
                );
                1
            }
        };
        loop {
            let failures = note("the config", self.refresh_config().await)
                + note("the certificates", refresh(self.tls.as_deref()))
                + note("the users", refresh(self.users.as_deref()))
                + note("the issuer", refresh(self.issuer.as_deref()));
            gauge!("frostline_reload_failures").set(failures);
            self.show_expiries();
            sleep(POLL_INTERVAL).await;
        }
    }

    fn show_expiries(&self) {
        let tls = self.tls.as_ref().map(|tls| tls.get());
        for (role, expiry) in [
            ("server", tls.as_ref().map(|tls| tls.certificate.not_after)),
            ("crl", tls.and_then(|tls| tls.crls_expire_at)),
            ("issuer", self.issuer.as_ref().map(|issuer| issuer.get().certificate.not_after)),
        ] {
            let gauge =
                || gauge!("frostline_certificate_expiry_timestamp_seconds", "certificate" => role);
            expiry.inspect(|at| gauge().set((at.0 / 1000) as f64));
        }
    }

    async fn refresh_config(&mut self) -> Result<bool> {
        let Some((path, _)) = self.config_file.clone().filter(|(_, it)| !it.are_current()) else {
            return Ok(false);
        };
        let stamps = loop {
            let stamps = FileStamps::of([path.clone()]);
            sleep(SETTLING_TIME).await;
            if stamps.are_current() {
                break stamps;
            }
        };
        self.follow_config(&path)?;
        self.config_file = Some((path, stamps));
        Ok(true)
    }

    fn follow_config(&self, path: &Path) -> Result<()> {
        let mut config = blocking(|| Config::load(path))?;
        config.serve.upstream.clone_from(&self.upstream);
        let (tls, users, issuer) = (config.tls()?, config.users(self.address)?, config.issuer()?);
        if [tls.is_some(), users.is_some(), issuer.is_some()]
            != [self.tls.is_some(), self.users.is_some(), self.issuer.is_some()]
        {
            return Err(
                Error::usage("turning TLS or logins on or off needs a restart").at(path.display())
            );
        }
        replace_source(self.tls.as_deref(), tls);
        replace_source(self.users.as_deref(), users);
        replace_source(self.issuer.as_deref(), issuer);
        Ok(())
    }
}

fn refresh<T>(part: Option<&Reloading<T>>) -> Result<bool> {
    part.map_or(Ok(false), Reloading::refresh)
}

fn replace_source<T>(part: Option<&Reloading<T>>, source: Option<FileSource<T>>) {
    if let Some((part, source)) = part.zip(source) {
        part.replace_source(source);
    }
}
