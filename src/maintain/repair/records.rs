//! Reads the sound batches of a damaged or unlisted object, and writes them to new segments.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::StreamExt;

use super::PartitionRepair;
use super::batch_scanner::{BatchScanner, ExpectedContents, ScanItem};
use super::choice::overlap;
use super::unindexed::SegmentObject;
use crate::archive::{
    Indexer, Manifest, ObjectName, SalvagedChunk, Segment, SegmentIndex, SegmentWriter,
    UploadedSegment, epoch_of,
};
use crate::base::{Error, ErrorKind, Result, blocking};
use crate::format::{Batch, EpochRuns, Offset, batches};

/// A segment to copy batches from.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub segment: &'a Segment,
    pub object: SegmentObject,
    pub index: Option<&'a SegmentIndex>,
}

/// What an object without an index turns out to hold.
pub(super) struct Reindexed {
    /// Has indexed the sound batches.
    pub indexer: Indexer,
    pub lost: Vec<Range<Offset>>,
}

/// What reading a whole segment through its index has shown.
pub(super) struct SegmentScan {
    /// The epochs of the sound batches.
    pub epochs: EpochRuns,
    /// The number of records. A damaged chunk counts one for each of its offsets.
    pub records: i64,
    /// Whether every chunk passed its checksum.
    pub is_sound: bool,
}

/// Writes a new segment for each unbroken run of sound batches.
struct SegmentCopier<'a> {
    partition_repair: &'a PartitionRepair<'a>,
    manifest: &'a Manifest,
    source: &'a Segment,
    /// The offsets that no finished segment or loss covers yet. `writer`'s segment begins at the
    /// start.
    offsets: Range<Offset>,
    writer: SegmentWriter,
    finished: Vec<UploadedSegment>,
}

impl SegmentCopier<'_> {
    async fn add(&mut self, item: ScanItem) -> Result<()> {
        let PartitionRepair { partition, repair, .. } = self.partition_repair;
        match item {
            ScanItem::Sound(batch)
                if !overlap(&batch.header.offsets(), &self.offsets).is_empty() =>
            {
                let part = batch.within(self.offsets.clone());
                let appended = part.and_then(|part| self.writer.append(&part));
                appended.map_err(|cause| partition.unreadable(self.source, cause))?;
                self.writer.flush().await
            }
            ScanItem::Lost(lost) if !overlap(&lost, &self.offsets).is_empty() => {
                let next =
                    SegmentWriter::begin(partition, &repair.uploads, self.manifest, lost.end)
                        .await?;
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

fn sound_batches(chunk: Bytes) -> Vec<ScanItem> {
    batches(chunk).map_while(Result::ok).map(ScanItem::Sound).collect()
}

/// Finds which batches are still sound, in a chunk that fails its checksum.
fn scan_damaged_chunk(bytes: Bytes, expected: ExpectedContents) -> std::io::Result<Vec<ScanItem>> {
    let chunk_offsets = expected.start..expected.ends[0];
    let mut scanner = BatchScanner::new(Arc::new(bytes), expected)?;
    let all: Vec<_> =
        std::iter::from_fn(|| scanner.next().transpose()).collect::<Result<_, _>>()?;
    // If no batch shows the damage, it may be in any of them.
    let shows_damage = all.iter().any(|item| matches!(item, ScanItem::Lost(_)));
    Ok(if shows_damage { all } else { vec![ScanItem::Lost(chunk_offsets)] })
}

impl PartitionRepair<'_> {
    /// Scans an object that has no usable index, to learn what it holds.
    pub(super) async fn reindex(
        &self,
        name: &ObjectName,
        object: SegmentObject,
        expected: ExpectedContents,
    ) -> Result<Reindexed> {
        let mut reindexed = Reindexed {
            indexer: Indexer::new(expected.start, expected.adopted_at),
            lost: Vec::new(),
        };
        let mut scanner = self.download_and_scan(name, object, expected).await?;
        while let Some(item) = scanner.next()? {
            reindexed.lost.extend(match item {
                ScanItem::Sound(batch) => {
                    reindexed.indexer.note(&batch).err().map(|_| batch.header.offsets())
                }
                ScanItem::Lost(offsets) => Some(offsets),
            });
        }
        Ok(reindexed)
    }

    /// Reads the whole segment, and checks each chunk against the index.
    pub(super) async fn scan_segment(
        &self,
        manifest: &Manifest,
        segment: &Segment,
        index: &SegmentIndex,
    ) -> Result<SegmentScan> {
        let mut chunks = self.partition.scan(segment, index, 0..index.chunks.len()).enumerate();
        let mut epochs = EpochRuns::default();
        let mut records = 0;
        let mut is_sound = true;
        let mut start = segment.offsets.start;
        while let Some((at, chunk)) = chunks.next().await {
            (self.progress)(index.chunks[at].len, 0);
            let end = index.chunks[at].next_offset;
            match chunk {
                Ok(bytes) => {
                    for Batch { header, .. } in batches(bytes).map_while(Result::ok) {
                        epochs.add(
                            epoch_of(&header, manifest.adopted_at()),
                            header.base_offset.max(start)..header.next_offset(),
                        );
                        records += i64::from(header.count);
                    }
                }
                Err(error) if error.kind() == ErrorKind::Damaged => {
                    is_sound = false;
                    records += end - start;
                }
                Err(error) => return Err(error),
            }
            start = end;
        }
        Ok(SegmentScan { epochs, records, is_sound })
    }

    /// Uploads the sound batches of `source` within `offsets` as new segments, one for each
    /// unbroken run. Does not list them.
    pub(super) async fn copy_sound_batches(
        &mut self,
        manifest: &Manifest,
        Source { segment: source, object, index }: Source<'_>,
        offsets: Range<Offset>,
    ) -> Result<Vec<UploadedSegment>> {
        let writer =
            SegmentWriter::begin(&self.partition, &self.repair.uploads, manifest, offsets.start)
                .await?;
        let mut copier = SegmentCopier {
            partition_repair: self,
            manifest,
            source,
            offsets: offsets.clone(),
            writer,
            finished: Vec::new(),
        };
        let expected = |len, Range { start, end }| ExpectedContents {
            len,
            start,
            ends: vec![end],
            epochs: manifest.epochs.clone(),
            adopted_at: manifest.adopted_at(),
        };
        if let Some(index) = index {
            let first = index.chunk_at(offsets.start);
            let last = index.chunks.len().min(index.chunk_at(offsets.end + -1) + 1).max(first);
            let mut chunks = self.partition.scan(source, index, first..last).enumerate();
            while let Some((nth, read)) = chunks.next().await {
                let earlier = &index.chunks[..first + nth];
                let chunk = &index.chunks[first + nth];
                let items = match read {
                    Ok(bytes) => sound_batches(bytes),
                    Err(error) if error.kind() == ErrorKind::Damaged => {
                        let start =
                            earlier.last().map_or(source.offsets.start, |it| it.next_offset);
                        let expected = expected(chunk.len, start..chunk.next_offset);
                        match self.partition.salvage_chunk(source, chunk).await? {
                            SalvagedChunk::Sound(bytes) => sound_batches(bytes),
                            SalvagedChunk::Unchecked(bytes) => {
                                blocking(|| scan_damaged_chunk(bytes, expected))
                                    .map_err(Error::internal)?
                            }
                        }
                    }
                    Err(error) => return Err(error),
                };
                for item in items {
                    copier.add(item).await?;
                }
            }
        } else {
            let expected = expected(source.bytes, source.offsets.clone());
            let mut scanner = self.download_and_scan(&source.name, object, expected).await?;
            while let Some(item) = scanner.next()? {
                copier.add(item).await?;
            }
        }
        let mut uploaded = copier.finish().await?;
        for UploadedSegment { segment, .. } in &mut uploaded {
            segment.dates = Some((source.metadata().oldest(), source.metadata().newest()));
            segment.sealed = source.sealed;
            segment.cleaned = source.cleaned;
            segment.undecided.clone_from(&source.undecided);
            self.sound_segments.insert(segment.name.clone());
        }
        Ok(uploaded)
    }
}
