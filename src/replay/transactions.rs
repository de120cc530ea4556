//! What became of the transactions in a segment. Later segments name those that abort there in the
//! manifest, so none of their indexes is needed.

use std::collections::BTreeMap;

use super::History;
use crate::archive::{Segment, SegmentIndex};
use crate::base::Result;
use crate::cleanup::TransactionOutcome;
use crate::format::{BatchHeader, Offset, OpenTransactions, ProducerId};

/// Transactions of a segment that do not end in it, and do not commit.
#[derive(Default)]
pub(super) struct Hidden {
    pub aborted: OpenTransactions,
    pub undecided: OpenTransactions,
}

impl Hidden {
    pub fn is_undecided(&self, header: &BatchHeader) -> bool {
        header.awaits_marker() && self.undecided.covers(header.producer_id, header.base_offset)
    }
}

pub struct TransactionOutcomes {
    /// The first offset of each transaction that aborts inside, by its producer and marker.
    inside: BTreeMap<(ProducerId, Offset), Offset>,
    hidden: Hidden,
}

impl TransactionOutcomes {
    /// For a batch below the last stable offset.
    pub fn of(&self, header: &BatchHeader) -> TransactionOutcome {
        let (producer, offset) = (header.producer_id, header.base_offset);
        let next_abort = self.inside.range((producer, offset)..(producer, Offset::MAX)).next();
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
        let inside = index
            .transactions
            .aborted
            .iter()
            .map(|abort| ((abort.producer, abort.marker), abort.first));
        Ok(TransactionOutcomes {
            inside: inside.collect(),
            hidden: self.hidden(segment, index, segment.offsets.end).await?,
        })
    }

    /// Covers the segment's batches below `read_end`.
    pub(super) async fn hidden(
        &self,
        segment: &Segment,
        index: &SegmentIndex,
        read_end: Offset,
    ) -> Result<Hidden> {
        let mut hidden = Hidden::default();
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
