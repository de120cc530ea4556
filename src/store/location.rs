//! Store URLs, as people type them.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::Deserialize;

use crate::base::{Error, Result};

/// Where a bucket is: `s3://bucket/prefix`, `gs://bucket/prefix`, `az://container/prefix` or
/// `file:///directory`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum StoreUrl {
    S3 { bucket: String, prefix: String },
    Gcs { bucket: String, prefix: String },
    Azure { container: String, prefix: String },
    File(PathBuf),
}

/// No error repeats the URL, in case it holds credentials.
impl FromStr for StoreUrl {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self> {
        match url.trim().split_once("://") {
            Some(("file", path)) if !path.is_empty() => parse_directory(path).map(Self::File),
            Some(("s3", rest)) => bucket_and_prefix(rest)
                .map(|(bucket, prefix)| Self::S3 { bucket, prefix })
                .ok_or_else(|| {
                    Error::usage(
                        "write the store as s3://BUCKET/PREFIX; the endpoint and credentials belong \
                         in AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
                    )
                }),
            Some(("gs", rest)) => bucket_and_prefix(rest)
                .map(|(bucket, prefix)| Self::Gcs { bucket, prefix })
                .ok_or_else(|| {
                    Error::usage(
                        "write the store as gs://BUCKET/PREFIX; credentials belong in the file that \
                         GOOGLE_APPLICATION_CREDENTIALS names",
                    )
                }),
            Some(("az", rest)) => bucket_and_prefix(rest)
                // A dot means that the user wrote the account's host name in place of the
                // container.
                .filter(|(container, _)| !container.contains('.'))
                .map(|(container, prefix)| Self::Azure { container, prefix })
                .ok_or_else(|| {
                    Error::usage(
                        "write the store as az://CONTAINER/PREFIX; the account belongs in \
                         AZURE_STORAGE_ACCOUNT, and a signature in AZURE_STORAGE_SAS_TOKEN",
                    )
                }),
            _ => Err(Error::usage(
                "a store is s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, az://CONTAINER/PREFIX or \
                 file:///DIRECTORY",
            )),
        }
    }
}

fn bucket_and_prefix(rest: &str) -> Option<(String, String)> {
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    let legal = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    (!bucket.is_empty() && bucket.chars().all(legal) && !prefix.contains('?'))
        .then(|| (bucket.into(), prefix.trim_matches('/').into()))
}

/// Expands a leading `~`, and normalizes the path.
fn parse_directory(path: &str) -> Result<PathBuf> {
    let path = match path.strip_prefix('~') {
        None => PathBuf::from(path),
        Some(rest) if rest.is_empty() || rest.starts_with('/') => std::env::home_dir()
            .ok_or_else(|| Error::usage("file://~ needs HOME; set it, or write the whole path"))?
            .join(rest.trim_start_matches('/')),
        Some(_) => {
            return Err(Error::usage("file://~USER is not expanded; write the whole path"));
        }
    };
    Ok(path.components().collect())
}

impl TryFrom<String> for StoreUrl {
    type Error = Error;
    fn try_from(url: String) -> Result<Self> {
        url.parse()
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, bucket, prefix) = match self {
            Self::S3 { bucket, prefix } => ("s3", bucket, prefix),
            Self::Gcs { bucket, prefix } => ("gs", bucket, prefix),
            Self::Azure { container, prefix } => ("az", container, prefix),
            Self::File(path) => return write!(out, "file://{}", path.display()),
        };
        let slash = if prefix.is_empty() { "" } else { "/" };
        write!(out, "{scheme}://{bucket}{slash}{prefix}")
    }
}
