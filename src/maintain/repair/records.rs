//! Reads an object's batches as far as they can be trusted, and writes them again.

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use futures::StreamExt;

use super::Work;
use super::choice::overlap;
use super::pieces::{Expected, Piece, Pieces};
use crate::archive::{
    Indexer, Manifest, ObjectName, REQUEST_LEN, Segment, SegmentIndex, SegmentWriter,
    UploadedSegment, decode_without_index,
};
use crate::base::{Error, ErrorKind, IfPresent, Result, blocking};
use crate::format::{Batch, EpochRuns, Offset, batches};

/// What an object without an index turns out to hold.
pub(super) struct Reindexed {
    /// Of its sound batches. That is its true index if nothing is `lost`.
    pub indexer: Indexer,
    pub lost: Vec<Range<Offset>>,
}

/// New segments, one for each unbroken run of sound batches.
struct Runs<'a> {
    work: &'a Work<'a>,
    on: &'a Manifest,
    source: &'a Segment,
    /// What is still to come. The open run begins at its start.
    offsets: Range<Offset>,
    writer: SegmentWriter,
    finished: Vec<UploadedSegment>,
}

impl Runs<'_> {
    async fn take(&mut self, piece: Piece) -> Result<()> {
        let Work { partition, repair, .. } = self.work;
        match piece {
            Piece::Sound(batch) if !overlap(&batch.header.offsets(), &self.offsets).is_empty() => {
                let part = batch.within(self.offsets.clone());
                let appended = part.and_then(|part| self.writer.append(&part));
                appended.map_err(|cause| partition.unreadable(self.source, cause))?;
                self.writer.flush().await
            }
            Piece::Lost(lost) if !overlap(&lost, &self.offsets).is_empty() => {
                let next = SegmentWriter::new(partition, &repair.uploads, self.on, lost.end);
                let writer = std::mem::replace(&mut self.writer, next);
                if self.offsets.start < lost.start {
                    self.finished.push(writer.finish(lost.start).await?);
                }
                self.offsets.start = lost.end;
                Ok(())
            }
            _ => Ok(()),
        }
    }

    async fn finish(mut self) -> Result<Vec<UploadedSegment>> {
        if !self.offsets.is_empty() {
            self.finished.push(self.writer.finish(self.offsets.end).await?);
        }
        Ok(self.finished)
    }
}

fn scratch_error(cause: std::io::Error) -> Error {
    Error::unavailable(cause).at("a temporary file").remedy("set TMPDIR to a disk with room")
}

fn next_piece(pieces: &mut Pieces) -> Result<Option<Piece>> {
    blocking(|| pieces.next()).map_err(scratch_error)
}

impl Work<'_> {
    /// Downloads from `position` to a temporary file, where the next batch can be searched for.
    async fn pieces(&self, name: &ObjectName, position: u64, expected: Expected) -> Result<Pieces> {
        let key = self.partition.key(name, "log");
        let mut file = blocking(tempfile::tempfile).map_err(scratch_error)?;
        let end = position + expected.len;
        for start in (position..end).step_by(REQUEST_LEN as usize) {
            let read =
                self.repair.archive.store.get_range(&key, start..end.min(start + REQUEST_LEN));
            let bytes = read.await.if_present()?.unwrap_or_default();
            if bytes.is_empty() {
                break;
            }
            (self.progress)(bytes.len() as u64, 0);
            blocking(|| file.write_all(&bytes)).map_err(scratch_error)?;
        }
        blocking(|| Pieces::new(decode_without_index(Arc::new(file)), expected))
            .map_err(scratch_error)
    }

    pub(super) async fn reindex(&self, name: &ObjectName, expected: Expected) -> Result<Reindexed> {
        let mut found = Reindexed { indexer: Indexer::new(expected.start), lost: Vec::new() };
        let mut pieces = self.pieces(name, 0, expected).await?;
        while let Some(piece) = next_piece(&mut pieces)? {
            found.lost.extend(match piece {
                Piece::Sound(batch) => {
                    found.indexer.note(&batch).err().map(|_| batch.header.offsets())
                }
                Piece::Lost(offsets) => Some(offsets),
            });
        }
        Ok(found)
    }

    /// The pieces of a chunk that fails its checksum.
    async fn sift(
        &self,
        name: &ObjectName,
        position: u64,
        expected: Expected,
    ) -> Result<Vec<Piece>> {
        let whole = expected.start..expected.ends[0];
        let mut pieces = self.pieces(name, position, expected).await?;
        let all: Vec<_> =
            std::iter::from_fn(|| next_piece(&mut pieces).transpose()).collect::<Result<_>>()?;
        // If no batch shows the damage, it may be in any of them.
        let shows_damage = all.iter().any(|piece| matches!(piece, Piece::Lost(_)));
        Ok(if shows_damage { all } else { vec![Piece::Lost(whole)] })
    }

    /// Reads it all. Returns its sound batches' epochs and their number of records, and whether those
    /// were all of its batches.
    pub(super) async fn survey(
        &self,
        segment: &Segment,
        index: &SegmentIndex,
    ) -> Result<(EpochRuns, i64, bool)> {
        let mut chunks = self.partition.scan(segment, index, 0..index.chunks.len()).enumerate();
        let (mut epochs, mut records, mut whole) = (EpochRuns::default(), 0, true);
        let mut start = segment.offsets.start;
        while let Some((at, chunk)) = chunks.next().await {
            (self.progress)(index.chunks[at].len, 0);
            let end = index.chunks[at].next_offset;
            match chunk {
                Ok(bytes) => {
                    for Batch { header, .. } in batches(bytes).map_while(Result::ok) {
                        epochs.add(
                            header.leader_epoch,
                            header.base_offset.max(start)..header.next_offset(),
                        );
                        records += i64::from(header.count);
                    }
                }
                Err(error) if error.kind() == ErrorKind::Damaged => {
                    whole = false;
                    records += end - start;
                }
                Err(error) => return Err(error),
            }
            start = end;
        }
        Ok((epochs, records, whole))
    }

    /// Writes what is sound of `source` within `offsets` as new segments, one for each unbroken run.
    pub(super) async fn copy(
        &mut self,
        on: &Manifest,
        source: &Segment,
        index: Option<&SegmentIndex>,
        offsets: Range<Offset>,
    ) -> Result<Vec<UploadedSegment>> {
        let writer = SegmentWriter::new(&self.partition, &self.repair.uploads, on, offsets.start);
        let mut runs =
            Runs { work: self, on, source, offsets: offsets.clone(), writer, finished: Vec::new() };
        let expected = |len, Range { start, end }| Expected {
            len,
            start,
            ends: vec![end],
            epochs: on.epochs.clone(),
        };
        if let Some(index) = index {
            let first = index.chunk_at(offsets.start);
            let last = index.chunks.len().min(index.chunk_at(offsets.end + -1) + 1).max(first);
            let mut chunks = self.partition.scan(source, index, first..last).enumerate();
            while let Some((nth, read)) = chunks.next().await {
                let (earlier, chunk) = (&index.chunks[..first + nth], &index.chunks[first + nth]);
                let pieces = match read {
                    Ok(bytes) => batches(bytes).map_while(Result::ok).map(Piece::Sound).collect(),
                    Err(error) if error.kind() == ErrorKind::Damaged => {
                        let start =
                            earlier.last().map_or(source.offsets.start, |it| it.next_offset);
                        let expected = expected(chunk.len, start..chunk.next_offset);
                        self.sift(&source.name, chunk.position.0, expected).await?
                    }
                    Err(error) => return Err(error),
                };
                for piece in pieces {
                    runs.take(piece).await?;
                }
            }
        } else {
            let expected = expected(source.bytes, source.offsets.clone());
            let mut pieces = self.pieces(&source.name, 0, expected).await?;
            while let Some(piece) = next_piece(&mut pieces)? {
                runs.take(piece).await?;
            }
        }
        let mut runs = runs.finish().await?;
        for UploadedSegment { segment, .. } in &mut runs {
            segment.dates = Some((source.metadata().oldest(), source.metadata().newest()));
            segment.sealed = source.sealed;
            segment.cleaned = source.cleaned;
            segment.undecided.clone_from(&source.undecided);
            self.sound.insert(segment.name.clone());
        }
        Ok(runs)
    }
}
