//! Reads an object's batches as far as they can be trusted, and writes them again.

use std::ops::Range;

use bytes::{Buf, BytesMut};
use futures::StreamExt;

use super::Work;
use crate::archive::{
    Indexer, Manifest, ObjectName, REQUEST_LEN, Segment, SegmentIndex, SegmentWriter, Staged,
};
use crate::error::{ErrorKind, IfPresent, Result};
use crate::format::{Batch, BatchHeader, EpochRuns, Malformed, Offset, batches};

/// The batches of one chunk that are known to be right, and the offsets of the rest.
struct Sifted {
    before: Vec<Batch>,
    lost: Range<Offset>,
    after: Vec<Batch>,
}

/// For a chunk that fails its checksum. A batch's own CRC leaves out its offset and epoch, so it is
/// kept only if it links up with one of the chunk's ends, and has the epoch that is known there.
fn sift(bytes: bytes::Bytes, offsets: Range<Offset>, epochs: &EpochRuns) -> Sifted {
    let is_sound = |batch: &Batch| {
        let BatchHeader { base_offset, leader_epoch, .. } = batch.header;
        batch.check_crc().is_ok() && epochs.epoch_at(base_offset) == Some(leader_epoch)
    };
    let mut all: Vec<Batch> = batches(bytes).map_while(Result::ok).collect();
    let mut lost = offsets;
    let mut after = Vec::new();
    while let Some(last) = all.pop_if(|it| is_sound(it) && it.header.next_offset() == lost.end) {
        lost.end = last.header.base_offset;
        after.push(last);
    }
    after.reverse();
    let linked = all.into_iter().take_while(|batch| {
        let Range { start, end } = batch.header.offsets();
        let is_next = is_sound(batch) && start == lost.start && end <= lost.end;
        lost.start = if is_next { end } else { lost.start };
        is_next
    });
    Sifted { before: linked.collect(), lost, after }
}

impl Work<'_> {
    /// Indexes an object from its own bytes, up to the first that are wrong.
    pub(super) async fn reindex(&self, name: &ObjectName, base: Offset) -> Result<Indexer> {
        let key = self.partition.key(name, "log");
        let mut indexer = Indexer::new(base);
        let mut unparsed = BytesMut::new();
        loop {
            let position = indexer.index.log_len() + unparsed.len() as u64;
            let read = self.repair.archive.store.get_range(&key, position..position + REQUEST_LEN);
            let bytes = read.await.if_present()?.unwrap_or_default();
            (self.progress)(bytes.len() as u64, 0);
            unparsed.extend_from_slice(&bytes);
            loop {
                let header = match BatchHeader::parse(&unparsed) {
                    Ok(header) if header.len <= unparsed.len() => header,
                    Ok(_) | Err(Malformed::Truncated) if !bytes.is_empty() => break,
                    _ => return Ok(indexer),
                };
                let batch = Batch { header, bytes: unparsed.copy_to_bytes(header.len) };
                // Only a first batch can begin before its segment, at a trim.
                let from = if indexer.index.chunks.is_empty() {
                    header.last_offset()
                } else {
                    header.base_offset
                };
                let is_in_order = from >= indexer.next_offset
                    && indexer.epochs.latest() <= Some(header.leader_epoch);
                if !is_in_order || batch.check_crc().and_then(|()| indexer.note(&batch)).is_err() {
                    return Ok(indexer);
                }
            }
        }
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
        index: &SegmentIndex,
        offsets: Range<Offset>,
    ) -> Result<Vec<Staged>> {
        let partition = self.partition.clone();
        let uploads = &self.repair.uploads;
        let first = index.chunk_at(offsets.start);
        let last = index.chunks.len().min(index.chunk_at(offsets.end + -1) + 1);
        let mut chunks = partition.scan(source, index, first..last.max(first)).enumerate();
        let mut run = (offsets.start, SegmentWriter::new(&partition, uploads, on, offsets.start));
        let mut runs = Vec::new();
        let append = |writer: &mut SegmentWriter, batches: Vec<Batch>| {
            let wanted = batches
                .iter()
                .filter(|it| !super::choice::overlap(&it.header.offsets(), &offsets).is_empty());
            for batch in wanted {
                let appended = batch.within(offsets.clone()).and_then(|part| writer.append(&part));
                appended.map_err(|cause| partition.unreadable(source, cause))?;
            }
            Ok::<(), crate::Error>(())
        };
        while let Some((nth, chunk)) = chunks.next().await {
            let entry = &index.chunks[first + nth];
            let sifted = match chunk {
                Ok(bytes) => {
                    let before = batches(bytes).map_while(Result::ok).collect();
                    Sifted { before, lost: Range::default(), after: Vec::new() }
                }
                Err(error) if error.kind() == ErrorKind::Damaged => {
                    let key = partition.key(&source.name, "log");
                    let bytes = partition.archive.store.get_range(&key, entry.range()).await;
                    let earlier = index.chunks[..first + nth].last();
                    let start = earlier.map_or(source.offsets.start, |it| it.next_offset);
                    sift(
                        bytes.if_present()?.unwrap_or_default(),
                        start..entry.next_offset,
                        &on.epochs,
                    )
                }
                Err(error) => return Err(error),
            };
            append(&mut run.1, sifted.before)?;
            let lost = super::choice::overlap(&sifted.lost, &offsets);
            if !lost.is_empty() {
                let next = (lost.end, SegmentWriter::new(&partition, uploads, on, lost.end));
                let (start, writer) = std::mem::replace(&mut run, next);
                if start < lost.start {
                    runs.push(writer.finish(lost.start).await?);
                }
            }
            append(&mut run.1, sifted.after)?;
            run.1.flush().await?;
        }
        if run.0 < offsets.end {
            runs.push(run.1.finish(offsets.end).await?);
        }
        for Staged { segment, .. } in &mut runs {
            segment.dates = Some((source.facts().oldest(), source.facts().newest()));
            segment.sealed = source.sealed;
            segment.cleaned = source.cleaned;
            segment.undecided.clone_from(&source.undecided);
            self.sound.insert(segment.name.clone());
        }
        Ok(runs)
    }
}
