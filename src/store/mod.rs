//! Object storage behind one small interface, with a deadline on every call.

mod azure;
mod cloud;
mod directory;
mod dry_run;
mod explain;
mod gcs;
mod location;
mod s3;
mod settings;
mod transport;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use metrics::{counter, histogram};
use serde::Deserialize;
use tokio::time::{Instant, timeout};

#[cfg(feature = "parquet")]
pub use self::directory::write_through;
pub use self::location::StoreUrl;
pub use self::s3::AwsCredentials;
pub use self::settings::environment;
use crate::base::{Error, ErrorKind, Position, Result, Timestamp};
use crate::format::{Document, FileKind};

/// Identifies one state of an object, for a conditional write. S3 and Azure compare the ETag, and
/// GCS its own generation number.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Version {
    pub e_tag: Option<String>,
    pub generation: Option<String>,
}

/// What must be true of an object for a write to succeed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    /// For objects with a unique name.
    Always,
    Absent,
    Unchanged(Version),
}

/// An object in a listing. `name` is the last component of its key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    pub name: String,
    pub len: u64,
    pub modified: Timestamp,
}

/// What lies directly under a prefix.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listing {
    pub directories: Vec<String>,
    pub objects: Vec<Object>,
}

/// A multipart upload that has begun.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, Deserialize)]
pub struct Upload {
    pub key: String,
    pub id: String,
}

impl Document for Upload {
    const KIND: FileKind = FileKind::UPLOAD;
}

/// One part of a multipart upload. `index` counts from 0, and `position` is its place in the
/// object.
#[derive(Clone, Debug)]
pub struct Part {
    pub index: usize,
    pub position: Position,
    pub data: Vec<Bytes>,
}

/// Receives an object's bytes as they arrive. An error from it ends the download.
pub type Sink<'a> = &'a mut (dyn FnMut(Bytes) -> Result<()> + Send);

/// One kind of store. A write that returns an error may still have taken effect, or take effect
/// later.
#[async_trait]
pub trait Backend: Send + Sync {
    /// A whole object. One longer than `limit` is `Damaged`.
    async fn get(&self, key: &str, limit: u64) -> Result<(Bytes, Version)>;
    /// May return less than asked, where the object ends early.
    async fn get_range(&self, key: &str, range: Range<u64>) -> Result<Bytes>;
    /// Like `get_range`, but passes the bytes to `sink` as they arrive.
    async fn stream_range(&self, key: &str, range: Range<u64>, sink: Sink<'_>) -> Result<()> {
        sink(self.get_range(key, range).await?)
    }
    /// What the object held at a version that has since been overwritten. `Missing` unless the
    /// store keeps old versions.
    async fn get_overwritten(&self, _key: &str, _version: &Version, _limit: u64) -> Result<Bytes> {
        Err(no_old_versions())
    }
    /// Whether the store reports any soft-deleted objects.
    async fn has_soft_deleted(&self) -> Result<bool> {
        Ok(false)
    }
    /// Fails with `Conflict` if the condition does not hold.
    async fn put(&self, key: &str, data: Vec<Bytes>, condition: Condition) -> Result<Version>;
    async fn list(&self, prefix: &str) -> Result<Listing>;
    /// The names under `prefix` that sort after `name`. A cloud may stop after one page of them.
    async fn names_after(&self, prefix: &str, name: &str) -> Result<Vec<String>> {
        let names = self.list(prefix).await?.objects.into_iter().map(|object| object.name);
        Ok(names.filter(|it| it.as_str() > name).collect())
    }
    /// Some stores answer `Missing` for an object that is not there, and others succeed.
    async fn delete(&self, key: &str) -> Result<()>;
    /// Starts a multipart upload, and returns its id.
    async fn begin_upload(&self, key: &str) -> Result<String>;
    /// Returns a receipt for `complete_upload`.
    async fn put_part(&self, upload: &Upload, part: Part) -> Result<String>;
    async fn complete_upload(&self, upload: &Upload, receipts: Vec<String>) -> Result<()>;
    /// Does nothing on Azure, which drops uncommitted blocks by itself after a week.
    async fn abort_upload(&self, upload: &Upload) -> Result<()>;
}

/// A call may take `base`, plus the time its bytes need at `min_bytes_per_second`.
#[derive(Clone, Copy, Debug)]
pub struct Deadlines {
    pub base: Duration,
    pub min_bytes_per_second: u64,
}

impl Default for Deadlines {
    fn default() -> Self {
        Self { base: Duration::from_secs(10), min_bytes_per_second: 256 << 10 }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub deadlines: Deadlines,
    /// The storage class of segments, as the cloud names it.
    pub storage_class: Option<String>,
    /// The key that the store encrypts new objects with, as the cloud names it.
    pub encryption_key: Option<String>,
    /// For S3-like stores that compare `If-Match` with an ETag that has no quotes.
    pub unquoted_etags: bool,
}

/// Listing a large partition and assembling a large object are slow without moving many bytes, so
/// they get the deadline of a transfer of this size.
const SLOW_CALL_BYTES: u64 = 32 << 20;

/// A `Backend`, with a deadline, metrics and the URL in errors added to every call.
#[derive(Clone)]
pub struct Store {
    backend: Arc<dyn Backend>,
    url: Arc<str>,
    /// Set if the store is a directory on a local filesystem.
    local_root: Option<Arc<std::path::Path>>,
    deadlines: Deadlines,
    is_dry_run: bool,
}

pub fn len_of(data: &[Bytes]) -> u64 {
    data.iter().map(|bytes| bytes.len() as u64).sum()
}

impl Store {
    /// `variables` holds the credentials, under each cloud's usual names.
    pub fn open(url: &StoreUrl, variables: &[(String, String)], options: &Options) -> Result<Self> {
        let backend = open_backend(url, variables, options).map_err(|error| error.at(url))?;
        let local_root = match url {
            StoreUrl::File(root) if directory::is_local(root) => Some(root.as_path().into()),
            _ => None,
        };
        Ok(Self {
            local_root,
            ..Self::new(backend, url.to_string().trim_end_matches('/'), options.deadlines)
        })
    }

    pub fn new(backend: Arc<dyn Backend>, url: &str, deadlines: Deadlines) -> Self {
        Self { backend, url: url.into(), local_root: None, deadlines, is_dry_run: false }
    }

    #[cfg(test)]
    pub fn with_deadlines(self, deadlines: Deadlines) -> Self {
        Self { deadlines, ..self }
    }

    /// The object's path, if the store is a local directory, whose files can be read without a
    /// deadline.
    pub fn local_path(&self, key: &str) -> Option<std::path::PathBuf> {
        self.local_root.as_ref().map(|root| root.join(key))
    }

    /// Whether the store takes only one write a second to the same object, as GCS does.
    pub fn limits_rewrites(&self) -> bool {
        self.url.starts_with("gs:")
    }

    pub fn url_of(&self, key: &str) -> String {
        format!("{}/{key}", self.url)
    }

    pub async fn get(&self, key: &str, limit: u64) -> Result<(Bytes, Version)> {
        let (bytes, version) = self.call("get", key, 1 << 20, self.backend.get(key, limit)).await?;
        counter!("frostline_store_read_bytes_total").increment(bytes.len() as u64);
        Ok((bytes, version))
    }

    pub async fn get_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        let len = range.end - range.start;
        let bytes = self.call("get", key, len, self.backend.get_range(key, range)).await?;
        counter!("frostline_store_read_bytes_total").increment(bytes.len() as u64);
        Ok(bytes)
    }

    pub async fn stream_range(&self, key: &str, range: Range<u64>, sink: Sink<'_>) -> Result<()> {
        let len = range.end - range.start;
        let mut counting = |bytes: Bytes| {
            counter!("frostline_store_read_bytes_total").increment(bytes.len() as u64);
            sink(bytes)
        };
        self.call("get", key, len, self.backend.stream_range(key, range, &mut counting)).await
    }

    pub async fn get_overwritten(&self, key: &str, version: &Version, limit: u64) -> Result<Bytes> {
        self.call("get", key, limit, self.backend.get_overwritten(key, version, limit)).await
    }

    pub async fn has_soft_deleted(&self) -> Result<bool> {
        self.call("list", "", SLOW_CALL_BYTES, self.backend.has_soft_deleted()).await
    }

    pub async fn put(&self, key: &str, data: Vec<Bytes>, condition: Condition) -> Result<Version> {
        self.write("put", key, len_of(&data), self.backend.put(key, data, condition)).await
    }

    pub async fn list(&self, prefix: &str) -> Result<Listing> {
        self.call("list", prefix, SLOW_CALL_BYTES, self.backend.list(prefix)).await
    }

    pub async fn names_after(&self, prefix: &str, name: &str) -> Result<Vec<String>> {
        self.call("list", prefix, SLOW_CALL_BYTES, self.backend.names_after(prefix, name)).await
    }

    pub async fn delete(&self, key: &str) -> Result<()> {
        self.call("delete", key, 0, self.backend.delete(key)).await
    }

    pub async fn begin_upload(&self, key: &str) -> Result<Upload> {
        let id = self.call("begin_upload", key, 0, self.backend.begin_upload(key)).await?;
        Ok(Upload { key: key.to_owned(), id })
    }

    pub async fn put_part(&self, upload: &Upload, part: Part) -> Result<String> {
        let len = len_of(&part.data);
        self.write("put_part", &upload.key, len, self.backend.put_part(upload, part)).await
    }

    pub async fn complete_upload(&self, upload: &Upload, receipts: Vec<String>) -> Result<()> {
        let work = self.backend.complete_upload(upload, receipts);
        self.call("complete_upload", &upload.key, SLOW_CALL_BYTES, work).await
    }

    pub async fn abort_upload(&self, upload: &Upload) -> Result<()> {
        self.call("abort_upload", &upload.key, 0, self.backend.abort_upload(upload)).await
    }

    async fn write<T>(
        &self,
        operation: &'static str,
        key: &str,
        len: u64,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let written = self.call(operation, key, len, work).await?;
        counter!("frostline_store_written_bytes_total").increment(len);
        Ok(written)
    }

    /// Runs `work` under the deadline for `len` bytes, and records its outcome.
    async fn call<T>(
        &self,
        operation: &'static str,
        key: &str,
        len: u64,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let transfer_seconds = len as f64 / self.deadlines.min_bytes_per_second.max(1) as f64;
        let deadline =
            self.deadlines.base.saturating_add(Duration::from_secs_f64(transfer_seconds));
        let started = Instant::now();
        let result = timeout(deadline, work).await.unwrap_or_else(|_| {
            Err(Error::unavailable(format_args!(
                "the store did not answer within {deadline:.1?}; check the endpoint and the network"
            )))
        });
        let outcome = match result.as_ref().map_err(Error::kind) {
            Ok(_) => "ok",
            Err(ErrorKind::Missing) => "missing",
            Err(ErrorKind::Conflict) => "conflict",
            Err(_) => "error",
        };
        counter!("frostline_store_requests_total", "operation" => operation, "outcome" => outcome)
            .increment(1);
        histogram!("frostline_store_request_seconds", "operation" => operation)
            .record(started.elapsed());
        result.map_err(|error| error.at(format_args!("{operation} {}", self.url_of(key))))
    }
}

fn open_backend(
    url: &StoreUrl,
    variables: &[(String, String)],
    options: &Options,
) -> Result<Arc<dyn Backend>> {
    Ok(match url {
        StoreUrl::S3 { bucket, prefix } => Arc::new(s3::open(bucket, prefix, variables, options)?),
        StoreUrl::Gcs { bucket, prefix } => {
            Arc::new(gcs::open(bucket, prefix, variables, options)?)
        }
        StoreUrl::Azure { container, prefix } => {
            Arc::new(azure::open(container, prefix, variables, options)?)
        }
        StoreUrl::File(_) if options.storage_class.is_some() => {
            return Err(Error::usage("a directory has no storage classes; remove storage.class"));
        }
        StoreUrl::File(_) if options.encryption_key.is_some() => {
            return Err(Error::usage(
                "a directory cannot encrypt; remove storage.encryption_key, and encrypt the disk",
            ));
        }
        StoreUrl::File(root) => Arc::new(directory::Directory::new(root.clone())),
    })
}

fn no_old_versions() -> Error {
    Error::new(ErrorKind::Missing, "the store keeps no old versions")
}

fn too_long(limit: u64) -> Error {
    Error::damaged(format_args!("it is longer than the {limit} bytes that it may be"))
}

#[cfg(test)]
mod tests;
