//! Keeps a listener's certificates and users in step with their files, and with the config's.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use metrics::gauge;
use tokio::time::sleep;

use crate::base::{Error, FileSource, FileStamps, Reloading, Result, System, blocking};
use crate::config::{Config, ConfigFile};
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
    /// As it was at the start, but with the stamps of its last reload.
    config_file: Option<ConfigFile>,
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
        // Without an upstream, nothing else would refuse the keys that only a proxy has.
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
            self.show_expiries(&problems);
            sleep(POLL_INTERVAL).await;
        }
    }

    fn show_expiries(&self, problems: &ReaderProblems) {
        let tls = self.tls.as_ref().map(|tls| tls.get());
        let issuer = self.issuer.as_ref().map(|issuer| issuer.get());
        for (role, key, expiry) in [
            ("server", "[serve.tls] cert_file", tls.as_ref().map(|it| it.certificate.not_after)),
            ("crl", "[serve.client_certificates] crl_files", tls.and_then(|it| it.crls_expire_at)),
            (
                "issuer",
                "[serve.client_certificates] issuer_cert_file",
                issuer.map(|it| it.certificate.not_after),
            ),
        ] {
            let Some(expiry) = expiry else { continue };
            gauge!("frostline_certificate_expiry_timestamp_seconds", "certificate" => role)
                .set((expiry.0 / 1000) as f64);
            match expiry < System::real().now() {
                true => problems.report(
                    key,
                    None,
                    "it has expired, so clients cannot connect; renew it",
                ),
                false => problems.clear(key),
            }
        }
    }

    async fn refresh_config(&mut self) -> Result<bool> {
        let changed = self.config_file.as_ref().filter(|file| !file.stamps.are_current());
        let Some(file) = changed.cloned() else { return Ok(false) };
        let stamps = loop {
            let stamps = FileStamps::of([file.path.clone()]);
            sleep(SETTLING_TIME).await;
            if stamps.are_current() {
                break stamps;
            }
        };
        self.follow_config(&file)?;
        self.config_file.iter_mut().for_each(|file| file.stamps = stamps.clone());
        // The parts that it names report their own reloads.
        Ok(false)
    }

    fn follow_config(&self, file: &ConfigFile) -> Result<()> {
        let path = &file.path;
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
        for key in config.file.iter().flat_map(|newer| file.keys_awaiting_restart(newer)) {
            tracing::warn!(
                key,
                "this key of the config has changed, and only a restart applies that"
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
