//! Lets readers pass offsets that are lost.

use std::ops::Range;

use crate::archive::{Change, Manifest, Partition};
use crate::base::{Error, Result};
use crate::format::Offset;

/// What accepting the gaps below an offset would change for readers.
pub struct GapAcceptance {
    before: Offset,
    /// The lost offsets that readers would skip.
    pub missing: Vec<Range<Offset>>,
    /// The topic is compacted, so readers would miss any tombstone in `missing`.
    pub may_skip_tombstones: bool,
    /// Readers now wait below this offset, because a tombstone may be missing already.
    pub missed_tombstones_below: Option<Offset>,
    pub archive_end: Offset,
}

impl GapAcceptance {
    /// Works out the effect of accepting, and changes nothing.
    pub async fn plan(partition: &Partition, before: Offset) -> Result<Self> {
        let manifest = partition.find_manifest().await?.ok_or_else(|| {
            let id = &partition.id;
            Error::refused(format_args!("no sidecar has reached {id}, so it has no gap to accept"))
        })?;
        Ok(Self::of(&manifest, before))
    }

    fn of(manifest: &Manifest, before: Offset) -> Self {
        let missing = manifest.missing_before(before);
        let is_compacted = manifest.broker_compacts || manifest.cleaning.is_some();
        Self {
            before,
            may_skip_tombstones: is_compacted
                && missing.iter().any(|gap| gap.start > manifest.start_offset),
            missing,
            missed_tombstones_below: manifest.unaccepted_missed_tombstones_below(),
            archive_end: manifest.next_offset,
        }
    }

    pub async fn apply(&self, partition: &Partition) -> Result<()> {
        partition.archive.prepare_for_writing().await?;
        partition
            .amend(vec![Change::AcceptGaps { before: self.before }], self.before)
            .await
            .map(drop)
    }
}
