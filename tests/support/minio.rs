//! A MinIO server on loopback: the program on PATH, or with the feature `test-containers` a container.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::aws::AmazonS3Builder;
use object_store::aws::{AwsAuthorizer, AwsCredential};
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use tempfile::TempDir;

use super::http::{send, variables};
use super::process::{Process, free_ports, wait_until};

pub const USER: &str = "frostline-test";
pub const PASSWORD: &str = "frostline-test-secret";

pub struct Minio {
    process: Option<Process>,
    #[cfg(feature = "test-containers")]
    container: container::Container,
    dir: TempDir,
    pub port: u16,
}

impl Minio {
    pub fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let port = free_ports(2);
        // On a single drive, a directory is a bucket.
        std::fs::create_dir_all(dir.path().join("data/archive")).unwrap();
        let mut minio = Self {
            process: None,
            #[cfg(feature = "test-containers")]
            container: container::Container::start(port),
            dir,
            port,
        };
        minio.resume();
        minio
    }

    pub fn kill(&mut self) {
        self.process = None;
        #[cfg(feature = "test-containers")]
        self.container.stop();
    }

    pub fn resume(&mut self) {
        #[cfg(feature = "test-containers")]
        self.container.resume();
        if cfg!(not(feature = "test-containers")) {
            let mut command = Command::new("minio");
            command
                .arg("server")
                .arg(self.dir.path().join("data"))
                .arg("--certs-dir")
                .arg(self.dir.path());
            command.args(["--address", &format!("127.0.0.1:{}", self.port)]);
            command.args(["--console-address", &format!("127.0.0.1:{}", self.port + 1)]);
            command.envs([("MINIO_ROOT_USER", USER), ("MINIO_ROOT_PASSWORD", PASSWORD)]);
            self.process = Some(Process::spawn(
                command.envs([("MINIO_BROWSER", "off"), ("MINIO_UPDATE", "off")]),
            ));
        }
        // An anonymous request is denied only once the server is fully up.
        wait_until("MinIO", || {
            http_get(self.port, "/archive/x").is_some_and(|reply| reply.contains("AccessDenied"))
        });
    }

    pub fn url(&self, prefix: &str) -> String {
        format!("s3://archive/{prefix}")
    }

    /// Makes a further bucket, and returns its URL.
    pub fn create_bucket(&self, name: &str, versioned: bool) -> String {
        put(self.port, name, "");
        if versioned {
            let on = "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>";
            put(self.port, &format!("{name}?versioning="), on);
        }
        format!("s3://{name}")
    }

    /// Every object in a bucket, by key, as a plain S3 client sees it.
    pub fn objects(&self, bucket: &str) -> BTreeMap<String, Bytes> {
        let configure = |builder: AmazonS3Builder, (name, value): (String, String)| {
            builder.with_config(name.to_lowercase().parse().unwrap(), value)
        };
        let s3 = self
            .variables()
            .into_iter()
            .fold(AmazonS3Builder::new(), configure)
            .with_bucket_name(bucket)
            .build()
            .unwrap();
        let s3 = &s3;
        let read = |object: ObjectMeta| async move {
            Ok((object.location.to_string(), s3.get(&object.location).await?.bytes().await?))
        };
        tokio::runtime::Runtime::new()
            .unwrap()
            .block_on(s3.list(None).and_then(read).try_collect())
            .unwrap()
    }

    pub fn variables(&self) -> Vec<(String, String)> {
        Self::variables_for(&format!("http://127.0.0.1:{}", self.port))
    }

    pub fn variables_for(endpoint: &str) -> Vec<(String, String)> {
        variables(&[
            ("AWS_ENDPOINT_URL", endpoint),
            ("AWS_ALLOW_HTTP", "true"),
            ("AWS_REGION", "us-east-1"),
            ("AWS_ACCESS_KEY_ID", USER),
            ("AWS_SECRET_ACCESS_KEY", PASSWORD),
        ])
    }
}

/// A signed request, for what a store client does not offer.
pub fn put(port: u16, path: &str, body: &str) {
    let request = hyper::Request::put(format!("http://127.0.0.1:{port}/{path}"));
    let request = request.header("content-length", body.len());
    let mut request = request.body(body.to_owned().into()).unwrap();
    let key = AwsCredential { key_id: USER.into(), secret_key: PASSWORD.into(), token: None };
    AwsAuthorizer::new(&key, "s3", "us-east-1").try_authorize(&mut request, None).unwrap();
    send(&request);
}

/// Compiled only on request, because it brings some sixty packages that CI has no use for.
#[cfg(feature = "test-containers")]
mod container {
    use testcontainers::core::IntoContainerPort;
    use testcontainers::runners::SyncRunner;
    use testcontainers::{GenericImage, ImageExt};

    use super::{PASSWORD, USER};

    pub struct Container(testcontainers::Container<GenericImage>);

    impl Container {
        pub fn start(port: u16) -> Self {
            let running = GenericImage::new("quay.io/minio/minio", "RELEASE.2025-01-20T14-49-07Z")
                .with_entrypoint("sh")
                .with_cmd(["-c", "mkdir -p /data/archive && exec minio server /data"])
                .with_env_var("MINIO_ROOT_USER", USER)
                .with_env_var("MINIO_ROOT_PASSWORD", PASSWORD)
                .with_mapped_port(port, 9000.tcp())
                .with_host_config_modifier(|config| {
                    let bindings = config
                        .port_bindings
                        .iter_mut()
                        .flatten()
                        .flat_map(|(_, all)| all.iter_mut().flatten());
                    bindings.for_each(|binding| binding.host_ip = Some("127.0.0.1".into()));
                })
                .start()
                .expect("a Docker engine that can run MinIO");
            Self(running)
        }

        pub fn stop(&self) {
            self.0.stop_with_timeout(Some(0)).unwrap();
        }

        pub fn resume(&self) {
            if !self.0.is_running().unwrap() {
                self.0.start().unwrap();
            }
        }
    }
}

pub fn http_get(port: u16, path: &str) -> Option<String> {
    let mut socket = TcpStream::connect(("127.0.0.1", port)).ok()?;
    let mut reply = String::new();
    write!(socket, "GET {path} HTTP/1.0\r\nHost: 127.0.0.1:{port}\r\n\r\n").ok()?;
    socket.read_to_string(&mut reply).ok().map(|_| reply)
}
