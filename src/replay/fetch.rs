//! Reading from an offset. `locate` says what a read will cost before `read` pays for it.

use std::collections::BTreeSet;
use std::ops::Range;

use super::transactions::Hidden;
use super::{History, Isolation};
use crate::archive::{CachedChunk, OpenSegment};
use crate::base::{Error, Result};
use crate::format::{Batch, BatchHeader, MarkerType, Offset, ProducerId, batches, filler_batch};
use crate::log::{RecordBytes, SeekHints, SelectedBatches};

#[derive(Clone, Copy, Debug)]
pub struct ReadLimit {
    pub bytes: u64,
    /// Whether the first batch is returned even if it is larger.
    pub at_least_one: bool,
}

pub enum ReadPlan {
    /// The offset is at or past the end.
    End,
    /// These offsets are listed as lost.
    Gap(Range<Offset>),
    Chunks(Box<Chunks>),
}

pub struct Chunks {
    opened: OpenSegment,
    chunks: Range<usize>,
    offsets: Range<Offset>,
    isolation: Isolation,
}

impl ReadPlan {
    /// How much memory `read` may hold.
    pub fn bytes(&self) -> u64 {
        let Self::Chunks(found) = self else { return 0 };
        found.opened.index.chunks[found.chunks.clone()].iter().map(|chunk| chunk.len).sum()
    }

    /// Whether the first batch is known to exceed `bytes`.
    pub fn starts_above(&self, bytes: u64) -> bool {
        let Self::Chunks(found) = self else { return false };
        let first = found.opened.index.chunks.get(found.chunks.start);
        first.is_some_and(|chunk| chunk.is_one_large_batch() && chunk.len > bytes)
    }
}

#[derive(Clone, Debug, Default)]
pub struct FetchedBatches {
    /// Whole batches, none of them empty. The first may begin before the offset that was asked for.
    pub records: Vec<RecordBytes>,
    /// Where the next read goes on. Zero if this one made no progress.
    pub next_offset: Offset,
    /// Each aborted transaction among them, as its producer and first offset.
    pub aborted: Vec<(ProducerId, Offset)>,
    /// How many records were left out because their outcome is unknown.
    pub withheld: u64,
}

fn unreadable_cache(cause: std::io::Error) -> Error {
    Error::unavailable(format_args!("cannot read a cached chunk: {cause}"))
}

impl FetchedBatches {
    /// For `offsets` that hold no record.
    pub fn skipping(offsets: Range<Offset>) -> Self {
        Self { next_offset: offsets.end, ..Self::default() }
    }

    /// Moves a client over `offsets`, which hold no record, where no later batch can.
    pub fn filler(offsets: Range<Offset>) -> Self {
        if offsets.is_empty() {
            return Self::default();
        }
        let batch = filler_batch(offsets);
        Self {
            next_offset: batch.header.next_offset(),
            records: vec![batch.bytes.into()],
            ..Self::default()
        }
    }

    pub fn len(&self) -> u64 {
        self.records.iter().map(RecordBytes::len).sum()
    }

    pub fn batches(&self) -> Result<Vec<Batch>> {
        let loaded = self
            .records
            .iter()
            .map(RecordBytes::load)
            .collect::<Result<Vec<_>, _>>()
            .map_err(unreadable_cache)?;
        loaded.into_iter().flat_map(batches).collect::<Result<_, _>>().map_err(Error::damaged)
    }

    /// As far as they can be read. A broker's reply may end in the middle of one.
    pub fn whole_batches(&self) -> Vec<Batch> {
        let loaded = self.records.iter().map_while(|piece| piece.load().ok());
        loaded.flat_map(batches).map_while(Result::ok).collect()
    }

    /// The batches that a client hands to its application: no markers, and nothing aborted.
    pub fn visible(&self) -> Result<Vec<Batch>> {
        let (mut listed, mut aborting, mut shown) =
            (self.aborted.iter().peekable(), BTreeSet::new(), Vec::new());
        for batch in self.batches()? {
            let header = batch.header;
            while let Some((producer, _)) =
                listed.next_if(|(_, first)| *first <= header.last_offset())
            {
                aborting.insert(*producer);
            }
            if batch.marker().map_err(Error::damaged)? == Some(MarkerType::Abort) {
                aborting.remove(&header.producer_id);
            }
            let hidden = header.has(BatchHeader::CONTROL)
                || (header.awaits_marker() && aborting.contains(&header.producer_id));
            shown.extend((!hidden).then_some(batch));
        }
        Ok(shown)
    }

    /// The same reply with other batches, as many as fit. Empty ones are left out, because some
    /// clients loop or panic on them.
    fn with_batches(self, batches: Vec<Batch>, limit: ReadLimit) -> Self {
        let mut records = Vec::new();
        let mut next_offset = self.next_offset;
        for batch in batches.iter().filter(|batch| batch.header.count > 0) {
            let fits = (records.len() + batch.bytes.len()) as u64 <= limit.bytes;
            if !(fits || records.is_empty() && limit.at_least_one) {
                next_offset = batch.header.base_offset;
                break;
            }
            records.extend_from_slice(&batch.bytes);
        }
        let records =
            Vec::from_iter((!records.is_empty()).then(|| RecordBytes::Memory(records.into())));
        Self { records, next_offset, ..self }
    }
}

impl History {
    /// `offsets` must not begin below the start.
    pub async fn locate(
        &self,
        offsets: Range<Offset>,
        isolation: Isolation,
        bytes: u64,
    ) -> Result<ReadPlan> {
        let located = self.find_chunks(offsets, isolation, bytes).await;
        self.partition.unless_collected(&self.manifest, located).await
    }

    async fn find_chunks(
        &self,
        offsets: Range<Offset>,
        isolation: Isolation,
        bytes: u64,
    ) -> Result<ReadPlan> {
        let offset = offsets.start;
        let end = offsets.end.min(self.end(isolation));
        if offset >= end {
            return Ok(ReadPlan::End);
        }
        if let Some(gap) = self.manifest.gap_at(offset) {
            return Ok(ReadPlan::Gap(offset..gap.offsets.end.min(end)));
        }
        let segment = self.partition.segment_at(&self.manifest.entries, offset).await?;
        let segment = segment.ok_or_else(|| {
            Error::damaged(format_args!("the manifest lists no segment or gap at offset {offset}"))
                .at(self.partition.archive.store.url_of(&self.partition.directory))
        })?;
        let opened = self.partition.open(segment).await?;
        // The first chunk always comes. Others follow while they could fit whole.
        let (all, first, mut total) = (&opened.index.chunks, opened.index.chunk_at(offset), 0);
        let count = all[first..].iter().enumerate().take_while(|(nth, chunk)| {
            total += chunk.len;
            *nth == 0 || (total <= bytes && all[first + nth - 1].next_offset < end)
        });
        let (chunks, offsets) =
            (first..first + count.count(), offset..opened.segment.offsets.end.min(end));
        Ok(ReadPlan::Chunks(Box::new(Chunks { opened, chunks, offsets, isolation })))
    }

    /// Passes over a gap, and over offsets whose records were compacted, erased or withheld. It
    /// then returns no records, and the caller reads on from `next_offset`.
    pub async fn read(&self, located: &ReadPlan, limit: ReadLimit) -> Result<FetchedBatches> {
        let found = match located {
            ReadPlan::End => return Ok(FetchedBatches::default()),
            ReadPlan::Gap(offsets) => return Ok(FetchedBatches::skipping(offsets.clone())),
            ReadPlan::Chunks(found) if found.chunks.is_empty() => {
                return Ok(FetchedBatches::skipping(found.offsets.clone()));
            }
            ReadPlan::Chunks(found) => found,
        };
        let OpenSegment { segment, index, .. } = &found.opened;
        let hides_below = match found.isolation {
            Isolation::ReadUncommitted => Offset::ZERO,
            _ => index.chunks[found.chunks.end - 1].next_offset,
        };
        let both = tokio::try_join!(
            found.opened.chunk(found.chunks.clone()),
            self.hidden(segment, index, hides_below)
        );
        let (first, hidden) = self.partition.unless_collected(&self.manifest, both).await?;
        let mut fetched = found.select(first, limit)?;
        if found.isolation != Isolation::ReadUncommitted {
            fetched = found.hide(fetched, hidden, limit)?;
        }
        if segment.sealed {
            // A batch can be larger open than sealed, so the last ones may be left for later, and
            // the limit is applied again.
            let sealed = fetched.batches()?;
            let opened = self.unseal(&sealed).await?;
            if let Some(left) = sealed.get(opened.len()) {
                fetched.next_offset = left.header.base_offset;
            }
            fetched = fetched.with_batches(opened, limit);
        } else if segment.cleaned {
            // Kafka's cleaner leaves a producer's last batch behind as a bare header.
            let batches = fetched.batches()?;
            if batches.iter().any(|batch| batch.header.count == 0) {
                fetched = fetched.with_batches(batches, limit);
            }
        }
        Ok(fetched)
    }

    pub async fn fetch(
        &self,
        offset: Offset,
        isolation: Isolation,
        bytes: u64,
    ) -> Result<FetchedBatches> {
        let located = self.locate(offset..Offset::MAX, isolation, bytes).await?;
        self.read(&located, ReadLimit { bytes, at_least_one: true }).await
    }
}

impl Chunks {
    /// Takes batches from the first chunk, and from those after it that have arrived too.
    fn select(&self, first: CachedChunk, limit: ReadLimit) -> Result<FetchedBatches> {
        let later = self.chunks.clone().skip(1).map_while(|at| self.opened.ready(at));
        let (mut fetched, mut room) = (FetchedBatches::default(), limit.bytes);
        for (chunk, at) in std::iter::once(first).chain(later).zip(self.chunks.clone()) {
            let (hints, is_first) =
                (SeekHints::new(&chunk.index, &self.offsets, room), fetched.records.is_empty());
            let cut = chunk.piece.cut(hints, &self.offsets, room, limit.at_least_one && is_first);
            let SelectedBatches { piece, next_offset, limited } = cut.map_err(unreadable_cache)?;
            if piece.len() > 0 {
                self.opened.note_read(at, self.offsets.start..next_offset);
                (room, fetched.next_offset) = (room.saturating_sub(piece.len()), next_offset);
                fetched.records.push(piece);
            } else if is_first && next_offset == self.offsets.end {
                return Ok(FetchedBatches::skipping(self.offsets.clone()));
            }
            if limited {
                break;
            }
        }
        Ok(fetched)
    }

    /// Lists the aborted transactions, and leaves out those whose outcome was lost. Listing these
    /// too would hide their producers' later commits, because a client waits for an abort marker.
    fn hide(
        &self,
        mut fetched: FetchedBatches,
        hidden: Hidden,
        limit: ReadLimit,
    ) -> Result<FetchedBatches> {
        if !hidden.undecided.is_empty() {
            let mut batches = fetched.batches()?;
            let withheld = batches.extract_if(.., |batch| hidden.is_undecided(&batch.header));
            fetched.withheld = withheld.map(|batch| batch.header.count as u64).sum();
            fetched = fetched.with_batches(batches, ReadLimit { at_least_one: true, ..limit });
        }
        let all = &self.opened.index.transactions.aborted;
        let ahead = &all[all.partition_point(|abort| abort.marker < self.offsets.start)..];
        let aborted =
            ahead.iter().map(|abort| (abort.producer, abort.first)).chain(hidden.aborted.0);
        fetched.aborted = aborted.filter(|&(_, first)| first < fetched.next_offset).collect();
        // librdkafka takes each producer's entries in order.
        fetched.aborted.sort_unstable_by_key(|&(_, first)| first);
        Ok(fetched)
    }
}
