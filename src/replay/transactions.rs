//! Finds the outcomes of a segment's transactions. A later segment's manifest entry names the
//! earlier transactions that abort in it, so no other segment's index is read.

use std::collections::BTreeMap;

use futures::TryStreamExt;

use super::History;
use crate::archive::{Segment, SegmentIndex};
use crate::base::Result;
use crate::cleanup::TransactionOutcome;
use crate::format::{BatchHeader, Offset, OpenTransactions, ProducerId};

/// Transactions that are open at a segment's end, and that later abort or lose their marker.
#[derive(Default)]
pub(super) struct HiddenTransactions {
    pub aborted: OpenTransactions,
    pub undecided: OpenTransactions,
}

impl HiddenTransactions {
    pub fn is_undecided(&self, header: &BatchHeader) -> bool {
        header.awaits_marker() && self.undecided.covers(header.producer_id, header.base_offset)
    }
}

/// Tells whether each batch of one segment was committed.
pub struct TransactionOutcomes {
    /// The first offset of each transaction that aborts within the segment, by its producer and the
    /// offset of its marker.
    aborted_within: BTreeMap<(ProducerId, Offset), Offset>,
    hidden: HiddenTransactions,
}

impl TransactionOutcomes {
    /// The outcome of a batch's transaction. The batch must be below the last stable offset.
    pub fn of(&self, header: &BatchHeader) -> TransactionOutcome {
        let producer = header.producer_id;
        let offset = header.base_offset;
        let next_abort =
            self.aborted_within.range((producer, offset)..(producer, Offset::MAX)).next();
        match next_abort {
            _ if !header.awaits_marker() => TransactionOutcome::Committed,
            Some((_, &first)) if first <= offset => TransactionOutcome::Aborted,
            _ if self.hidden.is_undecided(header) => TransactionOutcome::Undecided,
            _ if self.hidden.aborted.covers(producer, offset) => TransactionOutcome::Aborted,
            _ => TransactionOutcome::Committed,
        }
    }
}

/// What a segment shows of its transactions, up to some offset.
struct FollowedTransactions {
    open: OpenTransactions,
    /// If one is open throughout, `Err` has the earlier offset to search from.
    last_without_open: Result<Offset, Offset>,
}

impl History {
    pub async fn transaction_outcomes(
        &self,
        segment: &Segment,
        index: &SegmentIndex,
    ) -> Result<TransactionOutcomes> {
        let aborted_within = index
            .transactions
            .aborted
            .iter()
            .map(|abort| ((abort.producer, abort.marker), abort.first));
        Ok(TransactionOutcomes {
            aborted_within: aborted_within.collect(),
            hidden: self.hidden_transactions(segment, index, segment.offsets.end).await?,
        })
    }

    /// The transactions that are open at `offset`, which is the start of a batch or the archive's end.
    pub async fn open_at(&self, offset: Offset) -> Result<OpenTransactions> {
        match offset == self.manifest.next_offset {
            true => Ok(self.manifest.open_transactions.clone()),
            false => Ok(self.follow_transactions(offset).await?.open),
        }
    }

    /// The last offset, up to `offset`, at which a batch starts and no transaction is open. It is not
    /// below `floor`.
    pub async fn last_without_open(&self, mut offset: Offset, floor: Offset) -> Result<Offset> {
        while floor < offset && offset < self.manifest.next_offset {
            match self.follow_transactions(offset).await?.last_without_open {
                Ok(found) => return Ok(found.max(floor)),
                Err(earlier) => offset = earlier,
            }
        }
        Ok(offset.max(floor))
    }

    /// Reads the segment that holds `offset`, up to there.
    async fn follow_transactions(&self, offset: Offset) -> Result<FollowedTransactions> {
        let Self { partition, manifest, .. } = self;
        let mut open = OpenTransactions::default();
        let Some(segment) = partition.segment_at(&manifest.entries, offset).await? else {
            return Ok(FollowedTransactions { open, last_without_open: Ok(offset) });
        };
        let start = segment.offsets.start;
        let index = partition.index(&segment).await?;
        if let Some(since) = segment.open_since {
            open = partition.open_after(&manifest.entries, since..start).await?;
            open.take(|producer| segment.undecided.0.contains_key(&producer));
        }
        if open.is_empty() && index.transactions.entries() == 0 {
            return Ok(FollowedTransactions { open, last_without_open: Ok(offset) });
        }
        let mut last_without_open = open.earliest().map_or(Ok(start), Err);
        let mut chunks = partition.scan_batches(&segment, &index, start..offset);
        while let Some(batches) = chunks.try_next().await? {
            for batch in batches {
                let marker =
                    batch.marker().map_err(|cause| partition.unreadable(&segment, cause))?;
                open.follow(&batch, marker);
                if open.is_empty() {
                    last_without_open = Ok(batch.header.next_offset());
                }
            }
        }
        Ok(FollowedTransactions { open, last_without_open })
    }

    /// Finds the hidden transactions that affect the segment's batches below `read_end`.
    pub(super) async fn hidden_transactions(
        &self,
        segment: &Segment,
        index: &SegmentIndex,
        read_end: Offset,
    ) -> Result<HiddenTransactions> {
        let mut hidden = HiddenTransactions::default();
        if index.transactions.open.earliest().is_none_or(|first| first >= read_end) {
            return Ok(hidden);
        }
        hidden.aborted.merge(&self.aborted_later);
        hidden.undecided.merge(&self.manifest.abandoned_transactions);
        let end = segment.offsets.end;
        let mut walk = self.partition.walk(&self.manifest.entries, |extent| {
            extent.offsets.end > end && extent.hides_from.is_some_and(|from| from < read_end)
        });
        while let Some(later) = walk.next().await? {
            hidden.aborted.merge(&later.aborted);
            hidden.undecided.merge(&later.undecided);
        }
        for gap in self.manifest.gaps.iter().filter(|gap| gap.offsets.start >= end) {
            hidden.undecided.merge(&gap.undecided);
        }
        Ok(hidden)
    }
}
