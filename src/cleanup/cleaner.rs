//! The log cleaner of both tiers. It takes a segment's batches in order, and keeps each key's latest
//! committed record. Offsets and order never change.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use super::KeyMap;
use super::key_map::Standing;
use crate::base::Timestamp;
use crate::format::{
    Batch, BatchBuilder, BatchHeader, BlockingLease, Malformed, MarkerType, Offset, ProducerId,
    Record, Records,
};

/// Unless it erases something, a rewrite must save one part in this many.
const WORTH_ONE_IN: u64 = 20;

/// What became of a batch's transaction. A batch outside any is committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionOutcome {
    Committed,
    Aborted,
    /// Its marker was lost, and may yet turn up.
    Undecided,
}

/// The tiers differ in how they time a tombstone's retention, and in what a record without a key is.
#[derive(Clone, Copy)]
pub enum Tier<'a> {
    /// As on a broker: the first pass over a tombstone stamps its batch with a delete horizon, and a
    /// pass after that time removes it. Records without a key are removed. With no
    /// `delete_retention`, every tombstone stays.
    Local { delete_retention: Option<Duration>, now: Timestamp },
    /// The manifest times tombstones, because stamping a batch would mean uploading its segment
    /// again. Records without a key stay, since the topic may once have kept every record.
    Bucket { expired_tombstones: &'a [Range<Offset>] },
}

impl Tier<'_> {
    /// Whether a record goes although no later record has its key.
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

    /// The header for what remains of a batch.
    fn stamp(self, mut header: BatchHeader, has_tombstone: bool) -> BatchHeader {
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

pub struct SegmentCleaner<'a> {
    keys: &'a KeyMap,
    tier: Tier<'a>,
    /// Producers that have had a marker in this segment.
    marked: BTreeSet<ProducerId>,
    /// Producers with a record that stays, since their last marker.
    surviving: BTreeSet<ProducerId>,
    removed_bytes: u64,
    erases: bool,
}

impl<'a> SegmentCleaner<'a> {
    pub fn new(keys: &'a KeyMap, tier: Tier<'a>) -> Self {
        Self {
            keys,
            tier,
            marked: BTreeSet::new(),
            surviving: BTreeSet::new(),
            removed_bytes: 0,
            erases: false,
        }
    }

    /// Whether the batches so far justify rewriting a segment of this size.
    pub fn is_worthwhile(&self, segment_bytes: u64) -> bool {
        self.erases || self.removed_bytes > segment_bytes / WORTH_ONE_IN
    }

    /// What remains of the next batch.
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
                self.erases = true;
                None
            }
            _ => self.clean_records(batch, outcome)?,
        };
        let kept_len = kept.as_ref().map_or(0, |kept| kept.bytes.len());
        self.removed_bytes += batch.bytes.len().saturating_sub(kept_len) as u64;
        Ok(kept)
    }

    /// A producer's first marker may end a transaction of an earlier segment. An abort stays, or a
    /// restore that has already copied its records would hand them to the next commit.
    fn needs_marker(&mut self, control: &Batch) -> Result<bool, Malformed> {
        let (Some(outcome), producer) = (control.marker()?, control.header.producer_id) else {
            return Ok(true);
        };
        let (first, has_records) = (self.marked.insert(producer), self.surviving.remove(&producer));
        Ok(first || has_records || outcome == MarkerType::Abort)
    }

    fn clean_records(
        &mut self,
        batch: &Batch,
        outcome: TransactionOutcome,
    ) -> Result<Option<Batch>, Malformed> {
        let kept = select_records(batch, self.keys, |record| {
            self.tier.removes(&batch.header, record, outcome)
        })?;
        self.erases |= kept.erases;
        if batch.header.awaits_marker() && kept.count > 0 {
            self.surviving.insert(batch.header.producer_id);
        }
        let header = self.tier.stamp(batch.header, kept.has_tombstone);
        match kept.count {
            0 => Ok(None),
            count if count == header.count && header.attributes == batch.header.attributes => {
                Ok(Some(batch.clone()))
            }
            _ => kept.into_batch(header).map(Some),
        }
    }
}

/// The records of one batch that stay. They are parsed again if the batch must be rewritten, as
/// a batch can have tens of millions.
struct Kept {
    count: i32,
    has_tombstone: bool,
    /// Whether a record was left out for another reason than a newer value.
    erases: bool,
    records: Records,
    stays: Vec<bool>,
    _lease: Option<BlockingLease<'static>>,
}

impl Kept {
    fn into_batch(self, header: BatchHeader) -> Result<Batch, Malformed> {
        let mut builder = BatchBuilder::new(header)?;
        for (record, _) in self.records.zip(self.stays).filter(|&(_, stays)| stays) {
            builder.push(&record?)?;
        }
        builder.finish()
    }
}

/// Keeps the records that are the latest of their key, unless they are to be `dropped`.
fn select_records(
    batch: &Batch,
    keys: &KeyMap,
    dropped: impl Fn(&Record) -> bool,
) -> Result<Kept, Malformed> {
    let (mut records, _lease) = batch.records_in_turn()?;
    let mut kept = Kept {
        count: 0,
        has_tombstone: false,
        erases: false,
        records: records.clone(),
        stays: Vec::new(),
        _lease,
    };
    while let run = records.next_run()?
        && !run.is_empty()
    {
        for (standing, record) in keys.standings(&run).into_iter().zip(&run) {
            let stays = standing == Standing::Latest && !dropped(record);
            kept.stays.push(stays);
            kept.count += i32::from(stays);
            kept.has_tombstone |= stays && record.value.is_none();
            kept.erases |= !stays && standing != Standing::Outdated;
        }
    }
    Ok(kept)
}
