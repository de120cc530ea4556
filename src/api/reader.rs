//! Reading the archive from a program.

use std::ops::Range;
use std::time::Duration;

use futures::Stream;

use super::Config;
use crate::app::{SMALL_CACHE, open_archive, open_keys};
use crate::base::{Error, ErrorKind, Result};
use crate::format::{Offset, PartitionIndex, Record};
use crate::replay::{Catalog, History, Isolation};

/// Reads committed records from the bucket, with no broker and no Kafka client.
pub struct Reader(Catalog);

/// What one [`Reader::read`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Records {
    /// Can be empty before the archive's end, where records were compacted, aborted or erased.
    pub records: Vec<Record>,
    /// The offset for the next read. At the archive's end it is the offset that was asked for.
    pub next_offset: Offset,
    /// Whether the offsets up to `next_offset` are a gap, of any cause, accepted or not.
    pub gap: bool,
}

impl Reader {
    /// The config must set `store`. It needs `[encryption]` for an encrypted archive, and `[shred]` to
    /// read shredded topics.
    pub async fn open(config: &Config) -> Result<Self> {
        let archive = open_archive(&config.0, SMALL_CACHE)?;
        archive.require().await?;
        Ok(Self(Catalog::new(archive, open_keys(&config.0)?, Duration::from_secs(1))))
    }

    /// Each topic's name and number of partitions. A topic whose archive cannot be read is listed
    /// with 0 partitions, and reading it returns the cause.
    pub async fn topics(&self) -> Result<Vec<(String, i32)>> {
        let topics = self.0.archive.topics().await?;
        let found = topics.found.iter().map(|topic| (topic.public_name(), topic.partitions));
        Ok(found.chain(topics.unreadable.iter().map(|(name, _)| (name.to_string(), 0))).collect())
    }

    /// The readable offsets: from the archive's start to its first open transaction, or else to its
    /// end.
    pub async fn offsets(&self, topic: &str, partition: i32) -> Result<Range<Offset>> {
        let manifest = self.history(topic, partition).await?.manifest;
        Ok(manifest.start_offset..manifest.last_stable_offset())
    }

    /// The committed records at `offsets`, in order, as a `read_committed` consumer would get them.
    ///
    /// The stream ends at `offsets.end` or at the end of [`Reader::offsets`], whichever comes first.
    /// It downloads ahead of the caller, and its memory does not grow with the range. It gives an
    /// error, and then ends, at an offset below the archive's start (`Missing`) and at a gap that
    /// nobody has accepted (`Refused`).
    pub async fn records(
        &self,
        topic: &str,
        partition: i32,
        offsets: Range<Offset>,
    ) -> Result<impl Stream<Item = Result<Record>> + Send + Unpin + use<>> {
        Ok(self.history(topic, partition).await?.committed_records(offsets))
    }

    /// About `max_bytes` of records from `offset` on. Fails with `Missing` if `offset` is below the
    /// archive's start.
    pub async fn read(
        &self,
        topic: &str,
        partition: i32,
        offset: Offset,
        max_bytes: u64,
    ) -> Result<Records> {
        let history = self.history(topic, partition).await?;
        history.check_readable(offset)?;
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
