//! The log cleaner, for the embedded log and for the bucket. It takes a segment's batches in order,
//! and keeps each key's latest committed record. Offsets and order never change.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use super::KeyMap;
use super::key_map::KeyStatus;
use crate::base::Timestamp;
use crate::format::{
    Batch, BatchBuilder, BatchHeader, BlockingLease, Malformed, MarkerType, Offset, ProducerId,
    Record, Records,
};

/// Unless it erases data, a rewrite must save more than the segment's size divided by this.
const MIN_SAVING_DIVISOR: u64 = 20;

/// How a batch's transaction ended. A batch that is not transactional counts as committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionOutcome {
    Committed,
    Aborted,
    /// The transaction's marker is missing, and may still be recovered.
    Undecided,
}

/// Where the segment is. The tiers differ in how they time a tombstone's retention, and in whether
/// they keep records without a key.
#[derive(Clone, Copy)]
pub enum Tier<'a> {
    /// As on a broker: the first pass over a tombstone stamps its batch with a delete horizon, and a
    /// pass after that time removes it. Records without a key are removed. With no
    /// `delete_retention`, every tombstone stays.
    Local { delete_retention: Option<Duration>, now: Timestamp },
    /// The manifest tracks when tombstones expire, because stamping a batch would mean uploading
    /// its segment again. Records without a key stay, since the topic may not always have been
    /// compacted.
    Bucket { expired_tombstones: &'a [Range<Offset>] },
}

impl Tier<'_> {
    /// Whether to remove a record even though no later record has its key.
    fn removes(self, batch: &BatchHeader, record: &Record, outcome: TransactionOutcome) -> bool {
        let is_expired = || match self {
            Self::Local { delete_retention, now } => {
                delete_retention.is_some()
                    && batch.has(BatchHeader::DELETE_HORIZON)
                    && batch.base_timestamp <= now
            }
            Self::Bucket { expired_tombstones } => {
                expired_tombstones.iter().any(|range| range.contains(&record.offset))
            }
        };
        match record.key {
            None => matches!(self, Self::Local { .. }),
            Some(_) => {
                record.value.is_none() && outcome == TransactionOutcome::Committed && is_expired()
            }
        }
    }

    /// The header for what remains of a batch. In the local tier, sets the delete horizon if a
    /// tombstone remains that can expire, and otherwise clears its flag.
    fn with_delete_horizon(self, mut header: BatchHeader, has_tombstone: bool) -> BatchHeader {
        if let Self::Local { delete_retention, now } = self
            && header.has(BatchHeader::DELETE_HORIZON)
                != (has_tombstone && delete_retention.is_some())
        {
            header.attributes ^= BatchHeader::DELETE_HORIZON;
            header.base_timestamp = now + delete_retention.unwrap_or_default();
        }
        header
    }
}

/// Filters one segment's batches, and counts what that removes.
pub struct SegmentCleaner<'a> {
    keys: &'a KeyMap,
    tier: Tier<'a>,
    /// Producers that have had a marker in this segment.
    producers_with_marker: BTreeSet<ProducerId>,
    /// Producers that have had a transactional record kept since their last marker.
    producers_with_records: BTreeSet<ProducerId>,
    removed_bytes: u64,
    /// Whether a record was removed for any reason but a newer value, such as an abort or a delete.
    erases_data: bool,
}

impl<'a> SegmentCleaner<'a> {
    pub fn new(keys: &'a KeyMap, tier: Tier<'a>) -> Self {
        Self {
            keys,
            tier,
            producers_with_marker: BTreeSet::new(),
            producers_with_records: BTreeSet::new(),
            removed_bytes: 0,
            erases_data: false,
        }
    }

    /// Whether the batches so far justify rewriting a segment of this size.
    pub fn is_worthwhile(&self, segment_bytes: u64) -> bool {
        self.erases_data || self.removed_bytes > segment_bytes / MIN_SAVING_DIVISOR
    }

    /// What remains of the next batch, or `None` if the whole batch is removed.
    pub fn retain(
        &mut self,
        batch: &Batch,
        outcome: TransactionOutcome,
    ) -> Result<Option<Batch>, Malformed> {
        let kept = match outcome {
            _ if batch.header.base_offset >= self.keys.end => Some(batch.clone()),
            _ if batch.header.has(BatchHeader::CONTROL) => {
                self.needs_marker(batch)?.then(|| batch.clone())
            }
            TransactionOutcome::Aborted => {
                self.erases_data = true;
                None
            }
            _ => self.clean_records(batch, outcome)?,
        };
        let kept_len = kept.as_ref().map_or(0, |kept| kept.bytes.len());
        self.removed_bytes += batch.bytes.len().saturating_sub(kept_len) as u64;
        Ok(kept)
    }

    /// Whether to keep a control batch. A producer's first marker stays, because it may end a
    /// transaction of an earlier segment. So does a marker whose transaction still has records. An
    /// abort always stays: a restore may already have copied its records, and the producer's next
    /// commit would then commit them.
    fn needs_marker(&mut self, control: &Batch) -> Result<bool, Malformed> {
        let Some(outcome) = control.marker()? else { return Ok(true) };
        let producer = control.header.producer_id;
        let is_first = self.producers_with_marker.insert(producer);
        let has_records = self.producers_with_records.remove(&producer);
        Ok(is_first || has_records || outcome == MarkerType::Abort)
    }

    fn clean_records(
        &mut self,
        batch: &Batch,
        outcome: TransactionOutcome,
    ) -> Result<Option<Batch>, Malformed> {
        let kept = select_records(batch, self.keys, |record| {
            self.tier.removes(&batch.header, record, outcome)
        })?;
        self.erases_data |= kept.erases_data;
        if batch.header.awaits_marker() && kept.count > 0 {
            self.producers_with_records.insert(batch.header.producer_id);
        }
        let header = self.tier.with_delete_horizon(batch.header, kept.has_tombstone);
        match kept.count {
            0 => Ok(None),
            count if count == header.count && header.attributes == batch.header.attributes => {
                Ok(Some(batch.clone()))
            }
            _ => kept.into_batch(header).map(Some),
        }
    }
}

/// Which records of one batch are kept. A batch can have tens of millions, so they are not held in
/// memory, but parsed again if the batch must be rewritten.
struct KeptRecords {
    count: i32,
    has_tombstone: bool,
    /// Whether a record was removed for any reason but a newer value.
    erases_data: bool,
    records: Records,
    /// For each of `records`, whether it is kept.
    stays: Vec<bool>,
    _lease: Option<BlockingLease<'static>>,
}

impl KeptRecords {
    fn into_batch(self, header: BatchHeader) -> Result<Batch, Malformed> {
        let mut builder = BatchBuilder::new(header)?;
        for (record, _) in self.records.zip(self.stays).filter(|&(_, stays)| stays) {
            builder.push(&record?)?;
        }
        builder.finish()
    }
}

/// Keeps the records that are the latest of their key, except those that `should_remove` picks.
fn select_records(
    batch: &Batch,
    keys: &KeyMap,
    should_remove: impl Fn(&Record) -> bool,
) -> Result<KeptRecords, Malformed> {
    let (mut records, _lease) = batch.records_within_budget()?;
    let mut kept = KeptRecords {
        count: 0,
        has_tombstone: false,
        erases_data: false,
        records: records.clone(),
        stays: Vec::new(),
        _lease,
    };
    while let run = records.next_run()?
        && !run.is_empty()
    {
        for (status, record) in keys.statuses(&run).into_iter().zip(&run) {
            let stays = status == KeyStatus::Latest && !should_remove(record);
            kept.stays.push(stays);
            kept.count += i32::from(stays);
            kept.has_tombstone |= stays && record.value.is_none();
            kept.erases_data |= !stays && status != KeyStatus::Outdated;
        }
    }
    Ok(kept)
}
