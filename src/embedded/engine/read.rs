//! Reading, through the page cache and without holding the log's lock.

use std::ops::ControlFlow;

use super::Log;
use super::segment::{Segment, SegmentCursor};
use crate::base::{Error, ErrorKind, Result, Timestamp, lock};
use crate::format::{Batch, BatchHeader, BlockingBudget, Malformed, Offset, ProducerId, Record};
use crate::log::{RecordBytes, SeekHints, SelectedBatches};

/// Limits the memory of searches by timestamp. A holder may also wait for `CODEC_MEMORY`.
static SEARCH_MEMORY: BlockingBudget = BlockingBudget::new();

impl Log {
    /// Records from `offset` on: about `max_bytes` of them, and at least one if there is any.
    /// An offset that compaction removed gives the next record. Transactions are not filtered.
    pub fn read(&self, mut offset: Offset, max_bytes: u64) -> Result<Vec<Record>> {
        loop {
            let batches = self.batches(offset..Offset::MAX, max_bytes, true)?;
            let mut records = Vec::new();
            for batch in batches.iter().filter(|batch| !batch.header.has(BatchHeader::CONTROL)) {
                let all = batch.records().and_then(Iterator::collect::<Result<Vec<_>, _>>);
                records.extend(
                    all.map_err(Error::damaged)?
                        .into_iter()
                        .filter(|record| record.offset >= offset),
                );
            }
            match batches.last() {
                Some(last) if records.is_empty() => offset = last.header.next_offset(),
                _ => return Ok(records),
            }
        }
    }

    /// Whole batches that overlap `offsets`. Fails with `Missing` if `offsets` start below the log.
    pub(crate) fn batches(
        &self,
        offsets: std::ops::Range<Offset>,
        max_bytes: u64,
        at_least_one: bool,
    ) -> Result<Vec<Batch>> {
        let mut found = Vec::<Batch>::new();
        let mut bytes = 0;
        let mut offset = offsets.start;
        let end = offsets.end.min(self.offsets().end);
        while offset < end {
            let Some(cursor) = self
                .cursor(offset)
                .or_else(|error| if found.is_empty() { Err(error) } else { Ok(None) })?
            else {
                break;
            };
            for batch in cursor {
                let batch = match batch {
                    Err(_) if !found.is_empty() => return Ok(found),
                    other => other?,
                };
                bytes += batch.bytes.len() as u64;
                if batch.header.base_offset >= end
                    || (bytes > max_bytes && !(at_least_one && found.is_empty()))
                {
                    return Ok(found);
                }
                offset = batch.header.next_offset();
                found.push(batch);
            }
        }
        Ok(found)
    }

    /// Like `batches`, but returns a part of one segment's file, and does not check the batches.
    /// Returns `None` if the log has no batch at or after `offsets.start`.
    pub(crate) fn select_batches(
        &self,
        offsets: &std::ops::Range<Offset>,
        max_bytes: u64,
        at_least_one: bool,
    ) -> Result<Option<SelectedBatches>> {
        let found = self.with_segment(offsets.start, |segment| {
            let whole = RecordBytes::in_file(segment.file.clone(), segment.len());
            (whole, SeekHints::new(&segment.indexes, offsets, max_bytes), segment.path.clone())
        })?;
        let Some((whole, hints, path)) = found else { return Ok(None) };
        whole
            .cut(hints, offsets, max_bytes, at_least_one)
            .map(Some)
            .map_err(|cause| Error::damaged(cause).at(path.display()))
    }

    fn cursor(&self, offset: Offset) -> Result<Option<SegmentCursor>> {
        self.with_segment(offset, |segment| segment.cursor(offset))
    }

    /// Calls `inspect`, under the lock, on the first segment with a batch at or after `offset`.
    fn with_segment<T>(
        &self,
        offset: Offset,
        inspect: impl FnOnce(&Segment) -> T,
    ) -> Result<Option<T>> {
        let state = lock(&self.state);
        let start = state.first_base().max(state.saved.trimmed_to);
        if offset < start {
            return Err(Error::new(
                ErrorKind::Missing,
                format_args!("offset {offset} is below the log's start, {start}"),
            ));
        }
        let earlier_segments =
            state.closed.partition_point(|segment| segment.next_offset <= offset);
        Ok(state
            .segments()
            .skip(earlier_segments)
            .find(|s| s.len() > 0 && s.next_offset > offset)
            .map(inspect))
    }

    /// Where `read_committed` stops.
    pub(crate) fn last_stable_offset(&self) -> Offset {
        let offsets = self.offsets();
        let open = lock(&self.state).transactions.open.earliest();
        open.filter(|&first| first >= offsets.start).unwrap_or(offsets.end)
    }

    /// The aborted transactions that overlap `offsets`, by first offset.
    pub(crate) fn aborted(&self, offsets: std::ops::Range<Offset>) -> Vec<(ProducerId, Offset)> {
        let state = lock(&self.state);
        let overlapping = state
            .transactions
            .aborted
            .iter()
            .filter(|a| a.marker >= offsets.start && a.first < offsets.end);
        let mut found: Vec<_> =
            overlapping.map(|aborted| (aborted.producer, aborted.first)).collect();
        found.sort_unstable_by_key(|&(_, first)| first);
        found
    }

    pub(crate) fn max_timestamp(&self) -> Timestamp {
        lock(&self.state)
            .segments()
            .map(|segment| segment.indexes.max_timestamp())
            .fold(Timestamp::NONE, Ord::max)
    }

    /// The first record at or after `time`.
    pub fn seek(&self, time: Timestamp) -> Result<Option<Record>> {
        self.search(time, |batch, offset, _| {
            let (mut records, _lease) = batch.records_within_budget()?;
            let found = records.find(|record| record.as_ref().map_or(true, |r| r.offset == offset));
            found.unwrap_or(Err(Malformed::Truncated))
        })
    }

    /// Like `seek`, but returns only the offset and timestamp, and so holds no decompressed batch.
    pub(crate) fn seek_offset(&self, time: Timestamp) -> Result<Option<(Offset, Timestamp)>> {
        self.search(time, |_, offset, timestamp| Ok((offset, timestamp)))
    }

    /// Finds the first record at or after `time`, and passes its batch, offset and timestamp to
    /// `extract`.
    fn search<T>(
        &self,
        time: Timestamp,
        extract: impl FnOnce(&Batch, Offset, Timestamp) -> Result<T, Malformed>,
    ) -> Result<Option<T>> {
        let offsets = self.offsets();
        let cursors: Vec<SegmentCursor> = (lock(&self.state).segments())
            .filter(|segment| segment.indexes.max_timestamp() >= time)
            .map(|segment| segment.cursor(segment.indexes.offset_of(time).max(offsets.start)))
            .collect();
        for cursor in cursors {
            let _lease = SEARCH_MEMORY.lease(cursor.memory);
            for batch in cursor {
                let batch = batch?;
                if batch.header.max_timestamp < time {
                    continue;
                }
                let found = batch.scan(|record| {
                    match record.timestamp >= time && offsets.contains(&record.offset) {
                        true => ControlFlow::Break(record),
                        false => ControlFlow::Continue(()),
                    }
                });
                if let Some(record) = found.map_err(Error::damaged)? {
                    let result = extract(&batch, record.offset, record.timestamp);
                    return result.map(Some).map_err(Error::damaged);
                }
            }
        }
        Ok(None)
    }
}
