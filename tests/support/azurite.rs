//! Azurite, Microsoft's emulator of Azure Blob Storage, on loopback.

use std::process::Command;

use hyper::{Method, Request};
use object_store::azure::{AzureAccessKey, AzureAuthorizer, AzureCredential};
use tempfile::TempDir;

use super::http::{send, variables};
use super::process::{Process, free_ports};

const ACCOUNT: &str = "frostline";
/// "frostline-test-secret", in base64.
pub const KEY: &str = "ZnJvc3RsaW5lLXRlc3Qtc2VjcmV0";

pub struct Azurite {
    _process: Process,
    _dir: TempDir,
    pub endpoint: String,
}

impl Azurite {
    pub fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let port = free_ports(1);
        let mut command = Command::new("azurite-blob");
        command.args(["--blobHost", "127.0.0.1", "--blobPort", &port.to_string()]);
        command.args(["--disableTelemetry", "--inMemoryPersistence", "--silent"]);
        command.current_dir(&dir).env("AZURITE_ACCOUNTS", format!("{ACCOUNT}:{KEY}"));
        let mut process = Process::spawn(&mut command);
        process.wait_while_alive("Azurite", |process| process.stdout().contains("listens on"));
        let endpoint = format!("http://127.0.0.1:{port}/{ACCOUNT}");
        let azurite = Self { _process: process, _dir: dir, endpoint };
        azurite.send(Method::PUT, "archive?restype=container");
        azurite
    }

    fn send(&self, method: Method, path: &str) -> String {
        let request = Request::builder().method(method).uri(format!("{}/{path}", self.endpoint));
        let mut request = request.header("content-length", 0).body(String::new().into()).unwrap();
        let key = AzureCredential::AccessKey(AzureAccessKey::try_new(KEY).unwrap());
        AzureAuthorizer::new(&key, ACCOUNT).try_authorize(&mut request).unwrap();
        send(&request)
    }

    /// Each blob's name and access tier.
    pub fn tiers(&self) -> Vec<(String, String)> {
        let listing = self.send(Method::GET, "archive?restype=container&comp=list");
        let field =
            |blob: &str, tag| blob.split_once(tag).unwrap().1.split('<').next().unwrap().into();
        let blobs = listing.split("<Blob>").skip(1);
        blobs.map(|blob| (field(blob, "<Name>"), field(blob, "<AccessTier>"))).collect()
    }

    pub fn url(&self, prefix: &str) -> String {
        format!("az://archive/{prefix}")
    }

    pub fn variables(&self) -> Vec<(String, String)> {
        Self::variables_for(&self.endpoint)
    }

    pub fn variables_for(endpoint: &str) -> Vec<(String, String)> {
        variables(&[
            ("AZURE_STORAGE_ENDPOINT", endpoint),
            ("AZURE_ALLOW_HTTP", "true"),
            ("AZURE_STORAGE_ACCOUNT", ACCOUNT),
            ("AZURE_STORAGE_KEY", KEY),
        ])
    }
}
