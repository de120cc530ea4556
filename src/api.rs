//! The archive's reader and the offloader, for programs that embed them. Both take the file that
//! the commands take, and need tokio's multi-threaded runtime.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::cleanup::missed_tombstones;
use crate::cli::{SMALL_CACHE, open_archive, open_keys};
use crate::error::{Error, ErrorKind, Result};
use crate::format::{Offset, PartitionIndex, Record};
use crate::log::{OsDisk, lock_dir};
use crate::replay::{Catalog, History, Isolation};
use crate::{config, offload};

/// The contents of a config file. Credentials come from the environment.
#[derive(Debug)]
pub struct Config(config::Config);

impl Config {
    /// Reads a TOML file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        config::Config::load(path.as_ref()).map(Self)
    }

    /// Takes the same as text.
    pub fn parse(text: &str) -> Result<Self> {
        config::Config::parse(text).map(Self)
    }
}

/// Reads committed records from the bucket, with no broker and no Kafka client.
pub struct Reader(Catalog);

/// What one [`Reader::read`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Records {
    /// Can be empty short of the end, where records were compacted, aborted or erased.
    pub records: Vec<Record>,
    /// Where to read on. At the archive's end it is the offset that was asked for.
    pub next_offset: Offset,
    /// Whether the offsets up to `next_offset` are a gap: lost before they could be archived.
    pub gap: bool,
}

impl Reader {
    /// Needs `store`, and `[shred]` for shredded topics.
    pub async fn open(config: &Config) -> Result<Self> {
        let archive = open_archive(&config.0, SMALL_CACHE)?;
        archive.require().await?;
        Ok(Self(Catalog::new(archive, open_keys(&config.0)?, Duration::from_secs(1))))
    }

    /// Each topic's name and number of partitions. One whose archive cannot be read is listed with
    /// none, and reading it gives the cause.
    pub async fn topics(&self) -> Result<Vec<(String, i32)>> {
        let topics = self.0.archive.topics().await?;
        let found = topics.found.iter().map(|topic| (topic.public_name(), topic.partitions));
        Ok(found.chain(topics.unreadable.iter().map(|(name, _)| (name.to_string(), 0))).collect())
    }

    /// From the partition's start to its first open transaction, or its end.
    pub async fn offsets(&self, topic: &str, partition: i32) -> Result<Range<Offset>> {
        let manifest = self.history(topic, partition).await?.manifest;
        Ok(manifest.start_offset..manifest.last_stable_offset())
    }

    /// About `max_bytes` of records from `offset` on. `Missing` if that is below the start.
    pub async fn read(
        &self,
        topic: &str,
        partition: i32,
        offset: Offset,
        max_bytes: u64,
    ) -> Result<Records> {
        let history = self.history(topic, partition).await?;
        if offset < history.manifest.start_offset {
            let message = format_args!(
                "offset {offset} is below the archive's start, {}",
                history.manifest.start_offset
            );
            return Err(Error::new(ErrorKind::Missing, message).at(&history.partition.id));
        }
        if let Some(end) = history.manifest.doubted_below().filter(|&end| offset <= end) {
            return Err(Error::refused(missed_tombstones(end)).at(&history.partition.id));
        }
        let fetched = history.fetch(offset, Isolation::ReadCommitted, max_bytes).await?;
        let mut records = Vec::new();
        for batch in fetched.visible()? {
            records.extend(
                batch
                    .records()
                    .and_then(Iterator::collect::<Result<Vec<_>, _>>)
                    .map_err(Error::damaged)?,
            );
        }
        records.retain(|record| record.offset >= offset);
        let next_offset = fetched.next_offset.max(offset);
        Ok(Records {
            records,
            next_offset,
            gap: next_offset > offset && history.manifest.gap_at(offset).is_some(),
        })
    }

    async fn history(&self, topic: &str, partition: i32) -> Result<History> {
        let id = self
            .0
            .topic(topic, self.0.recent())
            .await?
            .and_then(|found| found.partition(PartitionIndex(partition)));
        let id = id.ok_or_else(|| {
            Error::new(
                ErrorKind::Missing,
                format_args!("the archive has no partition {topic}-{partition}"),
            )
        })?;
        self.0.history(&id, self.0.recent()).await
    }
}

/// What `frostline offload` runs.
pub struct Offloader {
    inner: offload::Offloader,
    _lock: std::fs::File,
}

impl Offloader {
    /// Needs `store` and `offload.log_dirs`, and takes the data directory for itself.
    pub fn new(config: &Config) -> Result<Self> {
        let (config, settings) = (&config.0, config.0.offload()?);
        let _lock = lock_dir(&settings.data_dir)?;
        let inner = offload::Offloader::new(
            open_archive(config, SMALL_CACHE)?,
            open_keys(config)?,
            Arc::new(OsDisk),
            settings,
        )?;
        Ok(Self { inner, _lock })
    }

    /// Runs until `stop` completes, and then commits what is already uploaded.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<()> {
        let token = CancellationToken::new();
        let mut run = std::pin::pin!(self.inner.run(token.clone()));
        tokio::select! {
            result = &mut run => return result,
            () = stop => token.cancel(),
        }
        run.await
    }
}
