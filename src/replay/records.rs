//! Committed records one by one, for programs that want records and not Kafka's batches.

use std::collections::VecDeque;
use std::ops::Range;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use super::{History, Isolation, ReadAhead, ReadAheadState};
use crate::base::{Error, ErrorKind, Result, blocking};
use crate::cleanup::missed_tombstones;
use crate::format::{Batch, Offset, Record, Records, describe_offsets};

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

    /// What a `read_committed` consumer would get of `offsets`, as far as the last stable offset.
    /// A gap that nobody has accepted is an error, and any error ends the stream.
    pub fn committed_records(self, offsets: Range<Offset>) -> BoxStream<'static, Result<Record>> {
        let cursor = RecordCursor {
            history: self,
            unfetched: offsets,
            batches: VecDeque::new(),
            wanted: Range::default(),
            read_ahead: ReadAhead::new(READ_AHEAD_BYTES),
            read_ahead_state: ReadAheadState::default(),
        };
        let batches = stream::try_unfold(cursor, async |mut cursor| {
            let records = cursor.next_batch().await?;
            Ok::<_, Error>(records.map(|records| (stream::iter(records), cursor)))
        });
        let mut failed = false;
        let until_error = move |item: &Result<Record>| {
            std::future::ready(!std::mem::replace(&mut failed, item.is_err()))
        };
        batches.try_flatten().take_while(until_error).boxed()
    }
}

/// The state of one `committed_records` stream.
struct RecordCursor {
    history: History,
    unfetched: Range<Offset>,
    /// Fetched, and not decompressed yet. Only one batch is decompressed at a time.
    batches: VecDeque<Batch>,
    /// The offsets to return. The first and last of `batches` may extend beyond them.
    wanted: Range<Offset>,
    read_ahead: ReadAhead,
    read_ahead_state: ReadAheadState,
}

impl RecordCursor {
    async fn next_batch(&mut self) -> Result<Option<impl Iterator<Item = Result<Record>> + use<>>> {
        loop {
            if let Some(batch) = self.batches.pop_front() {
                let location =
                    format!("{}, offset {}", self.history.partition.id, batch.header.base_offset);
                let damaged = move |cause| Error::damaged(cause).at(&location);
                let records: Records = blocking(|| batch.records()).map_err(&damaged)?;
                let wanted = self.wanted.clone();
                let records = records.map(move |record| record.map_err(&damaged));
                return Ok(Some(records.filter(move |record| {
                    record.as_ref().map_or(true, |record| wanted.contains(&record.offset))
                })));
            }
            let end = self.unfetched.end.min(self.history.end(Isolation::ReadCommitted));
            if self.unfetched.start >= end {
                return Ok(None);
            }
            match self.fetch(end).await {
                // Maintenance has replaced a segment since the manifest was read.
                Err(error) if error.kind() == ErrorKind::Conflict => self.reload().await?,
                other => other?,
            }
        }
    }

    async fn fetch(&mut self, end: Offset) -> Result<()> {
        let history = &self.history;
        let offset = self.unfetched.start;
        history.check_readable(offset)?;
        if let Some(gap) = history.manifest.gap_at(offset) {
            let skipped = offset..gap.offsets.end.min(end);
            let unaccepted = history.manifest.unaccepted_gaps();
            if let Some(gap) =
                unaccepted.iter().find(|gap| gap.start < skipped.end && skipped.start < gap.end)
            {
                let error = Error::refused(format_args!("{} are a gap", describe_offsets(gap)));
                let remedy = format_args!(
                    "if no replica has them, run `frostline accept-gap --before {}`",
                    gap.end
                );
                return Err(error.remedy(remedy).at(&history.partition.id));
            }
        }
        let plan = history.locate(offset..end, Isolation::ReadCommitted, FETCH_BYTES).await?;
        let fetched = history
            .read(&plan, super::ReadLimit { bytes: FETCH_BYTES, at_least_one: true })
            .await?;
        if fetched.next_offset <= offset {
            let message = format_args!("the read at offset {offset} makes no progress");
            return Err(Error::internal(message).at(&history.partition.id));
        }
        let read = offset..fetched.next_offset;
        self.read_ahead.follow(&mut self.read_ahead_state, history, read, fetched.len());
        self.batches = fetched.visible()?.into();
        self.wanted = offset..end;
        self.unfetched.start = fetched.next_offset;
        Ok(())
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
