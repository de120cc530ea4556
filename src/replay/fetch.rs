//! Reading from an offset. `locate` says what a read will cost before `read` pays for it.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::fates::Hidden;
use super::{History, Isolation};
use crate::archive::{Segment, SegmentIndex};
use crate::error::{Error, Result};
use crate::format::{Offset, ProducerId, batches, empty_batch};

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub bytes: u64,
    /// Whether the first batch is returned even if it is larger.
    pub at_least_one: bool,
}

pub enum Located {
    /// The offset is at or past the end.
    End,
    /// These offsets are listed as lost.
    Gap(Range<Offset>),
    Chunks(Box<Chunks>),
}

pub struct Chunks {
    segment: Segment,
    index: Arc<SegmentIndex>,
    chunks: Range<usize>,
    offsets: Range<Offset>,
    isolation: Isolation,
}

impl Located {
    /// How much memory `read` will hold.
    pub fn bytes(&self) -> u64 {
        let Self::Chunks(found) = self else { return 0 };
        found.index.chunks[found.chunks.clone()].iter().map(|chunk| chunk.len).sum()
    }

    /// Whether the first batch is known to exceed `bytes`.
    pub fn starts_above(&self, bytes: u64) -> bool {
        let Self::Chunks(found) = self else { return false };
        let first = found.index.chunks.get(found.chunks.start);
        first.is_some_and(|chunk| chunk.is_one_large_batch() && chunk.len > bytes)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Fetched {
    /// Whole batches. The first may begin before the offset that was asked for.
    pub records: Vec<Bytes>,
    /// Where the next read goes on. Zero if there are no records.
    pub next_offset: Offset,
    /// Each aborted transaction among them, as its producer and first offset.
    pub aborted: Vec<(ProducerId, Offset)>,
    /// How many records were replaced by empty batches because their outcome is unknown.
    pub withheld: u64,
}

impl Fetched {
    /// An empty batch that moves a consumer over `offsets`.
    pub fn skipping(offsets: Range<Offset>) -> Self {
        let batch = empty_batch(offsets);
        Self {
            next_offset: batch.header.next_offset(),
            records: vec![batch.bytes],
            ..Self::default()
        }
    }

    pub fn len(&self) -> u64 {
        self.records.iter().map(|run| run.len() as u64).sum()
    }
}

impl History {
    /// `offset` must not be below the start.
    pub async fn locate(
        &self,
        offset: Offset,
        isolation: Isolation,
        bytes: u64,
    ) -> Result<Located> {
        let located = self.find_chunks(offset, isolation, bytes).await;
        self.partition.unless_collected(&self.manifest, located).await
    }

    async fn find_chunks(
        &self,
        offset: Offset,
        isolation: Isolation,
        bytes: u64,
    ) -> Result<Located> {
        let end = self.end(isolation);
        if offset >= end {
            return Ok(Located::End);
        }
        if let Some(gap) = self.manifest.gap_at(offset) {
            return Ok(Located::Gap(offset..gap.offsets.end.min(end)));
        }
        let segment = self.partition.segment_at(&self.manifest.entries, offset).await?;
        let segment = segment.ok_or_else(|| {
            Error::damaged(format_args!("the manifest lists no segment or gap at offset {offset}"))
                .at(self.partition.archive.store.url_of(&self.partition.directory))
        })?;
        let index = self.partition.index(&segment).await?;
        // The first chunk always comes. Others follow while they could fit whole.
        let first = index.chunk_at(offset);
        let mut total = 0;
        let count = index.chunks[first..].iter().enumerate().take_while(|(nth, chunk)| {
            total += chunk.len;
            *nth == 0 || (total <= bytes && index.chunks[first + nth - 1].next_offset < end)
        });
        let chunks = first..first + count.count();
        let offsets = offset..segment.offsets.end.min(end);
        Ok(Located::Chunks(Box::new(Chunks { segment, index, chunks, offsets, isolation })))
    }

    /// Passes over a gap. A caller that minds gaps must look at `located` first.
    pub async fn read(&self, located: &Located, limit: Limit) -> Result<Fetched> {
        let found = match located {
            Located::End => return Ok(Fetched::default()),
            Located::Gap(offsets) => return Ok(Fetched::skipping(offsets.clone())),
            Located::Chunks(found) if found.chunks.is_empty() => {
                return Ok(Fetched::skipping(found.offsets.clone()));
            }
            Located::Chunks(found) => found,
        };
        let fetched = self.select(found, limit).await;
        let fetched = self.partition.unless_collected(&self.manifest, fetched).await?;
        if found.segment.sealed { self.unseal_reply(fetched, limit).await } else { Ok(fetched) }
    }

    async fn unseal_reply(&self, sealed: Fetched, limit: Limit) -> Result<Fetched> {
        let all = sealed.records.iter().flat_map(|run| batches(run.clone()));
        let opened =
            self.unseal(&all.collect::<Result<Vec<_>, _>>().map_err(Error::damaged)?).await?;
        // A batch can be larger open than sealed, so the limit is applied again.
        let (mut records, mut next_offset) = (Vec::new(), Offset::ZERO);
        for batch in opened {
            if (records.len() + batch.bytes.len()) as u64 > limit.bytes
                && !(records.is_empty() && limit.at_least_one)
            {
                break;
            }
            records.extend_from_slice(&batch.bytes);
            next_offset = batch.header.next_offset();
        }
        Ok(Fetched {
            records: Vec::from_iter((!records.is_empty()).then(|| records.into())),
            next_offset,
            ..sealed
        })
    }

    async fn select(&self, found: &Chunks, limit: Limit) -> Result<Fetched> {
        let Chunks { segment, index, chunks, .. } = found;
        let loads = chunks.clone().map(|at| self.partition.chunk(segment, index, at));
        let hides_below = match found.isolation {
            Isolation::ReadUncommitted => Offset::ZERO,
            _ => index.chunks[chunks.end - 1].next_offset,
        };
        let (loaded, hidden) = tokio::join!(
            futures::future::join_all(loads),
            self.hidden(segment, index, hides_below)
        );
        let mut selection = Selection::new(found, limit, hidden?);
        for chunk in loaded {
            match chunk {
                Ok(bytes) if selection.take_from(&bytes)? => {}
                // What lies before damage is good. The next read meets the error.
                Err(error) if selection.fetched.records.is_empty() => return Err(error),
                _ => break,
            }
        }
        Ok(selection.finish())
    }

    pub async fn fetch(&self, offset: Offset, isolation: Isolation, bytes: u64) -> Result<Fetched> {
        let located = self.locate(offset, isolation, bytes).await?;
        self.read(&located, Limit { bytes, at_least_one: true }).await
    }
}

/// Picks the batches of one reply out of consecutive chunks.
struct Selection<'a> {
    found: &'a Chunks,
    limit: Limit,
    hidden: Hidden,
    fetched: Fetched,
    len: u64,
}

impl<'a> Selection<'a> {
    fn new(found: &'a Chunks, limit: Limit, hidden: Hidden) -> Self {
        Self { found, limit, hidden, fetched: Fetched::default(), len: 0 }
    }

    /// Returns whether there is room for more.
    fn take_from(&mut self, chunk: &Bytes) -> Result<bool> {
        // Neighbouring batches stay one slice.
        let mut run = 0..0;
        let mut room = true;
        for batch in batches(chunk.clone()) {
            let header = batch.map_err(Error::damaged)?.header;
            let after = run.end + header.len;
            if header.next_offset() <= self.found.offsets.start {
                run = after..after;
                continue;
            }
            if header.base_offset >= self.found.offsets.end && self.len == 0 {
                self.fetched = Fetched::skipping(self.found.offsets.clone());
            }
            let fits = self.len + header.len as u64 <= self.limit.bytes
                || (self.len == 0 && self.limit.at_least_one);
            if header.base_offset >= self.found.offsets.end || !fits {
                room = false;
                break;
            }
            self.len += header.len as u64;
            self.fetched.next_offset = header.next_offset();
            // Listing these as aborted would hide the producer's later commits too, because a
            // client waits for an abort marker that will never come.
            if self.hidden.is_undecided(&header) {
                self.push(chunk.slice(run));
                self.push(empty_batch(header.offsets()).bytes);
                self.fetched.withheld += header.count as u64;
                run = after..after;
            } else {
                run.end = after;
            }
        }
        self.push(chunk.slice(run));
        Ok(room)
    }

    fn push(&mut self, run: Bytes) {
        self.fetched.records.extend((!run.is_empty()).then_some(run));
    }

    fn finish(mut self) -> Fetched {
        if self.found.isolation == Isolation::ReadUncommitted || self.len == 0 {
            return self.fetched;
        }
        let all = &self.found.index.transactions.aborted;
        let ahead = &all[all.partition_point(|abort| abort.marker < self.found.offsets.start)..];
        let here = ahead.iter().map(|abort| (abort.producer, abort.first));
        let aborted = here.chain(self.hidden.aborted.0);
        let end = self.fetched.next_offset;
        self.fetched.aborted = aborted.filter(|&(_, first)| first < end).collect();
        // librdkafka takes each producer's entries in order.
        self.fetched.aborted.sort_unstable_by_key(|&(_, first)| first);
        self.fetched
    }
}
