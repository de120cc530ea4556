//! The ways in which a fixture can store its segments, the released format 1 among them.

use bytes::BufMut;

use crate::archive::{
    INDEXES, Indexer, Manifest, ObjectName, Partition, SegmentIndex, UploadedSegment,
};
use crate::format::{Batch, Offset, crc32c};
use crate::store::Condition;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Layout {
    FormatOne,
    /// Format 2, with `compression = "none"`.
    Plain,
    #[default]
    Compressed,
    Encrypted,
}

impl Layout {
    pub const ALL: [Self; 4] = [Self::FormatOne, Self::Plain, Self::Compressed, Self::Encrypted];
}

/// Uploads a segment as release 0.1.0 did.
pub async fn upload_format_1(
    partition: &Partition,
    manifest: &Manifest,
    batches: &[Batch],
    offsets: std::ops::Range<Offset>,
) -> UploadedSegment {
    let archive = &partition.archive;
    let name = ObjectName::new(Some(offsets.start), manifest.revision, &archive.system.token());
    let mut indexer = Indexer::new(offsets.start, manifest.adopted_at());
    batches.iter().for_each(|batch| indexer.note(batch).unwrap());
    let log = Vec::from_iter(batches.iter().map(|batch| batch.bytes.clone()));
    for (extension, data) in [("log", log), (INDEXES, vec![index_1(&indexer.index).into()])] {
        archive.store.put(&partition.key(&name, extension), data, Condition::Always).await.unwrap();
    }
    indexer.finish(name, None, offsets.end, archive.system.now())
}

/// Version 1 is version 2 without the last 21 bytes of each chunk's entry.
fn index_1(index: &SegmentIndex) -> Vec<u8> {
    const ENTRY_LEN: usize = 45;
    let newest = index.encode();
    let (chunks, rest) = newest[12..newest.len() - 4].split_at(index.chunks.len() * ENTRY_LEN);
    let mut out = [b"FLIX\0\0\0\x01", &newest[8..12]].concat();
    chunks.chunks(ENTRY_LEN).for_each(|entry| out.extend(&entry[..ENTRY_LEN - 21]));
    out.extend(rest);
    out.put_u32(crc32c(&out));
    out
}
