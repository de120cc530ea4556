//! Finds the outcomes of a segment's transactions. A later segment's manifest entry names the
//! earlier transactions that abort in it, so no other segment's index is read.

use std::collections::BTreeMap;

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
