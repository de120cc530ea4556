//! Proves that the bucket holds a range of records, before the brokers' copy is deleted.
//! Sealed records are opened too, because they are lost without their keys.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;
use serde::Deserialize;
use tokio::time::Instant;

use crate::archive::{Partition, Segment};
use crate::base::{Error, Result};
use crate::format::{Offset, batches};
use crate::shred::KeyStore;

/// How much of each segment is downloaded, and checked against the segment's index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReadBack {
    /// Every chunk that holds a record which is to be evicted.
    #[default]
    All,
    /// Only the last, which shows that the object exists and is not cut short.
    LastChunk,
}

impl ReadBack {
    /// Reads those of `segments` that hold `offsets`, and returns the offset that it got to. That is
    /// short of the end only if `deadline` has passed. `partition` and `keys` must have empty
    /// caches.
    pub(super) async fn run(
        self,
        partition: &Partition,
        keys: Option<&Arc<KeyStore>>,
        segments: &[Segment],
        offsets: &Range<Offset>,
        deadline: Option<Instant>,
    ) -> Result<Offset> {
        for segment in segments.iter().take_while(|segment| segment.offsets.start < offsets.end) {
            let index = partition.index(segment).await?;
            let count = index.chunks.len();
            let chunks = match self {
                Self::All => {
                    index.chunk_at(offsets.start)..count.min(index.chunk_at(offsets.end + -1) + 1)
                }
                Self::LastChunk => count.saturating_sub(1)..count,
            };
            let mut chunks = partition.scan(segment, &index, chunks);
            while let Some(chunk) = chunks.try_next().await? {
                if segment.sealed {
                    check_opens(partition, keys, segment, chunk).await?;
                }
            }
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                return Ok(segment.offsets.end.min(offsets.end));
            }
        }
        Ok(offsets.end)
    }
}

/// Fails unless each record in a chunk of a sealed segment can be opened, or has been erased.
async fn check_opens(
    partition: &Partition,
    keys: Option<&Arc<KeyStore>>,
    segment: &Segment,
    chunk: Bytes,
) -> Result<()> {
    let keys = keys.ok_or_else(|| {
        Error::refused(
            "it is shredded, and its records are evicted only once they have been opened",
        )
        .at(&partition.id)
        .remedy("give the maintainer the [shred] table")
    })?;
    let sealed: Result<Vec<_>, _> = batches(chunk).collect();
    let sealed = sealed.map_err(|cause| partition.unreadable(segment, cause))?;
    let mut opened = 0;
    while opened < sealed.len() {
        opened += keys.open(&partition.stored_as, &sealed[opened..]).await?.len();
    }
    Ok(())
}
