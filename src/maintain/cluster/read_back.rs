//! Proves that the bucket holds a range of records, before the brokers' copy is deleted.

use std::ops::Range;

use futures::TryStreamExt;
use serde::Deserialize;
use tokio::time::Instant;

use crate::archive::{Partition, Segment};
use crate::base::Result;
use crate::format::Offset;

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
    /// short of the end only if `deadline` has passed. `partition` must have empty caches.
    pub(super) async fn run(
        self,
        partition: &Partition,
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
            partition.scan(segment, &index, chunks).try_for_each(async |_| Ok(())).await?;
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                return Ok(segment.offsets.end.min(offsets.end));
            }
        }
        Ok(offsets.end)
    }
}
