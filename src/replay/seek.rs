//! Finds records by time. Timestamps need not rise with offsets, so each page, segment and chunk
//! records its largest timestamp, and a search skips those that are too old.

use std::ops::ControlFlow;

use super::{History, Isolation};
use crate::archive::{OpenSegment, Segment, epoch_of};
use crate::base::{Error, Result, Timestamp, blocking};
use crate::format::{Batch, LeaderEpoch, Malformed, Offset, batches};

/// Memory to allow for one opened batch. A batch of the largest uncompressed size takes this much
/// under Snappy, however small it is when sealed.
const UNSEALED_BYTES: u64 = 12 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OffsetAndTime {
    pub offset: Offset,
    pub timestamp: Timestamp,
    pub leader_epoch: LeaderEpoch,
}

impl History {
    /// The first record at or after `time`.
    pub async fn seek(
        &self,
        time: Timestamp,
        isolation: Isolation,
    ) -> Result<Option<OffsetAndTime>> {
        self.partition
            .unless_collected(&self.manifest, self.search(time, isolation, true).await)
            .await
    }

    /// Finds the first record at or after `time`. With `unseal`, skips the records of erased
    /// subjects.
    async fn search(
        &self,
        time: Timestamp,
        isolation: Isolation,
        unseal: bool,
    ) -> Result<Option<OffsetAndTime>> {
        let offsets = self.manifest.start_offset..self.end(isolation);
        let mut walk = self.partition.walk(&self.manifest.entries, |extent| {
            extent.max_timestamp >= time && extent.overlaps(&offsets)
        });
        while let Some(segment) = walk.next().await? {
            let open_segment = self.partition.open(segment).await?;
            let index = &open_segment.index;
            for at in index.chunk_at(offsets.start)..index.chunks.len() {
                if index.chunks[at].max_timestamp >= time
                    && let Some(found) =
                        self.search_chunk(&open_segment, at, time, 1, unseal).await?
                {
                    return Ok(Some(found).filter(|found| found.offset < offsets.end));
                }
            }
        }
        Ok(None)
    }

    /// The first record with the largest timestamp, even if it was erased.
    pub async fn seek_max_timestamp(&self, isolation: Isolation) -> Result<Option<OffsetAndTime>> {
        let found = async {
            match self.max_timestamp().await? {
                Timestamp::NONE => Ok(None),
                largest => self.search(largest, isolation, false).await,
            }
        };
        self.partition.unless_collected(&self.manifest, found.await).await
    }

    async fn max_timestamp(&self) -> Result<Timestamp> {
        let start = self.manifest.start_offset;
        let mut largest = Timestamp::NONE;
        // An entry that begins below the archive's start is read, because its largest timestamp may
        // belong to a trimmed record.
        let mut walk =
            self.partition.walk(&self.manifest.entries, |extent| extent.offsets.start < start);
        let mut entries = self.manifest.entries.clone();
        while let Some(entry) = walk.next_entry().await? {
            match entry {
                crate::archive::ManifestEntry::Page(page) => {
                    entries.extend(self.partition.page(&page).await?.iter().cloned());
                }
                crate::archive::ManifestEntry::Segment(segment) => {
                    largest = largest.max(self.max_timestamp_after_start(segment).await?);
                }
            }
        }
        let extents = entries
            .iter()
            .map(|entry| entry.extent())
            .filter(|extent| extent.offsets.start >= start);
        Ok(extents.map(|extent| extent.max_timestamp).fold(largest, Timestamp::max))
    }

    async fn max_timestamp_after_start(&self, segment: Segment) -> Result<Timestamp> {
        let open_segment = self.partition.open(segment).await?;
        let index = &open_segment.index;
        let first = index.chunk_at(self.manifest.start_offset);
        let Some(later) = index.chunks.get(first + 1..) else { return Ok(Timestamp::NONE) };
        let found =
            self.search_chunk(&open_segment, first, Timestamp(0), usize::MAX, false).await?;
        let largest = found.map_or(Timestamp::NONE, |found| found.timestamp);
        Ok(later.iter().map(|chunk| chunk.max_timestamp).fold(largest, Timestamp::max))
    }

    /// Finds the chunk's first record at or after `time`, then the first later than that, and
    /// so on, at most `max_matches` times. Returns the last one found.
    async fn search_chunk(
        &self,
        open_segment: &OpenSegment,
        chunk: usize,
        time: Timestamp,
        max_matches: usize,
        unseal: bool,
    ) -> Result<Option<OffsetAndTime>> {
        let unreadable = |cause| self.partition.unreadable(&open_segment.segment, cause);
        let unseal = unseal && open_segment.segment.sealed;
        let len = open_segment.index.chunks[chunk].len;
        let memory = if unseal { 3 * len + UNSEALED_BYTES } else { len };
        let _lease = open_segment.lease_for_search(memory).await;
        let bytes =
            open_segment.chunk(chunk..chunk + 1).await?.piece.load().map_err(Error::unavailable)?;
        let mut search = TimestampSearch {
            start: self.manifest.start_offset,
            adopted_at: self.manifest.adopted_at(),
            time,
            matches_left: max_matches,
            found: None,
        };
        if unseal {
            for batch in batches(bytes) {
                let batch = batch.map_err(unreadable)?;
                if search.wants(&batch) {
                    for batch in self.unseal(&[batch]).await? {
                        blocking(|| search.scan(&batch)).map_err(unreadable)?;
                    }
                }
            }
        } else {
            blocking(|| batches(bytes).try_for_each(|batch| search.scan(&batch?)))
                .map_err(unreadable)?;
        }
        Ok(search.found)
    }
}

/// The state of one `search_chunk` call.
struct TimestampSearch {
    /// The archive's start. Records below it are ignored.
    start: Offset,
    adopted_at: Offset,
    /// The next match must be at or after this time.
    time: Timestamp,
    /// How many more matches to look for.
    matches_left: usize,
    found: Option<OffsetAndTime>,
}

impl TimestampSearch {
    fn wants(&self, batch: &Batch) -> bool {
        self.matches_left > 0 && batch.header.max_timestamp >= self.time
    }

    fn scan(&mut self, batch: &Batch) -> Result<(), Malformed> {
        if !self.wants(batch) {
            return Ok(());
        }
        let leader_epoch = epoch_of(&batch.header, self.adopted_at);
        let stopped = batch.scan(|record| {
            if record.timestamp >= self.time && record.offset >= self.start {
                self.found = Some(OffsetAndTime {
                    offset: record.offset,
                    timestamp: record.timestamp,
                    leader_epoch,
                });
                self.time = Timestamp(record.timestamp.0.saturating_add(1));
                self.matches_left -= 1;
            }
            if self.matches_left == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        stopped.map(drop)
    }
}
