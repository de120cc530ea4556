//! MinIO, and the three ways in: the product, `object_store` and `mc`.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use object_store::ClientOptions;
use object_store::aws::{AmazonS3, AmazonS3Builder, Checksum};
use tempfile::TempDir;

use crate::data::scratch;
use crate::measure::MeasuredProcess;
use crate::support::frostline::Frostline;
use crate::support::minio::Minio;
use crate::support::process::Process;

pub const BUCKET: &str = "archive";

pub struct Store {
    pub minio: Minio,
    pub measured: MeasuredProcess,
    mc_config: TempDir,
}

impl Store {
    pub fn start() -> Self {
        let (minio, measured) = MeasuredProcess::start("MinIO", Minio::start);
        Self { minio, measured, mc_config: scratch() }
    }

    pub fn frostline(&self) -> Frostline {
        Frostline::on(&self.minio)
    }

    /// `port` is MinIO's or a relay's.
    pub fn frostline_through(&self, port: u16) -> Frostline {
        let mut frostline = self.frostline();
        frostline.set("AWS_ENDPOINT_URL", &format!("http://127.0.0.1:{port}"));
        frostline
    }

    /// Like `frostline_through`, for a second archive.
    pub fn frostline_at(&self, prefix: &str, port: u16) -> Frostline {
        Frostline { store: self.minio.url(prefix), ..self.frostline_through(port) }
    }

    /// With the settings of the product's own S3 client.
    pub fn client(&self, bucket: &str, port: u16) -> AmazonS3 {
        let mut builder = AmazonS3Builder::new()
            .with_client_options(ClientOptions::new().with_timeout_disabled())
            .with_unsigned_payload(true)
            .with_checksum_algorithm(Checksum::CRC64NVME);
        for (name, value) in self.frostline_through(port).variables {
            builder = builder.with_config(name.to_lowercase().parse().expect("an S3 key"), value);
        }
        builder.with_bucket_name(bucket).build().expect("an S3 client")
    }

    /// The alias `local` is this server.
    pub fn mc(&self, arguments: &[&OsStr]) -> Process {
        let variables = self.minio.variables();
        let [user, password] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(|wanted| {
            &variables.iter().find(|(name, _)| name == wanted).expect("credentials").1
        });
        let host = format!("http://{user}:{password}@127.0.0.1:{}", self.minio.port);
        let config: &Path = self.mc_config.path();
        let mut command = Command::new("mc");
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default());
        command.env("HOME", config).env("MC_HOST_local", host).env("MC_UPDATE", "off");
        Process::spawn(command.arg("--quiet").arg("--config-dir").arg(config).args(arguments))
    }
}
