//! Each kind of stored file has a version of its own. A release reads every version up to the
//! newest that it knows, and refuses a later one, so that it never rewrites a file without the
//! fields that it does not know.

use crate::base::{Error, ErrorKind, Result};

/// A kind of stored file, and the newest version of it that this release knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileKind {
    name: &'static str,
    pub newest: u32,
}

impl FileKind {
    // In the bucket.
    pub const FORMAT_FILE: Self = Self { name: "archive marker", newest: 2 };
    pub const TOPIC: Self = Self { name: "topic file", newest: 2 };
    pub const MANIFEST: Self = Self { name: "manifest", newest: 2 };
    pub const PAGE: Self = Self { name: "manifest page", newest: 2 };
    pub const SEGMENT: Self = Self { name: "segment", newest: 2 };
    pub const INDEXES: Self = Self { name: "segment index", newest: 2 };
    pub const GARBAGE: Self = Self { name: "garbage note", newest: 1 };
    pub const CLUSTER: Self = Self { name: "cluster metadata", newest: 1 };
    pub const OWNER: Self = Self { name: "owner record", newest: 1 };
    pub const PLACEMENT: Self = Self { name: "placement record", newest: 1 };
    pub const LIVENESS: Self = Self { name: "liveness question", newest: 1 };
    pub const OFFLOADERS: Self = Self { name: "list of offloaders", newest: 1 };
    pub const EMBEDDED: Self = Self { name: "embedded log's record", newest: 1 };

    // In the key store, and in an encrypted bucket.
    pub const KEYS: Self = Self { name: "key file", newest: 1 };

    // In an export's directory.
    #[cfg(feature = "parquet")]
    pub const EXPORT_SETTINGS: Self = Self { name: "export settings", newest: 1 };
    #[cfg(feature = "parquet")]
    pub const EXPORT_STATE: Self = Self { name: "export state", newest: 1 };

    // In a Kafka cluster.
    pub const COPY: Self = Self { name: "copy progress", newest: 1 };

    // On a local disk.
    pub const PINS: Self = Self { name: "pin state", newest: 1 };
    pub const UPLOAD: Self = Self { name: "upload journal", newest: 1 };
    pub const LOG_STATE: Self = Self { name: "log state", newest: 1 };
    pub const TOPIC_REGISTRY: Self = Self { name: "topic registry", newest: 1 };
    pub const GROUP_OFFSET: Self = Self { name: "group offset", newest: 1 };
    pub const RESTORE: Self = Self { name: "restore progress", newest: 2 };
    pub const CACHED: Self = Self { name: "cached object's source", newest: 1 };

    /// Fails unless this release can read `version`.
    pub fn check(self, version: u32) -> Result<()> {
        let Self { name, newest } = self;
        match version {
            0 => Err(Error::damaged("it has format version 0, which no release wrote")),
            _ if version <= newest => Ok(()),
            _ => Err(Error::new(
                ErrorKind::Unsupported,
                format_args!(
                    "it has {name} format version {version}, and this release reads up to version \
                     {newest}; upgrade Frostline. If no newer release has written it, it is damaged, and \
                     `frostline repair` writes a file of the bucket again once you have moved it away"
                ),
            )),
        }
    }
}
