//! Adapts an `object_store` client, and explains its errors.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use futures::TryStreamExt;
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{GetOptions, GetResult, ObjectStore, ObjectStoreExt, PutMode, UpdateVersion};

use super::{
    Backend, Condition, Listing, Object, Part, Sink, Upload, Version, no_old_versions, too_long,
};
use crate::error::{Error, ErrorKind, Result};
use crate::format::Timestamp;

pub struct Cloud<C> {
    client: C,
    prefix: Path,
}

impl<C> Cloud<C> {
    pub fn new(client: C, prefix: &str) -> Result<Self> {
        Ok(Self { client, prefix: Path::parse(prefix).map_err(Error::usage)? })
    }

    fn path(&self, key: &str) -> Path {
        self.prefix.parts().chain(Path::from(key).parts()).collect()
    }
}

#[async_trait]
impl<C: ObjectStore + MultipartStore> Backend for Cloud<C> {
    async fn get(&self, key: &str, limit: u64) -> Result<(Bytes, Version)> {
        let reply = self.client.get(&self.path(key)).await.map_err(explain)?;
        let (e_tag, generation) = (reply.meta.e_tag.clone(), reply.meta.version.clone());
        Ok((collect(reply, limit).await?, Version { e_tag, generation }))
    }

    async fn get_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        let limit = range.end - range.start;
        let options = GetOptions::new().with_range(Some(range));
        match self.client.get_opts(&self.path(key), options).await {
            Ok(reply) => collect(reply, limit).await,
            Err(cause) if cause.to_string().contains("416 Range Not") => Ok(Bytes::new()),
            Err(cause) => Err(explain(cause)),
        }
    }

    async fn stream_range(&self, key: &str, range: Range<u64>, sink: Sink<'_>) -> Result<()> {
        let (limit, mut received) = (range.end - range.start, 0);
        let options = GetOptions::new().with_range(Some(range));
        let mut pieces = match self.client.get_opts(&self.path(key), options).await {
            Ok(reply) => reply.into_stream(),
            Err(cause) if cause.to_string().contains("416 Range Not") => return Ok(()),
            Err(cause) => return Err(explain(cause)),
        };
        while let Some(piece) = pieces.try_next().await.map_err(explain)? {
            received += piece.len() as u64;
            if received > limit {
                return Err(too_long(limit));
            }
            sink(piece)?;
        }
        Ok(())
    }

    async fn get_overwritten(&self, key: &str, version: &Version, limit: u64) -> Result<Bytes> {
        let generation = version.generation.clone().ok_or_else(no_old_versions)?;
        let options = GetOptions::new().with_version(Some(generation));
        collect(self.client.get_opts(&self.path(key), options).await.map_err(explain)?, limit).await
    }

    async fn put(&self, key: &str, data: Vec<Bytes>, condition: Condition) -> Result<Version> {
        let mode = match condition {
            Condition::Always => PutMode::Overwrite,
            Condition::Absent => PutMode::Create,
            Condition::Unchanged(Version { e_tag, generation }) => {
                PutMode::Update(UpdateVersion { e_tag, version: generation })
            }
        };
        let (path, payload) = (self.path(key), data.into_iter().collect());
        let reply = self.client.put_opts(&path, payload, mode.into()).await.map_err(explain)?;
        Ok(Version { e_tag: reply.e_tag, generation: reply.version })
    }

    async fn list(&self, prefix: &str) -> Result<Listing> {
        let path = self.path(prefix);
        let reply = self.client.list_with_delimiter(Some(&path)).await.map_err(explain)?;
        let name = |path: &Path| path.filename().unwrap_or_default().to_owned();
        let objects = reply.objects.iter().map(|object| Object {
            name: name(&object.location),
            len: object.size,
            modified: Timestamp(object.last_modified.timestamp_millis()),
        });
        let directories = reply.common_prefixes.iter().map(name).collect();
        Ok(Listing { directories, objects: objects.collect() })
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.client.delete(&self.path(key)).await.map_err(explain)
    }

    async fn begin_upload(&self, key: &str) -> Result<String> {
        self.client.create_multipart(&self.path(key)).await.map_err(explain)
    }

    async fn put_part(&self, upload: &Upload, part: Part) -> Result<String> {
        let (path, payload) = (self.path(&upload.key), part.data.into_iter().collect());
        let reply = self.client.put_part(&path, &upload.id, part.index, payload).await;
        Ok(reply.map_err(explain)?.content_id)
    }

    async fn complete_upload(&self, upload: &Upload, receipts: Vec<String>) -> Result<()> {
        let parts = receipts.into_iter().map(|content_id| PartId { content_id }).collect();
        let path = self.path(&upload.key);
        self.client.complete_multipart(&path, &upload.id, parts).await.map(drop).map_err(explain)
    }

    async fn abort_upload(&self, upload: &Upload) -> Result<()> {
        self.client.abort_multipart(&self.path(&upload.key), &upload.id).await.map_err(explain)
    }
}

/// Reads a body without believing its stated length.
async fn collect(reply: GetResult, limit: u64) -> Result<Bytes> {
    let stated = reply.range.end.saturating_sub(reply.range.start);
    if stated > limit {
        return Err(too_long(limit));
    }
    let mut body = Vec::with_capacity(stated as usize);
    let mut pieces = reply.into_stream();
    while let Some(piece) = pieces.try_next().await.map_err(explain)? {
        if (body.len() + piece.len()) as u64 > limit {
            return Err(too_long(limit));
        }
        body.extend_from_slice(&piece);
    }
    Ok(body.into())
}

fn explain(cause: object_store::Error) -> Error {
    use object_store::Error as Cause;
    let root = std::iter::successors(Some(&cause as &dyn std::error::Error), |&e| e.source());
    let (text, root) =
        (cause.to_string(), root.last().map(ToString::to_string).unwrap_or_default());
    // Listings report every status as `Generic`, so the text has to tell.
    let says = |words: &[&str]| words.iter().any(|word| text.contains(word));
    match cause {
        _ if says(&["NoSuchBucket"]) => {
            Error::refused("the bucket does not exist; create it, or correct the store URL")
        }
        _ if says(&["InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken"]) => {
            Error::refused(format_args!(
                "the store rejects the credentials ({}); check AWS_ACCESS_KEY_ID and \
                 AWS_SECRET_ACCESS_KEY",
                error_code(&text)
            ))
        }
        _ if says(&["403 Forbidden", "401 Unauthorized"]) => Error::refused(format_args!(
            "the store denies access ({}); check the credentials and the bucket's policy",
            error_code(&text)
        )),
        Cause::NotFound { .. } => Error::new(ErrorKind::Missing, "it does not exist"),
        Cause::AlreadyExists { .. } | Cause::Precondition { .. } => {
            Error::new(ErrorKind::Conflict, "another writer changed it first")
        }
        _ if text.contains(&root) => Error::unavailable(format_args!("{text:.600}")),
        _ => Error::unavailable(format_args!(
            "cannot reach the store: {root:.200}; check the endpoint and the network ({text:.400})"
        )),
    }
}

/// Only the code is quoted, because the rest of such a reply repeats the key and signature.
fn error_code(reply: &str) -> &str {
    let code = reply.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<'));
    code.map_or("no reason given", |(code, _)| code)
}
