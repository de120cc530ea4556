//! Reads the sound batches of a damaged or unlisted object, and writes them to new segments.

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use futures::StreamExt;

use super::PartitionRepair;
use super::batch_scanner::{BatchScanner, ExpectedContents, ScanItem};
use super::choice::overlap;
use crate::archive::{
    Indexer, Manifest, ObjectName, REQUEST_LEN, Segment, SegmentIndex, SegmentWriter,
    UploadedSegment, decode_without_index, epoch_of,
};
use crate::base::{Error, ErrorKind, IfPresent, Result, blocking};
use crate::format::{Batch, EpochRuns, Offset, batches};

/// What an object without an index turns out to hold.
pub(super) struct Reindexed {
    /// Has indexed the sound batches. If nothing is `lost`, that is the object's complete index.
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
                let next = SegmentWriter::new(partition, &repair.uploads, self.manifest, lost.end);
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

fn temp_file_error(cause: std::io::Error) -> Error {
    Error::unavailable(cause).at("a temporary file").remedy("set TMPDIR to a disk with room")
}

fn next_item(scanner: &mut BatchScanner) -> Result<Option<ScanItem>> {
    blocking(|| scanner.next()).map_err(temp_file_error)
}

impl PartitionRepair<'_> {
    /// Downloads the object from `position` on, and returns a scanner over it. The bytes go to a
    /// temporary file, where the scanner can search for the next batch after damage.
    async fn download_and_scan(
        &self,
        name: &ObjectName,
        position: u64,
        expected: ExpectedContents,
    ) -> Result<BatchScanner> {
        let key = self.partition.key(name, "log");
        let mut file = blocking(tempfile::tempfile).map_err(temp_file_error)?;
        let end = position + expected.len;
        for start in (position..end).step_by(REQUEST_LEN as usize) {
            let read =
                self.repair.archive.store.get_range(&key, start..end.min(start + REQUEST_LEN));
            let bytes = read.await.if_present()?.unwrap_or_default();
            if bytes.is_empty() {
                break;
            }
            (self.progress)(bytes.len() as u64, 0);
            blocking(|| file.write_all(&bytes)).map_err(temp_file_error)?;
        }
        blocking(|| BatchScanner::new(decode_without_index(Arc::new(file)), expected))
            .map_err(temp_file_error)
    }

    /// Scans an object that has no usable index, and builds one.
    pub(super) async fn reindex(
        &self,
        name: &ObjectName,
        expected: ExpectedContents,
    ) -> Result<Reindexed> {
        let mut reindexed = Reindexed {
            indexer: Indexer::new(expected.start, expected.adopted_at),
            lost: Vec::new(),
        };
        let mut scanner = self.download_and_scan(name, 0, expected).await?;
        while let Some(item) = next_item(&mut scanner)? {
            reindexed.lost.extend(match item {
                ScanItem::Sound(batch) => {
                    reindexed.indexer.note(&batch).err().map(|_| batch.header.offsets())
                }
                ScanItem::Lost(offsets) => Some(offsets),
            });
        }
        Ok(reindexed)
    }

    /// Scans a chunk that fails its checksum, to find which of its batches are still sound.
    async fn scan_damaged_chunk(
        &self,
        name: &ObjectName,
        position: u64,
        expected: ExpectedContents,
    ) -> Result<Vec<ScanItem>> {
        let chunk_offsets = expected.start..expected.ends[0];
        let mut scanner = self.download_and_scan(name, position, expected).await?;
        let all: Vec<_> =
            std::iter::from_fn(|| next_item(&mut scanner).transpose()).collect::<Result<_>>()?;
        // If no batch shows the damage, it may be in any of them.
        let shows_damage = all.iter().any(|item| matches!(item, ScanItem::Lost(_)));
        Ok(if shows_damage { all } else { vec![ScanItem::Lost(chunk_offsets)] })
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
        source: &Segment,
        index: Option<&SegmentIndex>,
        offsets: Range<Offset>,
    ) -> Result<Vec<UploadedSegment>> {
        let writer =
            SegmentWriter::new(&self.partition, &self.repair.uploads, manifest, offsets.start);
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
                    Ok(bytes) => {
                        batches(bytes).map_while(Result::ok).map(ScanItem::Sound).collect()
                    }
                    Err(error) if error.kind() == ErrorKind::Damaged => {
                        let start =
                            earlier.last().map_or(source.offsets.start, |it| it.next_offset);
                        let expected = expected(chunk.len, start..chunk.next_offset);
                        self.scan_damaged_chunk(&source.name, chunk.position.0, expected).await?
                    }
                    Err(error) => return Err(error),
                };
                for item in items {
                    copier.add(item).await?;
                }
            }
        } else {
            let expected = expected(source.bytes, source.offsets.clone());
            let mut scanner = self.download_and_scan(&source.name, 0, expected).await?;
            while let Some(item) = next_item(&mut scanner)? {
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
