//! Uploads one segment: a single pass over its source that checks, seals, indexes and sends its
//! batches.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use futures::future::OptionFuture;
use metrics::counter;

use crate::archive::{Completion, GapCause, Manifest, Partition, SegmentWriter, UploadedSegment};
use crate::base::{Error, Position, ReadAt, Result, blocking, lock};
use crate::format::{Batch, Malformed, Offset};
use crate::log::{BadBatch, ReadStep};
use crate::offload::OffloadContext;
use crate::offload::plan::{SourceSegment, View};
use crate::offload::replica::{ReadPurpose, ReadRequest, Replica, SegmentReader};
use crate::shred::{Sealed, Sealer};

/// How many bytes to read before yielding to other tasks and to a stop.
const YIELD_AFTER_BYTES: u64 = 8 << 20;

/// The upload of `offsets` from one source segment, as one archived segment. The segment may end early.
pub struct SegmentUpload<'a> {
    pub context: &'a OffloadContext,
    pub replica: &'a dyn Replica,
    pub partition: &'a Partition,
    pub manifest: &'a Manifest,
    pub view: &'a View,
    pub source: &'a SourceSegment,
    pub offsets: Range<Offset>,
    /// As in `ReadRequest`.
    pub file: Option<Arc<dyn ReadAt>>,
}

/// Where accepted batches go.
struct UploadOutput {
    writer: SegmentWriter,
    sealer: Option<Sealer>,
    /// A batch that cannot be sealed until its keys are loaded, and its position in the file.
    awaiting_keys: Option<(Batch, Position)>,
    records_read: i64,
}

pub enum UploadResult {
    /// The segment may be listed once `completion` has succeeded. `resume` is where the next batch
    /// of the file starts, if that is known.
    UploadedSegment {
        uploaded: Box<UploadedSegment>,
        completion: Completion,
        resume: Option<Position>,
        /// How many records the source has in the batches that went into the segment.
        records_read: i64,
    },
    /// The file cannot supply these offsets, which start at the first offset that was asked for.
    UnusableRange { offsets: Range<Offset>, damage: Option<(Error, GapCause)> },
}

/// Why the copying of batches ended.
enum CopyEnd {
    /// The segment is complete up to this offset.
    At(Offset),
    /// The file cannot supply the offsets from the last appended batch up to this offset.
    Unusable(Offset),
    Damaged(BadBatch),
    EndOfFile,
}

impl SegmentUpload<'_> {
    /// `resume` is a hint of the first batch's position in the file, which saves reading up to it.
    pub async fn run(self, resume: Option<Position>) -> Result<UploadResult> {
        let start = self.offsets.start;
        let uploads = &self.context.uploads;
        let writer = SegmentWriter::begin(self.partition, uploads, self.manifest, start).await?;
        let sealer = match self.context.shredding(&self.partition.id.topic)? {
            Some((keys, rule)) => {
                Some(Sealer::new(keys, rule, self.partition.stored_as.clone()).await?)
            }
            None => None,
        };
        let mut output = UploadOutput { writer, sealer, awaiting_keys: None, records_read: 0 };
        let request = ReadRequest {
            source: self.source,
            offsets: self.offsets.clone(),
            purpose: ReadPurpose::Upload { resume },
            file: self.file.clone(),
        };
        let mut reader = blocking(|| self.replica.read(request))?;
        let copy_end = self.copy(&mut *reader, &mut output).await?;
        let (read_to_position, read_to_offset) = reader.cursor();
        let is_exhausted = blocking(|| reader.is_exhausted());
        drop(reader);
        let UploadOutput { writer, sealer, records_read, .. } = output;
        // `end` is where the segment ends. If that leaves the segment empty, the offsets up to
        // `unusable_to` are unusable.
        let mut end = writer.next_offset();
        let mut unusable_to = Offset::MAX;
        let mut damage = None;
        match copy_end {
            CopyEnd::At(offset) => {
                end = offset;
                unusable_to = self.offsets.end;
            }
            CopyEnd::Unusable(offset) => unusable_to = offset,
            CopyEnd::Damaged(bad) => {
                unusable_to = bad.offsets.end;
                damage = Some(bad);
            }
            // The cleaner can remove a segment's last batches, and the segment still covers their
            // offsets. In a log that was never cleaned, an early end means that a file is missing.
            CopyEnd::EndOfFile if is_exhausted && self.may_end_early(&writer) => {
                end = self.offsets.end;
            }
            CopyEnd::EndOfFile => {
                if !self.source.is_live {
                    blocking(|| self.replica.shorten(self.source.key, read_to_offset))?;
                }
            }
        }
        if end > start {
            let resume = (read_to_offset == end).then_some(read_to_position);
            let without_subject =
                OptionFuture::from(sealer.map(Sealer::finish)).await.transpose()?;
            let (mut uploaded, completion) = writer.close(end).await?;
            uploaded.segment.sealed = without_subject.is_some();
            uploaded.segment.without_subject = without_subject;
            return Ok(UploadResult::UploadedSegment {
                uploaded: Box::new(uploaded),
                completion,
                resume,
                records_read,
            });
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
            (Error::damaged(bad).at(self.replica.describe(self.source)).remedy(remedy), cause)
        });
        Ok(UploadResult::UnusableRange { offsets: start..unusable_to.max(start + 1), damage })
    }

    /// Whether the cleaner explains why the source's batches end before its offsets do. A source
    /// that knows the topic's policy has judged that already.
    fn may_end_early(&self, writer: &SegmentWriter) -> bool {
        let view = self.view;
        let is_up_to_date =
            view.is_current && !self.manifest.has_newer_leader_than(view.committed_epoch());
        is_up_to_date
            && (view.cleaned_to.is_some() || view.compacts.is_some() || writer.has_holes())
    }

    /// Appends batches to `output` until the segment must end. Between runs of blocking reads, it
    /// sends full parts, loads keys and waits for the source.
    async fn copy(
        &self,
        reader: &mut dyn SegmentReader,
        output: &mut UploadOutput,
    ) -> Result<CopyEnd> {
        let mut skipped_to = None;
        loop {
            let copy_end = blocking(|| -> Result<Option<CopyEnd>> {
                let pause_at = reader.cursor().0 + YIELD_AFTER_BYTES;
                let mut copy_end = output
                    .awaiting_keys
                    .take()
                    .map_or(Ok(None), |(batch, position)| self.append(batch, position, output))?;
                while copy_end.is_none()
                    && output.awaiting_keys.is_none()
                    && !output.writer.has_part()
                    && reader.cursor().0 < pause_at
                {
                    let position = reader.cursor().0;
                    let Some(step) = reader.step()? else { break };
                    copy_end = match self.classify(step, position, &output.writer, &mut skipped_to)
                    {
                        ControlFlow::Break(copy_end) => Some(copy_end),
                        ControlFlow::Continue(None) => None,
                        ControlFlow::Continue(Some(batch)) => {
                            output.records_read += i64::from(batch.header.count);
                            self.append(batch, position, output)?
                        }
                    };
                }
                Ok(copy_end)
            })?;
            if let Some(copy_end) = copy_end {
                return Ok(copy_end);
            }
            if let Some(sealer) = output.sealer.as_mut().filter(|_| output.awaiting_keys.is_some())
            {
                sealer.load().await?;
            }
            output.writer.flush().await?;
            reader.receive().await?;
            tokio::task::yield_now().await;
        }
    }

    /// Decides what to do with the result of one read: append a batch (`Continue(Some)`), skip it
    /// (`Continue(None)`), or end the segment (`Break`).
    ///
    /// `skipped_to` is the end of the rejected batches at the start of `offsets`, if there are any.
    /// They are reported together as one unusable range.
    fn classify(
        &self,
        step: ReadStep,
        position: Position,
        writer: &SegmentWriter,
        skipped_to: &mut Option<Offset>,
    ) -> ControlFlow<CopyEnd, Option<Batch>> {
        use ControlFlow::{Break, Continue};
        let Range { start, end } = self.offsets;
        let batch = match (step, *skipped_to) {
            (ReadStep::Good(batch), _) if batch.header.next_offset() <= start => {
                return Continue(None);
            }
            (ReadStep::Good(batch), _) => batch,
            (ReadStep::Bad(bad), _) if bad.offsets.end <= start => return Continue(None),
            (ReadStep::End, _) if !self.source.is_live || skipped_to.is_none() => {
                return Break(CopyEnd::EndOfFile);
            }
            (ReadStep::Bad(bad), None) => return Break(CopyEnd::Damaged(bad)),
            (_, skipped) => return Break(CopyEnd::Unusable(skipped.unwrap_or(end))),
        };
        let next = batch.header.next_offset();
        match (self.accepts(&batch, writer), *skipped_to) {
            (true, Some(skipped)) => Break(CopyEnd::Unusable(skipped)),
            // The CRC does not cover the base offset, and a file's last batch has no successor to
            // check it against. Only the next segment's base can show that it is damaged.
            (true, None) if self.source.closed && next > self.source.end => {
                let cause = Malformed::invalid("its offsets run into the next segment");
                let offsets = writer.next_offset()..Offset::MAX;
                Break(CopyEnd::Damaged(BadBatch { position, offsets, cause }))
            }
            (true, None) if batch.header.base_offset >= end => Break(CopyEnd::At(end)),
            (true, None) if next <= end => Continue(Some(batch)),
            (true, None) if self.ends_at_archived_records() => Continue(Some(batch)),
            _ if next >= end || writer.next_offset() > start => Break(CopyEnd::Unusable(next)),
            _ => {
                *skipped_to = Some(next);
                Continue(None)
            }
        }
    }

    /// Cuts `batch` to the wanted offsets, seals it if need be, and appends it. Returns `Some` if
    /// the segment ends here.
    fn append(
        &self,
        batch: Batch,
        position: Position,
        output: &mut UploadOutput,
    ) -> Result<Option<CopyEnd>> {
        // At the trim point the first batch is kept whole, since nothing can be archived before it.
        let is_trim = self.offsets.start == self.manifest.trimmed_to;
        let from = if is_trim { Offset::ZERO } else { self.offsets.start };
        // A mirror takes back batches that an adoption wrote to the broker.
        let moves = self.manifest.adoptions_after(batch.header.base_offset);
        let wanted = batch.within(from..self.offsets.end);
        let batch = match wanted.and_then(|batch| batch.with_moved_producer_id(-moves)) {
            Ok(batch) => batch,
            Err(cause) => {
                let offsets = batch.header.offsets();
                return Ok(Some(CopyEnd::Damaged(BadBatch { position, offsets, cause })));
            }
        };
        let offsets = batch.header.offsets();
        let len = batch.bytes.len() as u64;
        let appended = match output.sealer.as_mut().map(|sealer| sealer.seal(&batch)).transpose()? {
            None => output.writer.append_shared(&batch),
            Some(Sealed::Batch(sealed)) => output.writer.append_shared(&sealed),
            Some(Sealed::Unusable(cause)) => Err(cause),
            Some(Sealed::NeedsShards) => {
                output.awaiting_keys = Some((batch, position));
                return Ok(None);
            }
        };
        if let Err(cause) = appended {
            return Ok(Some(CopyEnd::Damaged(BadBatch { position, offsets, cause })));
        }
        lock(&self.context.progress).read_bytes += len;
        let full = output.writer.is_full() || output.sealer.as_ref().is_some_and(Sealer::is_full);
        Ok((offsets.end == self.offsets.end || full).then_some(CopyEnd::At(offsets.end)))
    }

    /// Whether `offsets` ends at the archive's start or at the end of a gap. DeleteRecords can put
    /// either inside a batch, which must then be cut there.
    fn ends_at_archived_records(&self) -> bool {
        self.manifest.wanted().iter().any(|wanted| wanted.end == self.offsets.end)
    }

    /// Whether `batch` is committed, and its epoch fits both the archive and this segment so far.
    fn accepts(&self, batch: &Batch, writer: &SegmentWriter) -> bool {
        let epoch = batch.header.leader_epoch;
        let offsets = batch.header.base_offset.max(self.offsets.start)..batch.header.next_offset();
        // A batch may start before `offsets` only if the archived records there can be its first
        // part, which requires the same epoch.
        let before = self.offsets.start + -1;
        let follows_other_records = before >= self.manifest.start_offset
            && self.manifest.gap_at(before).is_none()
            && self.manifest.epochs.epoch_at(before) != Some(epoch);
        (batch.header.base_offset > before || !follows_other_records)
            && self.view.is_committed(self.source, &batch.header)
            && self.manifest.admits(
                self.view.committed_epoch_for(self.offsets.start),
                epoch,
                &offsets,
            )
            && writer.epochs().fits(epoch, &offsets)
    }
}
