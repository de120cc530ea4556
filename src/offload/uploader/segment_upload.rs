//! The one pass over a file that checks, indexes and uploads its batches.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use futures::future::OptionFuture;
use metrics::counter;

use crate::archive::{GapCause, Manifest, Partition, SegmentWriter, UploadedSegment};
use crate::base::{Error, Position, ReadAt, Result, blocking, lock};
use crate::format::{Batch, Malformed, Offset};
use crate::log::{BadBatch, BatchReader, ReadStep};
use crate::offload::Context;
use crate::offload::log_dir::replica::Replica;
use crate::offload::plan::{SourceSegment, View};
use crate::shred::{Sealed, Sealer};

/// Bytes to read before other tasks and a stop get their turn.
const STRIDE: u64 = 8 << 20;

pub struct Pass<'a> {
    pub context: &'a Context,
    pub replica: &'a Replica,
    pub partition: &'a Partition,
    pub manifest: &'a Manifest,
    pub view: &'a View,
    pub offer: &'a SourceSegment,
    pub offsets: Range<Offset>,
    /// By default, the offer's pin.
    pub file: Option<Arc<dyn ReadAt>>,
}

/// Where accepted batches go.
struct Output {
    writer: SegmentWriter,
    sealer: Option<Sealer>,
    /// A batch that waits for keys, and its position.
    held: Option<(Batch, Position)>,
}

pub enum UploadResult {
    /// `resume` is where the next batch of the file starts, if that is known.
    UploadedSegment { staged: Box<UploadedSegment>, resume: Option<Position> },
    /// The file cannot supply these offsets, which start where the pass did.
    UnusableRange { offsets: Range<Offset>, damage: Option<(Error, GapCause)> },
}

enum Stop {
    /// Everything up to this offset is accounted for.
    At(Offset),
    /// The offsets from the writer's end up to this one cannot be used.
    Unusable(Offset),
    Damaged(BadBatch),
    EndOfFile,
}

impl Pass<'_> {
    /// `resume` may name the position of the first offset, which saves reading up to it.
    pub async fn run(self, resume: Option<Position>) -> Result<UploadResult> {
        let (start, uploads) = (self.offsets.start, &self.context.uploads);
        let writer = SegmentWriter::new(self.partition, uploads, self.manifest, start);
        let sealer = match self.context.shredding(&self.partition.id.topic)? {
            Some((keys, rule)) => {
                Some(Sealer::new(keys, rule, self.partition.stored_as.clone()).await?)
            }
            None => None,
        };
        let mut output = Output { writer, sealer, held: None };
        let (stop, place, unchanged) = match self.offer.len {
            0 => (Stop::EndOfFile, (Position(0), self.offer.key.base), true),
            _ => {
                let file = blocking(|| {
                    self.file.clone().map_or_else(|| self.replica.open(self.offer.key), Ok)
                })?;
                let mut reader = blocking(|| self.reader(&file, resume));
                let stop = self.copy(&mut reader, &mut output).await?;
                (stop, reader.place(), file.stat().is_ok_and(|stat| stat.len == self.offer.len))
            }
        };
        let Output { writer, sealer, .. } = output;
        let (end, unusable_to, damage) = match stop {
            Stop::At(end) => (end, self.offsets.end, None),
            Stop::Unusable(to) => (writer.next_offset(), to, None),
            Stop::Damaged(bad) => (writer.next_offset(), bad.offsets.end, Some(bad)),
            // The cleaner removes a segment's last batches too. Without it, a file is missing.
            Stop::EndOfFile if unchanged && self.may_end_early(place.0, &writer) => {
                (self.offsets.end, Offset::MAX, None)
            }
            Stop::EndOfFile => {
                if self.offer.live.is_none() {
                    blocking(|| self.replica.shorten(self.offer.key, place.1))?;
                }
                (writer.next_offset(), Offset::MAX, None)
            }
        };
        if end > start {
            let resume = (place.1 == end).then_some(place.0);
            let without_subject =
                OptionFuture::from(sealer.map(Sealer::finish)).await.transpose()?;
            let mut staged = writer.finish(end).await?;
            staged.segment.sealed = without_subject.is_some();
            staged.segment.without_subject = without_subject;
            return Ok(UploadResult::UploadedSegment { staged: Box::new(staged), resume });
        }
        let damage = damage.map(|bad| {
            counter!("frostline_damaged_batches_total").increment(1);
            let (cause, remedy) = match bad.cause {
                Malformed::LegacyMagic(_) => {
                    (GapCause::OldFormat, "copy those records with a consumer if you need them")
                }
                _ => (
                    GapCause::DamagedOnBroker,
                    "it stays out of the archive unless another replica supplies it",
                ),
            };
            (Error::damaged(bad).at(self.replica.describe(self.offer)).remedy(remedy), cause)
        });
        Ok(UploadResult::UnusableRange { offsets: start..unusable_to.max(start + 1), damage })
    }

    /// Kafka trims a closed segment, so zeros before its end are damage and not padding.
    fn may_end_early(&self, reached: Position, writer: &SegmentWriter) -> bool {
        let whole = self.offer.closed && reached.0 == self.offer.len;
        let current = self.view.settled && !self.manifest.outranks(self.view.rank());
        whole && current && (self.view.cleaned_to.is_some() || writer.has_holes())
    }

    fn reader(&self, file: &Arc<dyn ReadAt>, resume: Option<Position>) -> BatchReader {
        let at = |position| BatchReader::new(file.clone(), position, self.offsets.start);
        // Truncation can put other bytes there, so the hint must lead to the very batch.
        let proved = resume.filter(|&position| {
            matches!(at(position).step(), Ok(ReadStep::Good(b)) if b.header.base_offset == self.offsets.start)
        });
        let from_start = || BatchReader::new(file.clone(), Position(0), self.offer.key.base);
        proved.map_or_else(from_start, at).closed(self.offer.closed)
    }

    async fn copy(&self, reader: &mut BatchReader, output: &mut Output) -> Result<Stop> {
        let mut skipped_to = None;
        loop {
            let stop = blocking(|| -> Result<Option<Stop>> {
                let pause_at = reader.place().0 + STRIDE;
                let mut stop = output
                    .held
                    .take()
                    .map_or(Ok(None), |(batch, position)| self.append(batch, position, output))?;
                while stop.is_none()
                    && output.held.is_none()
                    && !output.writer.has_part()
                    && reader.place().0 < pause_at
                {
                    let position = reader.place().0;
                    let step = reader.step().map_err(|cause| {
                        Error::unavailable(cause).at(self.replica.describe(self.offer))
                    })?;
                    stop = match self.judge(step, position, &output.writer, &mut skipped_to) {
                        ControlFlow::Break(stop) => Some(stop),
                        ControlFlow::Continue(None) => None,
                        ControlFlow::Continue(Some(batch)) => {
                            self.append(batch, position, output)?
                        }
                    };
                }
                Ok(stop)
            })?;
            if let Some(stop) = stop {
                return Ok(stop);
            }
            if let Some(sealer) = output.sealer.as_mut().filter(|_| output.held.is_some()) {
                sealer.load().await?;
            }
            output.writer.flush().await?;
            tokio::task::yield_now().await;
        }
    }

    /// Goes on with a batch to append, or with none if this one is passed over.
    fn judge(
        &self,
        step: ReadStep,
        position: Position,
        writer: &SegmentWriter,
        skipped_to: &mut Option<Offset>,
    ) -> ControlFlow<Stop, Option<Batch>> {
        use ControlFlow::{Break, Continue};
        let Range { start, end } = self.offsets;
        let batch = match (step, *skipped_to) {
            (ReadStep::Good(batch), _) if batch.header.next_offset() <= start => {
                return Continue(None);
            }
            (ReadStep::Good(batch), _) => batch,
            (ReadStep::Bad(bad), _) if bad.offsets.end <= start => return Continue(None),
            (ReadStep::End, _) if self.offer.live.is_none() || skipped_to.is_none() => {
                return Break(Stop::EndOfFile);
            }
            (ReadStep::Bad(bad), None) => return Break(Stop::Damaged(bad)),
            (_, skipped) => return Break(Stop::Unusable(skipped.unwrap_or(end))),
        };
        let next = batch.header.next_offset();
        match (self.accepts(&batch, writer), *skipped_to) {
            (true, Some(skipped)) => Break(Stop::Unusable(skipped)),
            // No batch follows a file's last, so only the file's end can expose its base offset.
            (true, None) if self.offer.closed && next > self.offer.end => {
                let cause = Malformed::invalid("its offsets run into the next segment");
                let offsets = writer.next_offset()..Offset::MAX;
                Break(Stop::Damaged(BadBatch { position, offsets, cause }))
            }
            (true, None) if batch.header.base_offset >= end => Break(Stop::At(end)),
            (true, None) if next <= end => Continue(Some(batch)),
            (true, None) if self.ends_at_archived_records() => Continue(Some(batch)),
            _ if next >= end || writer.next_offset() > start => Break(Stop::Unusable(next)),
            _ => {
                *skipped_to = Some(next);
                Continue(None)
            }
        }
    }

    fn append(
        &self,
        batch: Batch,
        position: Position,
        output: &mut Output,
    ) -> Result<Option<Stop>> {
        // The first batch stays whole at a trim, where nothing can be put before it.
        let is_trim = self.offsets.start == self.manifest.trimmed_to;
        let from = if is_trim { Offset::ZERO } else { self.offsets.start };
        let batch = match batch.within(from..self.offsets.end) {
            Ok(batch) => batch,
            Err(cause) => {
                let offsets = batch.header.offsets();
                return Ok(Some(Stop::Damaged(BadBatch { position, offsets, cause })));
            }
        };
        let (offsets, len) = (batch.header.offsets(), batch.bytes.len() as u64);
        let appended = match output.sealer.as_mut().map(|sealer| sealer.seal(&batch)).transpose()? {
            None => output.writer.append_shared(&batch),
            Some(Sealed::Batch(sealed)) => output.writer.append_shared(&sealed),
            Some(Sealed::Unusable(cause)) => Err(cause),
            Some(Sealed::WantsKeys) => {
                output.held = Some((batch, position));
                return Ok(None);
            }
        };
        if let Err(cause) = appended {
            return Ok(Some(Stop::Damaged(BadBatch { position, offsets, cause })));
        }
        lock(&self.context.progress).read_bytes += len;
        let full = output.writer.is_full() || output.sealer.as_ref().is_some_and(Sealer::is_full);
        Ok((offsets.end == self.offsets.end || full).then_some(Stop::At(offsets.end)))
    }

    /// DeleteRecords can put the log start inside a batch, and so the archive's start or the end of
    /// a gap. Each side then gets its own part of that batch.
    fn ends_at_archived_records(&self) -> bool {
        self.manifest.wanted().iter().any(|wanted| wanted.end == self.offsets.end)
    }

    fn accepts(&self, batch: &Batch, writer: &SegmentWriter) -> bool {
        let epoch = batch.header.leader_epoch;
        let offsets = batch.header.base_offset.max(self.offsets.start)..batch.header.next_offset();
        // A segment ends inside a batch only where it was cut, and then it has the same epoch.
        let before = self.offsets.start + -1;
        let follows_other_records = before >= self.manifest.start_offset
            && self.manifest.gap_at(before).is_none()
            && self.manifest.epochs.epoch_at(before) != Some(epoch);
        (batch.header.base_offset > before || !follows_other_records)
            && self.view.vouches_for(self.offer, &batch.header)
            && self.manifest.admits(self.view.rank_at(self.offsets.start), epoch, &offsets)
            && writer.epochs().fits(epoch, &offsets)
    }
}
