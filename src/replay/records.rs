//! Reads a range from end to end, as batches or as records, without markers and aborted records.

use std::ops::{ControlFlow, Range};

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use super::{History, Isolation, ReadAhead, ReadAheadState};
use crate::archive::PartitionId;
use crate::base::{Error, ErrorKind, Result, blocking};
use crate::cleanup::missed_tombstones;
use crate::format::{Batch, Malformed, Offset, Record, Records, describe_offsets};

const FETCH_BYTES: u64 = 4 << 20;
const READ_AHEAD_BYTES: u64 = 64 << 20;

impl History {
    /// Fails if the records at `offset` are gone, or may belong to keys that were deleted.
    pub fn check_readable(&self, offset: Offset) -> Result<()> {
        let start = self.manifest.start_offset;
        if offset < start {
            let message = format_args!("offset {offset} is below the archive's start, {start}");
            return Err(Error::new(ErrorKind::Missing, message).at(&self.partition.id));
        }
        match self.manifest.unaccepted_missed_tombstones_below().filter(|&end| offset <= end) {
            Some(end) => Err(Error::refused(missed_tombstones(end)).at(&self.partition.id)),
            None => Ok(()),
        }
    }

    /// Fails unless a reader may pass all of `offsets`, whatever the archive lacks of them.
    pub fn check_complete(&self, offsets: &Range<Offset>) -> Result<()> {
        if offsets.is_empty() {
            return Ok(());
        }
        self.check_readable(offsets.start)?;
        self.check_gaps_accepted(offsets)
    }

    pub fn check_gaps_accepted(&self, offsets: &Range<Offset>) -> Result<()> {
        let unaccepted = self.manifest.unaccepted_gaps();
        let overlaps =
            |gap: &&Range<Offset>| gap.start.max(offsets.start) < gap.end.min(offsets.end);
        let Some(gap) = unaccepted.iter().find(overlaps) else { return Ok(()) };
        let error = Error::refused(format_args!("{} are a gap", describe_offsets(gap)));
        let remedy =
            format_args!("if no replica has them, run `frostline accept-gap --before {}`", gap.end);
        Err(error.remedy(remedy).at(&self.partition.id))
    }

    /// The batches that a client hands to its application, a few megabytes at a time. A gap that
    /// nobody has accepted is an error, which ends the stream.
    pub fn visible_batches(
        self,
        offsets: Range<Offset>,
        isolation: Isolation,
    ) -> BoxStream<'static, Result<VisibleBatches>> {
        self.visible_batches_with(offsets, isolation, READ_AHEAD_BYTES)
    }

    /// Like `visible_batches`, for one of several streams that share the cache.
    pub fn visible_batches_with(
        self,
        offsets: Range<Offset>,
        isolation: Isolation,
        read_ahead_bytes: u64,
    ) -> BoxStream<'static, Result<VisibleBatches>> {
        let cursor = BatchCursor {
            history: self,
            isolation,
            read_ahead: ReadAhead::up_to(offsets.end, read_ahead_bytes),
            unfetched: offsets,
            read_ahead_state: ReadAheadState::default(),
        };
        let reads = stream::try_unfold(cursor, async |mut cursor| {
            Ok(cursor.next().await?.map(|visible| (visible, cursor)))
        });
        reads.boxed()
    }

    /// What a `read_committed` consumer would get of `offsets`, as far as the last stable offset. Any
    /// error ends the stream.
    pub fn committed_records(self, offsets: Range<Offset>) -> BoxStream<'static, Result<Record>> {
        let id = self.partition.id.clone();
        let reads = self.visible_batches(offsets, Isolation::ReadCommitted);
        let records = reads.map_ok(move |VisibleBatches { batches, offsets, .. }| {
            let id = id.clone();
            let each =
                batches.into_iter().flat_map(move |it| records_in(&id, &it, offsets.clone()));
            stream::iter(each)
        });
        let mut failed = false;
        let until_error = move |item: &Result<Record>| {
            std::future::ready(!std::mem::replace(&mut failed, item.is_err()))
        };
        records.try_flatten().take_while(until_error).boxed()
    }
}

/// What one read has found.
pub struct VisibleBatches {
    /// The first and the last may extend beyond `offsets`.
    pub batches: Vec<Batch>,
    pub offsets: Range<Offset>,
    /// How many records were left out because their transaction's outcome is unknown.
    pub withheld: u64,
}

impl VisibleBatches {
    /// Calls `on_record` for each record until it breaks, and returns that record's offset. It
    /// blocks, since it lets only one very large batch of the process be decompressed at a time.
    pub fn for_each_record(
        &self,
        id: &PartitionId,
        mut on_record: impl FnMut(Record) -> Result<ControlFlow<()>>,
    ) -> Result<Option<Offset>> {
        for batch in &self.batches {
            let (records, _lease) = match batch.records_within_budget() {
                Ok((records, lease)) => (Ok(records), lease),
                Err(cause) => (Err(cause), None),
            };
            for record in within(id, batch, records, self.offsets.clone()) {
                let record = record?;
                let offset = record.offset;
                if on_record(record)?.is_break() {
                    return Ok(Some(offset));
                }
            }
        }
        Ok(None)
    }
}

/// Decompresses a batch of the partition `id`, and returns its records within `offsets`.
pub fn records_in(
    id: &PartitionId,
    batch: &Batch,
    offsets: Range<Offset>,
) -> impl Iterator<Item = Result<Record>> + use<> {
    within(id, batch, blocking(|| batch.records()), offsets)
}

/// Those of a batch's `records` that are within `offsets`, with errors that name the batch.
fn within(
    id: &PartitionId,
    batch: &Batch,
    records: Result<Records, Malformed>,
    offsets: Range<Offset>,
) -> impl Iterator<Item = Result<Record>> + use<> {
    let id = id.clone();
    let base_offset = batch.header.base_offset;
    let (records, failure) = match records {
        Ok(records) => (Some(records), None),
        Err(cause) => (None, Some(Err(cause))),
    };
    let all = records.into_iter().flatten().chain(failure);
    let wanted = all.filter(move |it| it.as_ref().map_or(true, |it| offsets.contains(&it.offset)));
    wanted.map(move |record| {
        record.map_err(|cause| Error::damaged(cause).at(format_args!("{id}, offset {base_offset}")))
    })
}

/// The state of one `visible_batches` stream.
struct BatchCursor {
    history: History,
    isolation: Isolation,
    unfetched: Range<Offset>,
    read_ahead: ReadAhead,
    read_ahead_state: ReadAheadState,
}

impl BatchCursor {
    async fn next(&mut self) -> Result<Option<VisibleBatches>> {
        loop {
            let end = self.unfetched.end.min(self.history.end(self.isolation));
            if self.unfetched.start >= end {
                return Ok(None);
            }
            match self.fetch(end).await {
                // Maintenance has replaced a segment since the manifest was read.
                Err(error) if error.kind() == ErrorKind::Conflict => self.reload().await?,
                other => return other.map(Some),
            }
        }
    }

    async fn fetch(&mut self, end: Offset) -> Result<VisibleBatches> {
        let history = &self.history;
        let offset = self.unfetched.start;
        history.check_readable(offset)?;
        if let Some(gap) = history.manifest.gap_at(offset) {
            history.check_gaps_accepted(&(offset..gap.offsets.end.min(end)))?;
        }
        let plan = history.locate(offset..end, self.isolation, FETCH_BYTES).await?;
        let fetched = history
            .read(&plan, super::ReadLimit { bytes: FETCH_BYTES, at_least_one: true })
            .await?;
        if fetched.next_offset <= offset {
            let message = format_args!("the read at offset {offset} makes no progress");
            return Err(Error::internal(message).at(&history.partition.id));
        }
        let read = offset..fetched.next_offset;
        self.read_ahead.follow(&mut self.read_ahead_state, history, read, fetched.len());
        self.unfetched.start = fetched.next_offset;
        let offsets = offset..fetched.next_offset.min(end);
        Ok(VisibleBatches { batches: fetched.visible()?, offsets, withheld: fetched.withheld })
    }

    async fn reload(&mut self) -> Result<()> {
        let generation = self.history.manifest.generation;
        self.history.reload().await?;
        let manifest = &self.history.manifest;
        // A new generation may have replaced records, so values that were already returned could
        // now lack their tombstones.
        if manifest.cleaning.is_some() && manifest.generation != generation {
            let error =
                Error::new(ErrorKind::Conflict, "its records were exchanged during the read");
            return Err(error.remedy("read it again").at(&self.history.partition.id));
        }
        Ok(())
    }
}
