//! Reads from an offset in two steps. `locate` finds the chunks, so that the caller can reserve
//! memory for them, and `read` fetches them.

use std::collections::BTreeSet;
use std::ops::Range;

use super::transactions::HiddenTransactions;
use super::{History, Isolation};
use crate::archive::{CachedChunk, OpenSegment, epoch_of};
use crate::base::{Error, Result};
use crate::format::{Batch, BatchHeader, MarkerType, Offset, ProducerId, batches, filler_batch};
use crate::log::{RecordBytes, SeekHints, SelectedBatches};

#[derive(Clone, Copy, Debug)]
pub struct ReadLimit {
    pub bytes: u64,
    /// Whether the first batch is returned even if it is larger.
    pub at_least_one: bool,
}

/// What `locate` found at an offset.
pub enum ReadPlan {
    /// The offset is at or past the end.
    End,
    /// These offsets are listed as lost.
    Gap(Range<Offset>),
    Chunks(Box<PlannedChunks>),
}

/// The chunks of one segment that a read will use.
pub struct PlannedChunks {
    open_segment: OpenSegment,
    chunks: Range<usize>,
    offsets: Range<Offset>,
    isolation: Isolation,
}

impl ReadPlan {
    /// How much memory `read` may hold.
    pub fn bytes(&self) -> u64 {
        let Self::Chunks(planned) = self else { return 0 };
        planned.open_segment.index.chunks[planned.chunks.clone()]
            .iter()
            .map(|chunk| chunk.len)
            .sum()
    }

    /// Whether the first batch is known to exceed `bytes`.
    pub fn first_batch_exceeds(&self, bytes: u64) -> bool {
        let Self::Chunks(planned) = self else { return false };
        let first = planned.open_segment.index.chunks.get(planned.chunks.start);
        first.is_some_and(|chunk| chunk.is_one_large_batch() && chunk.len > bytes)
    }
}

/// The result of one read, from the archive or the hot tier.
#[derive(Clone, Debug, Default)]
pub struct FetchedBatches {
    /// From the archive these are whole batches, and none is empty but a filler. From a broker the
    /// last may be cut short. The first may begin before the offset that was asked for.
    pub records: Vec<RecordBytes>,
    /// Where the next read starts. Zero if this read made no progress.
    pub next_offset: Offset,
    /// The producer and first offset of each aborted transaction in `records`.
    pub aborted: Vec<(ProducerId, Offset)>,
    /// How many records were left out because their transaction's outcome is unknown.
    pub withheld: u64,
}

fn cache_read_error(cause: std::io::Error) -> Error {
    Error::unavailable(format_args!("cannot read a cached chunk: {cause}")).caused_by(cause)
}

impl FetchedBatches {
    /// A result without records, which tells the caller to read on after `offsets`.
    pub fn skipping(offsets: Range<Offset>) -> Self {
        Self { next_offset: offsets.end, ..Self::default() }
    }

    /// A filler batch that moves a client past `offsets`, which hold no record. Needed where no
    /// later batch exists to do that.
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

    /// The size of `records` in bytes.
    pub fn len(&self) -> u64 {
        self.records.iter().map(RecordBytes::len).sum()
    }

    pub fn batches(&self) -> Result<Vec<Batch>> {
        let loaded = self
            .records
            .iter()
            .map(RecordBytes::load)
            .collect::<Result<Vec<_>, _>>()
            .map_err(cache_read_error)?;
        loaded.into_iter().flat_map(batches).collect::<Result<_, _>>().map_err(Error::damaged)
    }

    /// The batches up to the first that cannot be read. A broker's response may end inside a batch.
    pub fn whole_batches(&self) -> Vec<Batch> {
        let loaded = self.records.iter().map_while(|bytes| bytes.load().ok());
        loaded.flat_map(batches).map_while(Result::ok).collect()
    }

    /// The batches that a client hands to its application: no markers, and nothing aborted.
    pub fn visible(&self) -> Result<Vec<Batch>> {
        let mut listed = self.aborted.iter().peekable();
        let mut aborting = BTreeSet::new();
        let mut visible = Vec::new();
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
            visible.extend((!hidden).then_some(batch));
        }
        Ok(visible)
    }

    fn with_epochs_reset_below(self, adopted_at: Offset) -> Result<Self> {
        let mut batches = self.batches()?;
        let mut has_changed = false;
        for batch in &mut batches {
            let epoch = epoch_of(&batch.header, adopted_at);
            if epoch != batch.header.leader_epoch {
                *batch = batch.with_leader_epoch(epoch);
                has_changed = true;
            }
        }
        let unlimited = ReadLimit { bytes: u64::MAX, at_least_one: true };
        Ok(if has_changed { self.with_batches(batches, unlimited) } else { self })
    }

    /// Replaces the records with as many of `batches` as fit. Empty batches are left out, because
    /// some clients loop or panic on them.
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
    /// Plans a read of about `bytes` from the start of `offsets`, which must not be below the
    /// archive's start.
    pub async fn locate(
        &self,
        offsets: Range<Offset>,
        isolation: Isolation,
        bytes: u64,
    ) -> Result<ReadPlan> {
        let plan = self.find_chunks(offsets, isolation, bytes).await;
        self.partition.unless_collected(&self.manifest, plan).await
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
        let open_segment = self.partition.open(segment).await?;
        // The first chunk is always read. Later chunks are added while they fit whole.
        let all = &open_segment.index.chunks;
        let first = open_segment.index.chunk_at(offset);
        let mut total = 0;
        let fitting = all[first..].iter().enumerate().take_while(|(nth, chunk)| {
            total += chunk.len;
            *nth == 0 || (total <= bytes && all[first + nth - 1].next_offset < end)
        });
        let chunks = first..first + fitting.count();
        let offsets = offset..open_segment.segment.offsets.end.min(end);
        Ok(ReadPlan::Chunks(Box::new(PlannedChunks { open_segment, chunks, offsets, isolation })))
    }

    /// Carries out a plan. For a gap, or for offsets whose records were compacted, erased or
    /// withheld, it returns no records, and the caller reads on from `next_offset`.
    pub async fn read(&self, plan: &ReadPlan, limit: ReadLimit) -> Result<FetchedBatches> {
        let planned = match plan {
            ReadPlan::End => return Ok(FetchedBatches::default()),
            ReadPlan::Gap(offsets) => return Ok(FetchedBatches::skipping(offsets.clone())),
            ReadPlan::Chunks(planned) if planned.chunks.is_empty() => {
                return Ok(FetchedBatches::skipping(planned.offsets.clone()));
            }
            ReadPlan::Chunks(planned) => planned,
        };
        let OpenSegment { segment, index, .. } = &planned.open_segment;
        let check_transactions_below = match planned.isolation {
            Isolation::ReadUncommitted => Offset::ZERO,
            _ => index.chunks[planned.chunks.end - 1].next_offset,
        };
        let chunk_and_hidden = tokio::try_join!(
            planned.open_segment.chunk(planned.chunks.clone()),
            self.hidden_transactions(segment, index, check_transactions_below)
        );
        let (first, hidden) =
            self.partition.unless_collected(&self.manifest, chunk_and_hidden).await?;
        let mut fetched = planned.select(first, limit)?;
        if planned.isolation != Isolation::ReadUncommitted {
            fetched = planned.apply_isolation(fetched, hidden, limit)?;
        }
        if segment.sealed {
            // A batch can grow when it is opened. So `unseal` may return only the first batches,
            // and the limit is applied again.
            let sealed = fetched.batches()?;
            let unsealed = self.unseal(&sealed).await?;
            if let Some(first_omitted) = sealed.get(unsealed.len()) {
                fetched.next_offset = first_omitted.header.base_offset;
            }
            fetched = fetched.with_batches(unsealed, limit);
        } else if segment.cleaned {
            // Kafka's cleaner leaves a producer's last batch behind as a bare header.
            let batches = fetched.batches()?;
            if batches.iter().any(|batch| batch.header.count == 0) {
                fetched = fetched.with_batches(batches, limit);
            }
        }
        if planned.offsets.start < self.manifest.adopted_at() {
            fetched = fetched.with_epochs_reset_below(self.manifest.adopted_at())?;
        }
        Ok(fetched)
    }

    /// `locate` and `read` in one call. The first batch is returned even if it exceeds `bytes`.
    pub async fn fetch(
        &self,
        offset: Offset,
        isolation: Isolation,
        bytes: u64,
    ) -> Result<FetchedBatches> {
        let plan = self.locate(offset..Offset::MAX, isolation, bytes).await?;
        self.read(&plan, ReadLimit { bytes, at_least_one: true }).await
    }
}

impl PlannedChunks {
    /// Takes the wanted batches from the first chunk, and from later chunks that need no download.
    fn select(&self, first: CachedChunk, limit: ReadLimit) -> Result<FetchedBatches> {
        let later = self.chunks.clone().skip(1).map_while(|at| self.open_segment.ready(at));
        let mut fetched = FetchedBatches::default();
        let mut bytes_left = limit.bytes;
        for (chunk, at) in std::iter::once(first).chain(later).zip(self.chunks.clone()) {
            let hints = SeekHints::new(&chunk.index, &self.offsets, bytes_left);
            let is_first = fetched.records.is_empty();
            let cut =
                chunk.piece.cut(hints, &self.offsets, bytes_left, limit.at_least_one && is_first);
            let SelectedBatches { piece: selected, next_offset, limited } =
                cut.map_err(cache_read_error)?;
            if selected.len() > 0 {
                self.open_segment.note_read(at, self.offsets.start..next_offset);
                bytes_left = bytes_left.saturating_sub(selected.len());
                fetched.next_offset = next_offset;
                fetched.records.push(selected);
            } else if is_first && next_offset == self.offsets.end {
                return Ok(FetchedBatches::skipping(self.offsets.clone()));
            }
            if limited {
                break;
            }
        }
        Ok(fetched)
    }

    /// Lists the aborted transactions, and removes the batches of transactions whose outcome was
    /// lost. Those cannot be listed as aborted: a client would wait for an abort marker, and drop
    /// their producers' later commits.
    fn apply_isolation(
        &self,
        mut fetched: FetchedBatches,
        hidden: HiddenTransactions,
        limit: ReadLimit,
    ) -> Result<FetchedBatches> {
        if !hidden.undecided.is_empty() {
            let mut batches = fetched.batches()?;
            let withheld = batches.extract_if(.., |batch| hidden.is_undecided(&batch.header));
            fetched.withheld = withheld.map(|batch| batch.header.count as u64).sum();
            fetched = fetched.with_batches(batches, ReadLimit { at_least_one: true, ..limit });
        }
        let all = &self.open_segment.index.transactions.aborted;
        let not_yet_ended = &all[all.partition_point(|abort| abort.marker < self.offsets.start)..];
        let aborted =
            not_yet_ended.iter().map(|abort| (abort.producer, abort.first)).chain(hidden.aborted.0);
        fetched.aborted = aborted.filter(|&(_, first)| first < fetched.next_offset).collect();
        // librdkafka takes each producer's entries in order.
        fetched.aborted.sort_unstable_by_key(|&(_, first)| first);
        Ok(fetched)
    }
}
