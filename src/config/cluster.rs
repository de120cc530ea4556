//! The `[cluster]` table: Frostline's own login, and the work that needs it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use url::{Host, Url};

use super::settings::{bytes_or, duration_or, require};
use super::{Config, keys};
use crate::base::{Error, Result, System, blocking};
use crate::client::{self, Credentials, MskSigner, SecretSource, Tcp, TokenEndpoint};
use crate::maintain::cluster::ClusterSettings;
use crate::offload;
use crate::protocol::{Address, Secret, tls};
use crate::store::{self, AwsCredentials};

const METADATA_INTERVAL: Duration = Duration::from_secs(60);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(250);

impl Config {
    /// Applies `--cluster`, if it was given.
    pub fn set_bootstrap(&mut self, bootstrap: Vec<Address>) {
        if !bootstrap.is_empty() {
            self.cluster.get_or_insert_default().bootstrap = bootstrap;
        }
    }

    /// `None` without a `[cluster]` table.
    pub fn client(&self) -> Result<Option<client::Settings>> {
        let Some(keys) = &self.cluster else { return Ok(None) };
        require(!keys.bootstrap.is_empty(), "name a broker with --cluster, or cluster.bootstrap")?;
        let tls = keys.tls.as_ref().map(|keys| keys.open("cluster.tls")).transpose()?;
        let credentials =
            keys.sasl.as_ref().map(|sasl| sasl.credentials(keys.allow_plaintext_passwords));
        let credentials = credentials.transpose().map_err(|error| error.at("cluster.sasl"))?;
        Ok(Some(client::Settings {
            bootstrap: keys.bootstrap.clone(),
            logs_in_only_on_loopback: tls.is_none() && !keys.allow_plaintext_passwords,
            network: Arc::new(Tcp::new(tls)),
            credentials: credentials.map(Arc::new),
        }))
    }

    /// `None` unless the offloader is to read over the protocol.
    pub(super) fn cluster_source(&self) -> Result<Option<offload::ClusterSource>> {
        let keys = &self.offload;
        if !keys.from_cluster {
            return Ok(None);
        }
        require(
            keys.log_dirs.is_empty(),
            "an offloader reads either log dirs or a cluster; remove --log-dir and offload.log_dirs, \
             or --cluster and offload.from_cluster",
        )?;
        let client = self
            .client()?
            .ok_or_else(|| Error::usage("name a broker with --cluster, or cluster.bootstrap"))?;
        let default = offload::ClusterSource::new(client);
        let fetch_rate = keys.fetch_rate.map(|size| size.0);
        require(fetch_rate != Some(0), "offload.fetch_rate must be above zero, or left out")?;
        // Records count as pending only from the next poll.
        let quarter_lag = keys.max_lag.map_or(Duration::MAX, |lag| lag.0 / 4);
        Ok(Some(offload::ClusterSource {
            rack: keys
                .rack
                .as_deref()
                .map(str::trim)
                .filter(|it| !it.is_empty())
                .map(str::to_owned),
            segment_size: self.segment_size()?,
            fetch_bytes_per_second: fetch_rate,
            poll_interval: quarter_lag.clamp(MIN_POLL_INTERVAL, default.poll_interval),
            ..default
        }))
    }

    fn segment_size(&self) -> Result<u64> {
        let size = bytes_or(self.offload.segment_size, offload::ClusterSource::SEGMENT_SIZE);
        require(
            (1 << 20..=1 << 30).contains(&size),
            "offload.segment_size must be from 1MiB to 1GiB",
        )
        .map(|()| size)
    }

    pub fn cluster_maintenance(&self) -> Result<ClusterSettings> {
        let interval = self.maintain()?.interval;
        let empty_table = keys::Maintain::default();
        let keys = self.maintain.as_ref().unwrap_or(&empty_table);
        let metadata_interval =
            duration_or(keys.metadata_interval, interval.min(METADATA_INTERVAL));
        require(!metadata_interval.is_zero(), "maintain.metadata_interval must be above zero")?;
        let mut sidecar = offload::Settings::new(Vec::new(), PathBuf::new());
        sidecar.max_lag = duration_or(self.offload.max_lag, sidecar.max_lag);
        sidecar.takeover_after = duration_or(self.offload.takeover_after, sidecar.takeover_after);
        Ok(ClusterSettings {
            policies: self.policies()?,
            topics: self.offloaded_topics()?,
            longest_wait: sidecar.longest_wait(),
            segment_size: self.segment_size()?,
            interval,
            metadata_interval,
            read_back: keys.read_back,
            dry_run: false,
        })
    }

    /// The rules that turn eviction on, each as its position and its pattern.
    pub fn evicting_rules(&self) -> Result<Vec<(usize, &str)>> {
        let policies = self.policies()?.0;
        let patterns = self.topics.iter().map(|rule| rule.pattern.text.as_str()).enumerate();
        Ok(patterns.filter(|&(nth, _)| !policies[nth].1.local_retention.is_unlimited()).collect())
    }
}

impl keys::Sasl {
    fn credentials(&self, allows_plaintext: bool) -> Result<Credentials> {
        let mechanism = self.mechanism.trim().to_uppercase();
        require(
            self.region.is_none() || mechanism == "AWS_MSK_IAM",
            "only AWS_MSK_IAM takes a region",
        )?;
        let with_password: fn(String, SecretSource) -> Credentials = match mechanism.as_str() {
            "AWS_MSK_IAM" => return self.msk_credentials(),
            "PLAIN" => |username, password| Credentials::Plain { username, password },
            "SCRAM-SHA-256" => |username, password| Credentials::ScramSha256 { username, password },
            "SCRAM-SHA-512" => |username, password| Credentials::ScramSha512 { username, password },
            "OAUTHBEARER" => return self.token_credentials(allows_plaintext),
            _ => {
                return Err(Error::usage(
                    "mechanism must be PLAIN, SCRAM-SHA-256, SCRAM-SHA-512, OAUTHBEARER or AWS_MSK_IAM",
                ));
            }
        };
        require(
            self.token_file.is_none() && !self.has_endpoint_keys() && self.extensions.is_empty(),
            "this mechanism takes only username, and password or password_file",
        )?;
        let username = self.username.clone().filter(|name| !name.is_empty());
        let username = username.ok_or_else(|| Error::usage("this mechanism needs a username"))?;
        Ok(with_password(username, secret_source("password", &self.password, &self.password_file)?))
    }

    fn has_password_keys(&self) -> bool {
        self.username.is_some() || self.password.is_some() || self.password_file.is_some()
    }

    fn msk_credentials(&self) -> Result<Credentials> {
        require(
            !self.has_password_keys()
                && self.token_file.is_none()
                && !self.has_endpoint_keys()
                && self.extensions.is_empty(),
            "AWS_MSK_IAM takes only region; its credentials come from the AWS_* variables, or the machine's role",
        )?;
        let variables = store::environment();
        let variable = |wanted| {
            variables
                .iter()
                .find(|(name, value)| name == wanted && !value.is_empty())
                .map(|it| &it.1)
        };
        let region =
            self.region.as_ref().or(variable("AWS_REGION")).or(variable("AWS_DEFAULT_REGION"));
        let region = region.map(|it| it.trim().to_lowercase()).unwrap_or_default();
        let is_name =
            !region.is_empty() && region.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
        require(is_name, "AWS_MSK_IAM needs the cluster's region, such as region = \"eu-west-1\"")?;
        let credentials = blocking(|| AwsCredentials::from_variables(&variables))?;
        let token = SecretSource::Msk(MskSigner { region, credentials, system: System::real() });
        Ok(Credentials::OAuthBearer { token, extensions: Default::default() })
    }

    fn has_endpoint_keys(&self) -> bool {
        self.token_url.is_some()
            || self.token_ca_file.is_some()
            || self.client_id.is_some()
            || self.client_secret.is_some()
            || self.client_secret_file.is_some()
            || self.scope.is_some()
    }

    fn token_credentials(&self, allows_plaintext: bool) -> Result<Credentials> {
        let usage = || {
            Error::usage(
                "OAUTHBEARER takes either token_file, or token_url with client_id and client_secret_file",
            )
        };
        if self.has_password_keys() {
            return Err(usage());
        }
        let token = match (&self.token_file, &self.token_url, &self.client_id) {
            (Some(path), ..) if !self.has_endpoint_keys() => {
                Secret::read(path).map(|_| SecretSource::File(path.clone()))?
            }
            (None, Some(url), Some(client_id)) => {
                let tls = match url.scheme() {
                    "https" => Some(tls::client_config(self.token_ca_file.as_deref(), None)?),
                    "http" if allows_plaintext || is_loopback(url) => None,
                    _ => return Err(Error::usage("token_url must begin with https://")),
                };
                let secret =
                    secret_source("client_secret", &self.client_secret, &self.client_secret_file)?;
                let endpoint = TokenEndpoint::new(
                    url.clone(),
                    tls,
                    client_id.clone(),
                    secret,
                    self.scope.clone(),
                );
                SecretSource::Endpoint(Box::new(endpoint?))
            }
            _ => return Err(usage()),
        };
        Ok(Credentials::OAuthBearer { token, extensions: self.extensions.clone() })
    }
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        other => other == Some(Host::Domain("localhost")),
    }
}

/// A file is read once here too, so that a wrong path is an error at the start.
fn secret_source(
    key: &str,
    given: &Option<Secret>,
    file: &Option<PathBuf>,
) -> Result<SecretSource> {
    match (given, file) {
        (Some(secret), None) if !secret.0.is_empty() => Ok(SecretSource::Given(secret.clone())),
        (None, Some(path)) => Secret::read(path).map(|_| SecretSource::File(path.clone())),
        _ => {
            Err(Error::usage(format_args!("give either {key} or {key}_file, and not an empty one")))
        }
    }
}
