//! Finding records by time. Timestamps need not rise with offsets, so each level of the archive
//! records only its largest, and a search skips whatever is too old as a whole.

use super::{History, Isolation};
use crate::archive::{Opened, Segment};
use crate::error::{Error, Result};
use crate::format::{LeaderEpoch, Offset, Timestamp, batches};
use crate::runtime::blocking;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    pub offset: Offset,
    pub timestamp: Timestamp,
    pub leader_epoch: LeaderEpoch,
}

impl History {
    /// The first record at or after `time`.
    pub async fn seek(&self, time: Timestamp, isolation: Isolation) -> Result<Option<Found>> {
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
    ) -> Result<Option<Found>> {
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
    pub async fn latest_in_time(&self, isolation: Isolation) -> Result<Option<Found>> {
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
        opened: &Opened,
        chunk: usize,
        mut time: Timestamp,
        mut steps: usize,
        unseal: bool,
    ) -> Result<Option<Found>> {
        let segment = &opened.segment;
        let unreadable = |cause| self.partition.unreadable(segment, cause);
        let bytes =
            opened.chunk(chunk..chunk + 1).await?.piece.load().map_err(Error::unavailable)?;
        let mut all = batches(bytes).collect::<Result<Vec<_>, _>>().map_err(unreadable)?;
        if unseal && segment.sealed {
            all.retain(|batch| batch.header.max_timestamp >= time);
            all = self.unseal(&all).await?;
        }
        let search = || {
            let mut found = None;
            for batch in all {
                if batch.header.max_timestamp < time {
                    continue;
                }
                for record in batch.records()? {
                    let crate::format::Record { offset, timestamp, .. } = record?;
                    if timestamp >= time && offset >= self.manifest.start_offset {
                        let leader_epoch = batch.header.leader_epoch;
                        found = Some(Found { offset, timestamp, leader_epoch });
                        (time, steps) = (Timestamp(timestamp.0.saturating_add(1)), steps - 1);
                        if steps == 0 {
                            return Ok(found);
                        }
                    }
                }
            }
            Ok(found)
        };
        blocking(search).map_err(unreadable)
    }
}
