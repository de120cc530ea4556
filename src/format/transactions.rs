//! Which transactions are open and which were aborted, worked out from batches alone.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Batch, Malformed, Offset, ProducerId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MarkerType {
    Abort,
    Commit,
}

/// An aborted transaction, with the offsets of its first batch and of its abort marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aborted {
    pub producer: ProducerId,
    pub first: Offset,
    pub marker: Offset,
}

/// Transactions, each as its producer and first offset. A producer has one open at a time.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenTransactions(pub BTreeMap<ProducerId, Offset>);

impl OpenTransactions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn earliest(&self) -> Option<Offset> {
        self.0.values().min().copied()
    }

    /// Whether `producer` has an open transaction that began at or before `offset`.
    pub fn covers(&self, producer: ProducerId, offset: Offset) -> bool {
        self.0.get(&producer).is_some_and(|&first| first <= offset)
    }

    /// Adds the transactions of `other`. If both have the same producer, the earlier start wins.
    pub fn merge(&mut self, other: &Self) {
        for (&producer, &first) in &other.0 {
            let known = self.0.entry(producer).or_insert(first);
            *known = first.min(*known);
        }
    }

    /// Removes and returns the transactions of the producers for which `ends` is true.
    pub fn take(&mut self, mut ends: impl FnMut(ProducerId) -> bool) -> Self {
        Self(self.0.extract_if(.., |&producer, _| ends(producer)).collect())
    }

    /// Removes the transactions that a marker in `run`, the next batches of the log, ends. Returns
    /// those that were aborted.
    pub fn close(&mut self, run: &TransactionSummary) -> Self {
        let outcome = |producer| run.first_markers.get(&producer).map(|&(_, outcome)| outcome);
        self.take(|producer| outcome(producer) == Some(MarkerType::Commit));
        self.take(|producer| outcome(producer) == Some(MarkerType::Abort))
    }

    /// Applies the next batch of the log, and returns the transaction that it aborts, if any.
    /// `marker` is the result of `batch.marker()`.
    pub fn follow(&mut self, batch: &Batch, marker: Option<MarkerType>) -> Option<Aborted> {
        let producer = batch.header.producer_id;
        let offset = batch.header.base_offset;
        if batch.header.awaits_marker() {
            self.0.entry(producer).or_insert(offset);
        }
        let first = marker.and_then(|_| self.0.remove(&producer))?;
        (marker == Some(MarkerType::Abort)).then_some(Aborted { producer, first, marker: offset })
    }
}

/// What a run of batches says about transactions, whatever came before it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TransactionSummary {
    /// Each producer's first marker, which ends any transaction it had open before the run.
    pub first_markers: BTreeMap<ProducerId, (Offset, MarkerType)>,
    /// In marker order. `first` is the first offset within the run.
    pub aborted: Vec<Aborted>,
    /// The transactions that are still open at the end of the run.
    pub open: OpenTransactions,
}

impl TransactionSummary {
    pub fn append(&mut self, batch: &Batch) -> Result<(), Malformed> {
        let marker = batch.marker()?;
        if let Some(outcome) = marker {
            let found = (batch.header.base_offset, outcome);
            self.first_markers.entry(batch.header.producer_id).or_insert(found);
        }
        self.aborted.extend(self.open.follow(batch, marker));
        Ok(())
    }

    /// How many markers and transactions the summary holds.
    pub fn entries(&self) -> usize {
        self.first_markers.len() + self.aborted.len() + self.open.0.len()
    }
}
