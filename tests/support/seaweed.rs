//! SeaweedFS on loopback, as an S3 store that is not MinIO.

use std::process::Command;

use tempfile::TempDir;

use super::kafka::tools_dir;
use super::minio::{PASSWORD, USER, http_get, put};
use super::process::{Process, free_ports};

pub struct Seaweed {
    _process: Process,
    _dir: TempDir,
    pub port: u16,
}

impl Seaweed {
    /// It has the bucket `archive`, and MinIO's credentials.
    pub fn start(version: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let port = free_ports(8);
        let identities = serde_json::json!({"identities": [{
            "name": USER,
            "credentials": [{"accessKey": USER, "secretKey": PASSWORD}],
            "actions": ["Admin", "Read", "Write", "List"],
        }]});
        std::fs::write(dir.path().join("s3.json"), identities.to_string()).unwrap();
        let mut command = Command::new(tools_dir().join(format!("conda/weed-{version}/bin/weed")));
        command.current_dir(&dir).args(["server", "-dir=.", "-ip=127.0.0.1", "-s3"]);
        command.args(["-s3.config=s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"]);
        command.args(["-master.volumeSizeLimitMB=16", "-volume.max=30"]);
        command.args(["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]);
        for (part, port) in ["s3", "master", "volume", "filer"].iter().zip((port..).step_by(2)) {
            command.arg(format!("-{part}.port={port}"));
            command.arg(format!("-{part}.port.grpc={}", port + 1));
        }
        let mut process = Process::spawn(&mut command);
        process.wait_while_alive("SeaweedFS to listen", |_| {
            http_get(port, "/archive/x").is_some_and(|reply| reply.contains("AccessDenied"))
        });
        put(port, "archive", "");
        Self { _process: process, _dir: dir, port }
    }
}
