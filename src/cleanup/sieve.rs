//! Compacts one archived segment, batch by batch. The rules are the local cleaner's, with
//! transactions added, and with tombstones timed outside the segment to save a rewrite.

use std::collections::BTreeSet;
use std::ops::Range;

use super::KeyMap;
use super::compaction::sift;
use crate::format::{Batch, BatchHeader, Malformed, Offset, Outcome, ProducerId, Record};

/// Unless it erases something, a rewrite must save one part in this many.
const WORTH_ONE_IN: u64 = 20;

/// What became of a batch's transaction. A batch outside any is committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Committed,
    Aborted,
    /// Its marker was lost, and may yet turn up.
    Undecided,
}

pub struct Sieve<'a> {
    keys: &'a KeyMap,
    /// Where tombstones have been held for long enough.
    expired: &'a [Range<Offset>],
    marked: BTreeSet<ProducerId>,
    /// Producers with a record that stays, since their last marker.
    surviving: BTreeSet<ProducerId>,
    removed_bytes: u64,
    erases: bool,
}

impl<'a> Sieve<'a> {
    pub fn new(keys: &'a KeyMap, expired: &'a [Range<Offset>]) -> Self {
        let (marked, surviving) = Default::default();
        Self { keys, expired, marked, surviving, removed_bytes: 0, erases: false }
    }

    /// Whether the batches so far justify rewriting a segment of this size.
    pub fn is_worthwhile(&self, segment_bytes: u64) -> bool {
        self.erases || self.removed_bytes > segment_bytes / WORTH_ONE_IN
    }

    /// What remains of the next batch.
    pub fn retain(&mut self, batch: &Batch, fate: Fate) -> Result<Option<Batch>, Malformed> {
        let kept = match fate {
            _ if batch.header.base_offset >= self.keys.end => Some(batch.clone()),
            _ if batch.header.has(BatchHeader::CONTROL) => {
                self.needs(batch)?.then(|| batch.clone())
            }
            Fate::Aborted => {
                self.erases = true;
                None
            }
            _ => self.thin(batch, fate)?,
        };
        let kept_len = kept.as_ref().map_or(0, |kept| kept.bytes.len());
        self.removed_bytes += batch.bytes.len().saturating_sub(kept_len) as u64;
        Ok(kept)
    }

    /// A producer's first marker may end a transaction of an earlier segment. An abort stays, or a
    /// restore that has already copied its records would hand them to the next commit.
    fn needs(&mut self, control: &Batch) -> Result<bool, Malformed> {
        let (Some(outcome), producer) = (control.marker()?, control.header.producer_id) else {
            return Ok(true);
        };
        let (first, has_records) = (self.marked.insert(producer), self.surviving.remove(&producer));
        Ok(first || has_records || outcome == Outcome::Abort)
    }

    fn thin(&mut self, batch: &Batch, fate: Fate) -> Result<Option<Batch>, Malformed> {
        let is_expired_tombstone = |record: &Record| {
            record.key.is_some()
                && record.value.is_none()
                && fate == Fate::Committed
                && self.expired.iter().any(|range| range.contains(&record.offset))
        };
        let kept = sift(batch, self.keys, is_expired_tombstone)?;
        self.erases |= kept.erases;
        if batch.header.awaits_marker() && kept.count > 0 {
            self.surviving.insert(batch.header.producer_id);
        }
        match kept.count {
            0 => Ok(None),
            count if count == batch.header.count => Ok(Some(batch.clone())),
            _ => kept.into_batch(batch.header).map(Some),
        }
    }
}
