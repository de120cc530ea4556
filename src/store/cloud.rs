//! Implements `Backend` for any cloud that the `object_store` crate has a client for.

use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use http_body_util::{BodyExt, Limited};
use object_store::client::{HttpClient, HttpRequest};
use object_store::list::{PaginatedListOptions, PaginatedListResult, PaginatedListStore};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{
    Attribute, Attributes, GetOptions, GetResult, ObjectStore, ObjectStoreExt, PutMode, PutOptions,
    PutPayload, UpdateVersion,
};
use tokio::time::{Instant, sleep};

use super::explain::{Advice, explain, status};
use super::transport::MAX_REPLY_LEN;
use super::{
    Backend, Condition, Listing, Object, Options, Part, Sink, Upload, Version, no_old_versions,
    too_long,
};
use crate::base::{Error, Result, Timestamp, unpredictable};
use crate::format::is_segment;

/// The pause before retrying a throttled write. It is random, so that competing writers take turns.
const THROTTLED_PAUSE_MILLIS: Range<u64> = 400..1000;
/// Enough for millions of objects, which is more than a partition gathers in decades.
const MAX_LISTING_MEMORY: usize = 512 << 20;
const LISTING_PAGE_LEN: usize = 1000;

/// What differs between the clouds.
#[async_trait]
pub trait Provider: Send + Sync {
    type Client: ObjectStore + MultipartStore + PaginatedListStore;
    const ADVICE: Advice;

    fn client(&self) -> &Self::Client;

    async fn delete(&self, path: &Path) -> object_store::Result<()> {
        ObjectStoreExt::delete(self.client(), path).await
    }

    /// Whether any object under `prefix` is soft-deleted. S3 has versions, but no soft delete.
    async fn has_soft_deleted(&self, _prefix: &str) -> object_store::Result<bool> {
        Ok(false)
    }
}

pub fn generic_error(
    source: impl Into<Box<dyn std::error::Error + Send + Sync>>,
) -> object_store::Error {
    object_store::Error::Generic { store: "the store", source: source.into() }
}

/// Sends a request that the client has no method for, and returns the reply's body. Errors have the
/// same form as the client's, so that `explain` understands them.
pub async fn send(http: &HttpClient, request: HttpRequest) -> object_store::Result<String> {
    let path = request.uri().path().to_owned();
    let reply = http.execute(request).await.map_err(generic_error)?;
    let status = reply.status();
    let body =
        Limited::new(reply.into_body(), MAX_REPLY_LEN).collect().await.map_err(generic_error)?;
    let text = String::from_utf8_lossy(&body.to_bytes()).into_owned();
    let source = || format!("status code: {status}: {text}").into();
    match status {
        _ if status.is_success() => Ok(text),
        hyper::StatusCode::NOT_FOUND => {
            Err(object_store::Error::NotFound { path, source: source() })
        }
        _ => Err(object_store::Error::Generic { store: "the store", source: source() }),
    }
}

/// Only segments get the configured storage class. Other objects are small or often rewritten,
/// which the colder classes charge extra for.
pub fn gets_storage_class(key: &str) -> bool {
    is_segment(key)
}

fn file_name(path: &Path) -> String {
    path.filename().unwrap_or_default().to_owned()
}

pub struct Cloud<P> {
    provider: P,
    prefix: Path,
    class: Option<&'static str>,
    /// How long a throttled write is retried. Shorter than the call's deadline, so that the error
    /// names the throttling and not a timeout.
    throttled_retry_limit: Duration,
    unquoted_etags: bool,
}

impl<P: Provider> Cloud<P> {
    pub fn new(
        provider: P,
        prefix: &str,
        class: Option<&'static str>,
        options: &Options,
    ) -> Result<Self> {
        let prefix = Path::parse(prefix).map_err(Error::usage)?;
        let throttled_retry_limit = options.deadlines.base / 4 * 3;
        Ok(Self {
            provider,
            prefix,
            class,
            throttled_retry_limit,
            unquoted_etags: options.unquoted_etags,
        })
    }

    fn client(&self) -> &P::Client {
        self.provider.client()
    }

    fn path(&self, key: &str) -> Path {
        self.prefix.parts().chain(Path::from(key).parts()).collect()
    }

    fn attributes(&self, key: &str) -> Attributes {
        let class = self.class.filter(|_| gets_storage_class(key));
        class.map(|class| (Attribute::StorageClass, class)).into_iter().collect()
    }

    fn explain(cause: object_store::Error) -> Error {
        explain(cause, &P::ADVICE)
    }

    /// Retries a write that gets status 429. GCS accepts one write a second to an object, and
    /// refuses the others that way, with no effect.
    async fn retry_while_throttled<T, F>(&self, write: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let started = Instant::now();
        loop {
            let pause = Duration::from_millis(
                THROTTLED_PAUSE_MILLIS.start
                    + unpredictable::<u64>()
                        % (THROTTLED_PAUSE_MILLIS.end - THROTTLED_PAUSE_MILLIS.start),
            );
            match write().await {
                Err(cause)
                    if status(&cause) == Some(429)
                        && started.elapsed() + pause < self.throttled_retry_limit => {}
                result => return result.map_err(Self::explain),
            }
            sleep(pause).await;
        }
    }

    /// Reads a body of at most `limit` bytes, without trusting its stated length.
    async fn read_body(reply: GetResult, limit: u64) -> Result<Bytes> {
        let stated_len = reply.range.end.saturating_sub(reply.range.start);
        if stated_len > limit {
            return Err(too_long(limit));
        }
        let mut body = Vec::with_capacity(stated_len as usize);
        let mut stream = reply.into_stream();
        while let Some(bytes) = stream.try_next().await.map_err(Self::explain)? {
            if (body.len() + bytes.len()) as u64 > limit {
                return Err(too_long(limit));
            }
            body.extend_from_slice(&bytes);
        }
        Ok(body.into())
    }
}

#[async_trait]
impl<P: Provider> Backend for Cloud<P> {
    async fn get(&self, key: &str, limit: u64) -> Result<(Bytes, Version)> {
        let reply = self.client().get(&self.path(key)).await.map_err(Self::explain)?;
        let version =
            Version { e_tag: reply.meta.e_tag.clone(), generation: reply.meta.version.clone() };
        Ok((Self::read_body(reply, limit).await?, version))
    }

    async fn get_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        let limit = range.end - range.start;
        let options = GetOptions::new().with_range(Some(range));
        match self.client().get_opts(&self.path(key), options).await {
            Ok(reply) => Self::read_body(reply, limit).await,
            Err(cause) if is_past_end(&cause) => Ok(Bytes::new()),
            Err(cause) => Err(Self::explain(cause)),
        }
    }

    async fn stream_range(&self, key: &str, range: Range<u64>, sink: Sink<'_>) -> Result<()> {
        let limit = range.end - range.start;
        let mut received = 0;
        let options = GetOptions::new().with_range(Some(range));
        let mut stream = match self.client().get_opts(&self.path(key), options).await {
            Ok(reply) => reply.into_stream(),
            Err(cause) if is_past_end(&cause) => return Ok(()),
            Err(cause) => return Err(Self::explain(cause)),
        };
        while let Some(bytes) = stream.try_next().await.map_err(Self::explain)? {
            received += bytes.len() as u64;
            if received > limit {
                return Err(too_long(limit));
            }
            sink(bytes)?;
        }
        Ok(())
    }

    async fn get_overwritten(&self, key: &str, version: &Version, limit: u64) -> Result<Bytes> {
        let generation = version.generation.clone().ok_or_else(no_old_versions)?;
        let options = GetOptions::new().with_version(Some(generation));
        Self::read_body(
            self.client().get_opts(&self.path(key), options).await.map_err(Self::explain)?,
            limit,
        )
        .await
    }

    async fn has_soft_deleted(&self) -> Result<bool> {
        let prefix = if self.prefix.as_ref().is_empty() {
            String::new()
        } else {
            format!("{}/", self.prefix)
        };
        self.provider.has_soft_deleted(&prefix).await.map_err(Self::explain)
    }

    async fn put(&self, key: &str, data: Vec<Bytes>, condition: Condition) -> Result<Version> {
        let mode = match condition {
            Condition::Always => PutMode::Overwrite,
            Condition::Absent => PutMode::Create,
            Condition::Unchanged(Version { e_tag, generation }) => {
                let e_tag =
                    e_tag.map(|tag| if self.unquoted_etags { tag.replace('"', "") } else { tag });
                PutMode::Update(UpdateVersion { e_tag, version: generation })
            }
        };
        let path = self.path(key);
        let payload = PutPayload::from_iter(data);
        let options = PutOptions { mode, attributes: self.attributes(key), ..Default::default() };
        let put = || self.client().put_opts(&path, payload.clone(), options.clone());
        let reply = match self.retry_while_throttled(put).await {
            // MinIO resets a connection after refusing a write on it, and the client's pool may
            // reuse that connection, so try once more. If the first try did take effect, a
            // conditional retry fails with an ordinary conflict.
            Err(error) if is_dropped_connection(&error) => self.retry_while_throttled(put).await,
            other => other,
        }?;
        Ok(Version { e_tag: reply.e_tag, generation: reply.version })
    }

    async fn list(&self, prefix: &str) -> Result<Listing> {
        let path = self.path(prefix);
        let prefix = (!path.as_ref().is_empty()).then(|| format!("{path}/"));
        let mut listing = Listing::default();
        let mut memory = 0;
        let mut options =
            PaginatedListOptions { delimiter: Some("/".into()), ..Default::default() };
        loop {
            let reply = self.client().list_paginated(prefix.as_deref(), options.clone()).await;
            let PaginatedListResult { result: page, page_token } = reply.map_err(Self::explain)?;
            let paths =
                page.objects.iter().map(|object| &object.location).chain(&page.common_prefixes);
            memory += paths.map(|path| file_name(path).len() + size_of::<Object>()).sum::<usize>();
            listing.directories.extend(page.common_prefixes.iter().map(file_name));
            listing.objects.extend(page.objects.iter().map(|object| Object {
                name: file_name(&object.location),
                len: object.size,
                modified: Timestamp(object.last_modified.timestamp_millis()),
            }));
            match page_token.filter(|token| !token.is_empty()) {
                None => break,
                next if next == options.page_token || memory > MAX_LISTING_MEMORY => {
                    return Err(Error::unavailable(
                        "the listing does not end; check the endpoint, and keep other files out \
                         of this prefix",
                    ));
                }
                next => options.page_token = next,
            }
        }
        // A directory may span pages.
        listing.directories.sort();
        listing.directories.dedup();
        Ok(listing)
    }

    async fn names_after(&self, prefix: &str, name: &str) -> Result<Vec<String>> {
        let after = self.path(&format!("{prefix}/{name}"));
        let objects = self.client().list_with_offset(Some(&self.path(prefix)), &after);
        // Some stores, such as Azurite, ignore the offset.
        let later = objects.try_filter(|object| std::future::ready(object.location > after));
        let names = later.map_ok(|object| file_name(&object.location));
        names.take(LISTING_PAGE_LEN).try_collect().await.map_err(Self::explain)
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let path = self.path(key);
        self.retry_while_throttled(|| self.provider.delete(&path)).await
    }

    async fn begin_upload(&self, key: &str) -> Result<String> {
        let path = self.path(key);
        let options = self.attributes(key).into();
        self.client().create_multipart_opts(&path, options).await.map_err(Self::explain)
    }

    async fn put_part(&self, upload: &Upload, part: Part) -> Result<String> {
        let path = self.path(&upload.key);
        let payload = part.data.into_iter().collect();
        let reply = self.client().put_part(&path, &upload.id, part.index, payload).await;
        Ok(reply.map_err(Self::explain)?.content_id)
    }

    async fn complete_upload(&self, upload: &Upload, receipts: Vec<String>) -> Result<()> {
        let parts = receipts.into_iter().map(|content_id| PartId { content_id }).collect();
        let path = self.path(&upload.key);
        self.client()
            .complete_multipart(&path, &upload.id, parts)
            .await
            .map(drop)
            .map_err(Self::explain)
    }

    async fn abort_upload(&self, upload: &Upload) -> Result<()> {
        self.client()
            .abort_multipart(&self.path(&upload.key), &upload.id)
            .await
            .map_err(Self::explain)
    }
}

fn is_dropped_connection(error: &Error) -> bool {
    ["Connection reset", "Broken pipe"].iter().any(|cause| error.to_string().contains(cause))
}

/// Whether a ranged read failed because it starts at or after the end of the object. Azurite
/// answers a range that starts exactly at the end with an empty range, which the client rejects.
fn is_past_end(cause: &object_store::Error) -> bool {
    status(cause) == Some(416) || cause.to_string().contains("Wanted range starting at")
}
