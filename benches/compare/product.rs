//! Runs the `frostline` binary with its defaults, and reads its metrics.

use std::path::Path;

use base64::Engine;
use tempfile::TempDir;

use crate::consumer::replay;
use crate::data::{Data, TOPIC, scratch};
use crate::measure::{MeasuredProcess, Sample};
use crate::support::frostline::{Frostline, Service};
use crate::support::process::free_ports;

pub const NAME: &str = "frostline";
pub const REQUESTS: &str = "frostline_store_requests_total";
pub const GETS: &str = "frostline_store_requests_total{operation=\"get";
pub const READ_BYTES: &str = "frostline_store_read_bytes_total";
pub const UNWRITTEN_BYTES: &str = "frostline_cache_unwritten_bytes";
pub const IMPORT: &str = "offload --once --tail --assume-committed";

/// Paths go in the config, because arguments are split at spaces.
pub fn quoted(path: &Path) -> toml::Value {
    path.display().to_string().into()
}

pub fn offload_config(log_dir: &Path) -> String {
    format!("[offload]\nlog_dirs = [{}]\n", quoted(log_dir))
}

/// Writes a master key, and returns the table that names it.
pub fn encryption_config(frostline: &Frostline) -> String {
    let key = base64::engine::general_purpose::STANDARD.encode(rand::random::<[u8; 32]>());
    std::fs::write(frostline.path("archive.key"), key).expect("room on the disk");
    "[encryption]\nmaster_key_file = 'archive.key'\n".to_owned()
}

pub fn import(frostline: &Frostline, log_dir: &Path) {
    import_with(frostline, log_dir, "");
}

/// `config` holds further tables.
pub fn import_with(frostline: &Frostline, log_dir: &Path, config: &str) {
    frostline.spawn(IMPORT, &(offload_config(log_dir) + config)).finish();
}

/// A new process with an empty data directory, and so an empty cache.
pub struct Server {
    service: Service,
    pub measured: MeasuredProcess,
    pub port: u16,
    data_dir: Option<TempDir>,
}

impl Server {
    pub fn serve(frostline: &Frostline, config: &str) -> Self {
        Self::listener(Some(scratch()), frostline, "serve", config)
    }

    /// With no data directory, the cache is in memory.
    pub fn serve_from_memory(frostline: &Frostline) -> Self {
        Self::listener(None, frostline, "serve", "")
    }

    pub fn embedded(frostline: &Frostline) -> Self {
        Self::listener(Some(scratch()), frostline, "run", "")
    }

    /// `--tail` spares the wait for `max_lag`.
    pub fn sidecar(frostline: &Frostline, log_dir: &Path, topic: &str) -> Self {
        let arguments = format!("offload --tail --topic {topic}");
        let port = free_ports(1) + 1;
        let config = offload_config(log_dir);
        Self::start(Some(scratch()), frostline, &arguments, &config, port, "offloading")
    }

    /// Like `sidecar`, for an offloader that fetches from the broker at `port`, and has no disk.
    pub fn offloader(frostline: &Frostline, port: u16) -> Self {
        let arguments = format!("offload --tail --cluster 127.0.0.1:{port}");
        Self::start(None, frostline, &arguments, "", free_ports(1) + 1, "offloading")
    }

    pub fn maintainer(frostline: &Frostline, config: &str) -> Self {
        Self::start(
            Some(scratch()),
            frostline,
            "maintain",
            config,
            free_ports(1) + 1,
            "maintaining",
        )
    }

    /// How many lines of its log contain `text`.
    pub fn logged(&self, text: &str) -> usize {
        self.service.process.stderr().matches(text).count()
    }

    fn listener(
        data_dir: Option<TempDir>,
        frostline: &Frostline,
        command: &str,
        config: &str,
    ) -> Self {
        // Metrics, the listener, and the proxy's ports for brokers 0 and 1.
        let port = free_ports(4) + 1;
        let arguments = format!("{command} --listen 127.0.0.1:{port}");
        Self::start(data_dir, frostline, &arguments, config, port, "listening")
    }

    /// Another `serve` on the same data directory and port.
    pub fn restart(self, frostline: &Frostline, config: &str) -> Self {
        let Self { service, port, data_dir, .. } = self;
        drop(service);
        let arguments = format!("serve --listen 127.0.0.1:{port}");
        Self::start(data_dir, frostline, &arguments, config, port, "listening")
    }

    fn start(
        data_dir: Option<TempDir>,
        frostline: &Frostline,
        arguments: &str,
        config: &str,
        port: u16,
        ready: &str,
    ) -> Self {
        let arguments = format!("{arguments} --admin 127.0.0.1:{}", port - 1);
        let config = match &data_dir {
            Some(dir) => format!("data_dir = {}\n{config}", quoted(dir.path())),
            None => config.to_owned(),
        };
        let (mut process, measured) =
            MeasuredProcess::start(NAME, || frostline.spawn(&arguments, &config));
        process.wait_for_log(ready);
        Self { service: Service { process, port }, measured, port, data_dir }
    }

    pub fn metric(&self, name: &str) -> f64 {
        // An empty sum is minus zero.
        self.service.metric(name) + 0.0
    }

    /// `others` are the processes behind it.
    pub fn replay(&self, data: &Data, others: &[MeasuredProcess]) -> Sample {
        Sample::of(&[&[self.measured], others].concat(), || replay(self.port, TOPIC, data))
    }
}
