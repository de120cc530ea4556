//! Finding records by time. Timestamps need not rise with offsets, so each level of the archive
//! records only its largest, and a search skips whatever is too old as a whole.

use std::ops::ControlFlow;

use super::{History, Isolation};
use crate::archive::{OpenSegment, Segment};
use crate::base::{Error, Result, Timestamp, blocking};
use crate::format::{Batch, LeaderEpoch, Malformed, Offset, batches};

/// Snappy shrinks a batch that inflates to the limit to this, however small it is sealed.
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

    /// With `unseal`, the records of erased subjects are passed over.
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
            let opened = self.partition.open(segment).await?;
            let index = &opened.index;
            for at in index.chunk_at(offsets.start)..index.chunks.len() {
                if index.chunks[at].max_timestamp >= time
                    && let Some(found) = self.rising_times(&opened, at, time, 1, unseal).await?
                {
                    return Ok(Some(found).filter(|found| found.offset < offsets.end));
                }
            }
        }
        Ok(None)
    }

    /// The first record with the largest timestamp, even if it was erased.
    pub async fn latest_in_time(&self, isolation: Isolation) -> Result<Option<OffsetAndTime>> {
        let found = async {
            match self.largest_time().await? {
                Timestamp::NONE => Ok(None),
                largest => self.search(largest, isolation, false).await,
            }
        };
        self.partition.unless_collected(&self.manifest, found.await).await
    }

    async fn largest_time(&self) -> Result<Timestamp> {
        let start = self.manifest.start_offset;
        let mut largest = Timestamp::NONE;
        // What straddles the start is opened, because its largest time may have been trimmed.
        let mut walk = self.partition.walk(&self.manifest.entries, |e| e.offsets.start < start);
        let mut whole = self.manifest.entries.clone();
        while let Some(entry) = walk.next_entry().await? {
            match entry {
                crate::archive::Entry::Page(page) => {
                    whole.extend(self.partition.page(&page).await?.iter().cloned());
                }
                crate::archive::Entry::Segment(segment) => {
                    largest = largest.max(self.largest_after_start(segment).await?);
                }
            }
        }
        let extents = whole.iter().map(|entry| entry.extent()).filter(|e| e.offsets.start >= start);
        Ok(extents.map(|extent| extent.max_timestamp).fold(largest, Timestamp::max))
    }

    async fn largest_after_start(&self, segment: Segment) -> Result<Timestamp> {
        let opened = self.partition.open(segment).await?;
        let index = &opened.index;
        let first = index.chunk_at(self.manifest.start_offset);
        let Some(later) = index.chunks.get(first + 1..) else { return Ok(Timestamp::NONE) };
        let found = self.rising_times(&opened, first, Timestamp(0), usize::MAX, false).await?;
        let largest = found.map_or(Timestamp::NONE, |found| found.timestamp);
        Ok(later.iter().map(|chunk| chunk.max_timestamp).fold(largest, Timestamp::max))
    }

    /// Finds the chunk's first record at or after `time`, then the first later than that, and
    /// so on, at most `steps` times. Returns the last one found.
    async fn rising_times(
        &self,
        opened: &OpenSegment,
        chunk: usize,
        time: Timestamp,
        steps: usize,
        unseal: bool,
    ) -> Result<Option<OffsetAndTime>> {
        let unreadable = |cause| self.partition.unreadable(&opened.segment, cause);
        let unseal = unseal && opened.segment.sealed;
        let len = opened.index.chunks[chunk].len;
        let memory = if unseal { 3 * len + UNSEALED_BYTES } else { len };
        let _lease = opened.lease_for_search(memory).await;
        let bytes =
            opened.chunk(chunk..chunk + 1).await?.piece.load().map_err(Error::unavailable)?;
        let mut search = Search { start: self.manifest.start_offset, time, steps, found: None };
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

/// How far `rising_times` has got.
struct Search {
    start: Offset,
    time: Timestamp,
    steps: usize,
    found: Option<OffsetAndTime>,
}

impl Search {
    fn wants(&self, batch: &Batch) -> bool {
        self.steps > 0 && batch.header.max_timestamp >= self.time
    }

    fn scan(&mut self, batch: &Batch) -> Result<(), Malformed> {
        if !self.wants(batch) {
            return Ok(());
        }
        let leader_epoch = batch.header.leader_epoch;
        let stopped = batch.scan(|record| {
            if record.timestamp >= self.time && record.offset >= self.start {
                self.found = Some(OffsetAndTime {
                    offset: record.offset,
                    timestamp: record.timestamp,
                    leader_epoch,
                });
                self.time = Timestamp(record.timestamp.0.saturating_add(1));
                self.steps -= 1;
            }
            if self.steps == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        stopped.map(drop)
    }
}
