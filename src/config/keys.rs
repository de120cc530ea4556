//! Every key of the file. `config.example.toml` explains each one.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use serde::Deserialize;
use url::Url;

use super::values::{BrokerId, Cleanup, Limit, Pattern, ShredBySetting};
use super::{ConfigFile, Size, Span};
use crate::archive::Compression;
use crate::base::globs::Globs;
use crate::maintain::cluster::ReadBack;
use crate::offload::FreeSpace;
use crate::protocol::tls::SubjectPattern;
use crate::protocol::{Address, Secret};
use crate::serve::proxy::BrokerHost;
use crate::serve::tiered::OnGap;
use crate::shred::WithoutSubject;
use crate::store::StoreUrl;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub store: Option<StoreUrl>,
    pub data_dir: Option<PathBuf>,
    pub background_nice: Option<i64>,
    pub storage: Storage,
    pub encryption: Option<Encryption>,
    pub cluster: Option<Cluster>,
    pub offload: Offload,
    pub serve: Serve,
    pub embedded: Embedded,
    pub maintain: Option<Maintain>,
    pub shred: Option<Shred>,
    pub admin: Admin,
    pub logging: Logging,
    pub topics: Vec<Topic>,
    /// `None` if it came from no file, or from one that cannot be read again.
    #[serde(skip)]
    pub file: Option<ConfigFile>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Storage {
    pub timeout: Option<Span>,
    pub min_rate: Option<Size>,
    pub class: Option<String>,
    pub encryption_key: Option<String>,
    pub unquoted_etags: bool,
    pub compression: Compression,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Encryption {
    pub master_key_file: PathBuf,
    #[serde(default)]
    pub previous_master_key_files: Vec<PathBuf>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cluster {
    pub bootstrap: Vec<Address>,
    pub tls: Option<ClientTls>,
    pub sasl: Option<Sasl>,
    pub allow_plaintext_passwords: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sasl {
    pub mechanism: String,
    pub username: Option<String>,
    pub password: Option<Secret>,
    pub password_file: Option<PathBuf>,
    pub token_file: Option<PathBuf>,
    pub token_url: Option<Url>,
    pub token_ca_file: Option<PathBuf>,
    pub client_id: Option<String>,
    pub client_secret: Option<Secret>,
    pub client_secret_file: Option<PathBuf>,
    pub scope: Option<String>,
    pub region: Option<String>,
    #[serde(default)]
    pub extensions: BTreeMap<String, String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Offload {
    pub log_dirs: Vec<PathBuf>,
    pub from_cluster: bool,
    pub rack: Option<String>,
    pub segment_size: Option<Size>,
    pub fetch_rate: Option<Size>,
    pub topics: Option<Globs>,
    pub exclude_topics: Globs,
    pub internal_topics: bool,
    pub max_lag: Option<Span>,
    pub takeover_after: Option<Span>,
    pub rescan_interval: Option<Span>,
    pub pin_dirs: Vec<PathBuf>,
    pub pin_limit: Option<Limit<Size>>,
    pub min_free_space: Option<FreeSpace>,
    pub parallel_partitions: Option<NonZeroUsize>,
    pub part_size: Option<Size>,
    pub upload_memory: Option<Size>,
    pub upload_rate: Option<Size>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Serve {
    pub listen: Option<Address>,
    pub advertise: Option<Address>,
    pub cache_size: Option<Size>,
    pub read_ahead: Option<Size>,
    pub refresh_interval: Option<Span>,
    pub on_gap: OnGap,
    pub upstream: Vec<Address>,
    pub broker_host: Option<BrokerHost>,
    pub broker_port_base: Option<u16>,
    pub broker_ports: BTreeMap<BrokerId, std::num::NonZeroU16>,
    pub broker_ids: Vec<BrokerId>,
    pub topics: Option<Globs>,
    pub exclude_topics: Option<Globs>,
    pub internal_topics: Option<bool>,
    pub allow_anonymous: bool,
    pub allow_plaintext_passwords: bool,
    pub max_connections: Option<NonZeroUsize>,
    pub max_request_size: Option<Size>,
    pub request_memory: Option<Size>,
    pub fetch_memory: Option<Size>,
    pub archive_read_quota: Option<Size>,
    pub handshake_timeout: Option<Span>,
    pub idle_timeout: Option<Span>,
    pub stall_timeout: Option<Span>,
    pub shutdown_delay: Option<Span>,
    pub shutdown_timeout: Option<Span>,
    pub tls: Option<Tls>,
    pub client_certificates: Option<ClientCertificates>,
    pub upstream_tls: Option<ClientTls>,
    pub users: Vec<User>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Embedded {
    pub auto_create_topics: Option<bool>,
    pub partitions: Option<std::num::NonZeroU16>,
    pub topic_defaults: toml::Table,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Maintain {
    pub interval: Option<Span>,
    pub delete_grace: Option<Span>,
    pub merge_below: Option<Size>,
    pub merge_up_to: Option<Size>,
    pub cleaner_memory: Option<Size>,
    pub metadata_interval: Option<Span>,
    pub read_back: ReadBack,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shred {
    pub key_store: StoreUrl,
    pub master_key_file: PathBuf,
    #[serde(default)]
    pub previous_master_key_files: Vec<PathBuf>,
    pub erase_delay: Option<Span>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientCertificates {
    pub ca_file: PathBuf,
    #[serde(default)]
    pub crl_files: Vec<PathBuf>,
    #[serde(default)]
    pub subjects: Vec<SubjectPattern>,
    pub issuer_cert_file: Option<PathBuf>,
    pub issuer_key_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClientTls {
    pub ca_file: Option<PathBuf>,
    /// A client certificate, which only `[cluster]` takes.
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct User {
    pub name: String,
    pub password: Option<Secret>,
    pub password_file: Option<PathBuf>,
    pub subject: Option<SubjectPattern>,
    #[serde(default)]
    pub read: Globs,
    #[serde(default)]
    pub write: Globs,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Admin {
    pub listen: Option<Address>,
    pub partition_metrics: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Logging {
    pub format: LogFormat,
    pub level: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// One `[[topics]]` rule.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Topic {
    #[serde(rename = "match")]
    pub pattern: Pattern,
    pub retention: Option<Limit<Span>>,
    pub retention_bytes: Option<Limit<Size>>,
    pub local_retention: Option<Limit<Span>>,
    pub local_retention_bytes: Option<Limit<Size>>,
    pub dedup_window: Option<Limit<Span>>,
    pub cleanup: Option<Cleanup>,
    pub delete_retention: Option<Span>,
    pub min_cleanable_dirty_ratio: Option<f64>,
    pub min_compaction_lag: Option<Span>,
    pub max_compaction_lag: Option<Limit<Span>>,
    pub shred_by: Option<ShredBySetting>,
    pub without_subject: Option<WithoutSubject>,
    pub delete_records_trims: Option<bool>,
    pub bypass_broker_after: Option<Span>,
}
