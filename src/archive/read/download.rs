//! Ranged reads of a segment's chunks, each verified before anyone sees it.

use std::ops::Range;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use crate::archive::chunk::Chunk;
use crate::archive::codec::PieceDecoder;
use crate::archive::partition::missing_object;
use crate::archive::{Partition, Segment, SegmentIndex};
use crate::base::{Error, IfPresent, Result, blocking};
use crate::format::{Batch, Offset, batches};

/// The most bytes of batches that one request brings, unless a single batch is larger.
pub const REQUEST_LEN: u64 = 8 << 20;

pub enum SalvagedChunk {
    /// Only the framing around the batches is damaged.
    Sound(Bytes),
    /// Any of these batches may be damaged. There are none if the chunk is compressed or encrypted.
    Unchecked(Bytes),
}

impl SegmentIndex {
    /// Splits `chunks` into the runs that one request each covers.
    pub(in crate::archive) fn requests(
        &self,
        mut chunks: Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> + Send {
        std::iter::from_fn(move || {
            let start = chunks.start;
            let limit = self.chunks[chunks.clone()].first()?.position.0 + REQUEST_LEN;
            chunks.start += self.chunks[chunks.clone()]
                .partition_point(|chunk| chunk.range().end <= limit)
                .max(1);
            Some(start..chunks.start)
        })
    }
}

impl Partition {
    /// Gets a run of chunks with one request, and passes each to `deliver` as soon as it has
    /// arrived. A returned error applies to the chunks that were not delivered.
    pub(in crate::archive) async fn download(
        &self,
        segment: &Segment,
        index: &SegmentIndex,
        run: Range<usize>,
        mut deliver: impl FnMut(Result<Bytes>) + Send,
    ) -> Result<()> {
        let key = self.segment_key(segment);
        let cipher = self.archive.cipher(&key, segment.data_key()).await?;
        let checksum_error = |at: usize| {
            let first = index.chunks[..at].last().map_or(segment.offsets.start, |c| c.next_offset);
            let last = index.chunks[at].next_offset + -1;
            let position = index.chunks[at].stored.position;
            let message = format_args!(
                "offsets {first} to {last}, from byte {position}, fail their checksum"
            );
            self.archive.error_at(&key, Error::damaged(message))
        };
        let mut at = run.start;
        let mut arriving = None;
        let mut sink = |received: Bytes| {
            let mut received = &received[..];
            while let Some(chunk) = index.chunks[..run.end].get(at).filter(|_| !received.is_empty())
            {
                arriving.get_or_insert_with(|| PieceDecoder::new(chunk.piece(segment.data_key())));
                if let Some(decoder) = arriving.take_if(|decoder| decoder.take_from(&mut received))
                {
                    let decode = || decoder.finish(cipher.as_ref());
                    let batches =
                        if chunk.is_one_large_batch() { blocking(decode) } else { decode() };
                    deliver(batches.map_err(|cause| checksum_error(at).caused_by(cause)));
                    at += 1;
                }
            }
            Ok(())
        };
        let range =
            index.chunks[run.start].stored.position.0..index.chunks[run.end - 1].stored.range().end;
        let found = self.archive.store.stream_range(&key, range, &mut sink).await.if_present()?;
        found.ok_or_else(|| self.archive.error_at(&key, missing_object()))?;
        if at < run.end { Err(checksum_error(at)) } else { Ok(()) }
    }

    /// Returns one result for each chunk of `run`.
    async fn download_all(
        &self,
        segment: &Segment,
        index: &SegmentIndex,
        run: Range<usize>,
    ) -> Vec<Result<Bytes>> {
        let mut chunks = Vec::new();
        let outcome = self.download(segment, index, run.clone(), |chunk| chunks.push(chunk)).await;
        if let Err(error) = outcome {
            chunks.resize(run.len(), Err(error));
        }
        chunks
    }

    /// Streams `chunks` in order, bypassing the cache. For work that reads a whole segment once.
    pub fn scan<'a>(
        &'a self,
        segment: &'a Segment,
        index: &'a SegmentIndex,
        chunks: Range<usize>,
    ) -> BoxStream<'a, Result<Bytes>> {
        let runs = futures::stream::iter(index.requests(chunks))
            .map(move |run| self.download_all(segment, index, run));
        runs.buffered(2).flat_map(futures::stream::iter).boxed()
    }

    /// Like `scan`, but yields the batches whose last offset is in `offsets`.
    pub fn scan_batches<'a>(
        &'a self,
        segment: &'a Segment,
        index: &'a SegmentIndex,
        offsets: Range<Offset>,
    ) -> BoxStream<'a, Result<Vec<Batch>>> {
        let first = index.chunk_at(offsets.start);
        let chunks = first..index.chunks.len().min(index.chunk_at(offsets.end + -1) + 1).max(first);
        let ends = offsets.start + 1..=offsets.end;
        let split = move |chunk| {
            let within = batches(chunk).filter(|batch| {
                batch.as_ref().map_or(true, |b| ends.contains(&b.header.next_offset()))
            });
            std::future::ready(
                within.collect::<Result<_, _>>().map_err(|cause| self.unreadable(segment, cause)),
            )
        };
        self.scan(segment, index, chunks).and_then(split).boxed()
    }

    /// Reads a chunk that has failed its check, and returns what can be had of it.
    pub async fn salvage_chunk(&self, segment: &Segment, chunk: &Chunk) -> Result<SalvagedChunk> {
        let key = self.segment_key(segment);
        let cipher = self.archive.cipher(&key, segment.data_key()).await?;
        let stored = self.archive.store.get_range(&key, chunk.stored.range()).await.if_present()?;
        let stored = stored.unwrap_or_default();
        let decoder = || PieceDecoder::with_bytes(chunk.piece(segment.data_key()), &stored);
        Ok(blocking(|| match decoder().finish_ignoring_framing(cipher.as_ref()) {
            Ok(batches) => SalvagedChunk::Sound(batches),
            Err(_) => SalvagedChunk::Unchecked(decoder().unchecked_batches().unwrap_or_default()),
        }))
    }

    /// The error for a malformed batch in `segment`.
    pub fn unreadable(&self, segment: &Segment, cause: crate::format::Malformed) -> Error {
        let url = self.archive.store.url_of(&self.segment_key(segment));
        Error::damaged(format_args!("a batch is unreadable: {cause}")).caused_by(cause).at(url)
    }
}
