//! Topics that a broker both compacts and expires. Its cleaner removes a tombstone once no older
//! value is left in its own log, and knows nothing of the values in the archive.
//!
//! So a reader of those values is served from the archive right up to the archive's end, because
//! the archive still has the tombstones. This is safe only if the archive has missed no tombstone,
//! and the cleaner has not worked beyond the archive's end. Otherwise readers get the broker's log
//! alone, which is what they would get without Frostline. That no longer holds once records were
//! evicted, so the readers of such a partition wait instead.

use std::time::Duration;

use kafka_protocol::ResponseError;
use tokio::time::Instant;

use super::markers::SEARCH_STEP_BYTES;
use super::{HotCleaner, HotTier, OnGap, TieredStorage};
use crate::archive::{Manifest, PartitionId};
use crate::base::{LruMap, Result};
use crate::format::{Batch, BatchHeader, Offset};
use crate::replay::Isolation;

/// A healthy sidecar uploads a closed segment within this time, even if the cleaner came first.
const MAX_UPLOAD_WAIT: Duration = Duration::from_secs(20);
/// The result of a scan stays valid for this many times as long as the scan took, which bounds the
/// cost of scanning.
const SCAN_VALIDITY_FACTOR: u32 = 100;
/// No cleaner with a usual `delete.retention.ms` has removed a tombstone this young.
const MIN_REMOVED_TOMBSTONE_AGE: Duration = Duration::from_secs(15 * 60);

/// Whether the archive's older records may be shown together with the hot tier's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TombstoneStatus {
    /// As far as anything shows, the hot tier removes none.
    Kept,
    /// The hot tier may lack some, and the archive has them.
    Archived,
    /// The hot tier is still being scanned.
    Checking,
    /// The archive lacks some offsets, which a sidecar may be about to upload.
    AwaitingUpload,
    /// The archive may have missed a tombstone, so readers get the hot tier's log alone.
    Missed,
    /// Like `AwaitingUpload`, but for too long to hold up readers of the hot tier. The archive has
    /// evicted records, so it cannot be hidden.
    Overdue,
}

/// The checks so far, by partition and by the archive's end and generation.
pub(super) struct CleaningChecks(LruMap<(PartitionId, Offset, u64), CleaningCheck>);

impl Default for CleaningChecks {
    fn default() -> Self {
        Self(LruMap::new(100_000))
    }
}

/// The state of a check for whether the cleaner has worked beyond the archive's end.
#[derive(Clone, Copy)]
enum CleaningCheck {
    Scanning(ScanProgress),
    /// A read from the hot tier failed. The next reader starts the scan again.
    Interrupted,
    /// This client may not read the topic, so it gets no records anyway. Never cached, so that it
    /// does not disturb another client's scan.
    Denied,
    /// The scan found no sign of the cleaner.
    Uncleaned {
        valid_until: Instant,
    },
    /// The archive lacks offsets that the cleaner has reached or the hot tier has deleted.
    Incomplete {
        since: Instant,
    },
}

/// The progress of a scan of the hot tier.
#[derive(Clone, Copy)]
struct ScanProgress {
    at: Offset,
    until: Offset,
    spent: Duration,
}

/// What is known of one reader that wants a partition's history.
pub(super) struct ReaderContext<'a> {
    pub id: &'a PartitionId,
    pub hot_start: Offset,
    /// Whether the reader has already received archived values, so that it is too late to hide
    /// them.
    pub replaying: bool,
    /// Whether the hot tier's answer to this fetch showed signs of compaction.
    pub saw_cleaning: bool,
    pub deadline: Instant,
}

/// Whether these batches, which were read from `offset`, show signs of compaction.
pub fn shows_cleaning(batches: &[Batch], mut offset: Offset) -> bool {
    batches.iter().any(|Batch { header, .. }| {
        let follows = header.base_offset <= std::mem::replace(&mut offset, header.next_offset());
        let whole = i64::from(header.count) == header.next_offset() - header.base_offset;
        !follows || !whole || header.has(BatchHeader::DELETE_HORIZON)
    })
}

impl TieredStorage {
    /// Decides whether this reader may be served from an archive that starts before the hot tier.
    pub(super) async fn tombstones(
        &self,
        manifest: &Manifest,
        context: ReaderContext<'_>,
        hot: &mut dyn HotTier,
    ) -> Result<TombstoneStatus> {
        let may_lack_tombstones = manifest.may_lack_tombstones();
        let cleaner = match hot.cleaner(context.id).await? {
            HotCleaner::Own => return Ok(TombstoneStatus::Kept),
            _ if manifest.broker_compacts => HotCleaner::RemovesTombstones,
            HotCleaner::KeepsTombstones => return Ok(TombstoneStatus::Kept),
            _ if may_lack_tombstones || context.saw_cleaning => HotCleaner::RemovesTombstones,
            cleaner => cleaner,
        };
        let compacts = cleaner == HotCleaner::RemovesTombstones;
        let if_complete = if compacts { TombstoneStatus::Archived } else { TombstoneStatus::Kept };
        if context.replaying {
            return Ok(if_complete);
        }
        let skips_gaps = self.settings.on_gap == OnGap::Skip && !manifest.gaps.is_empty();
        if may_lack_tombstones || (compacts && (skips_gaps || !manifest.accepted_gaps.is_empty())) {
            if manifest.has_evicted_records() {
                // The tier boundary stops the reader at whatever an operator has not accepted.
                return Ok(if_complete);
            }
            return Ok(self.report_missed(manifest, context.id));
        }
        let lacks_offsets = !manifest.gaps.is_empty() || manifest.next_offset < context.hot_start;
        if lacks_offsets && !compacts {
            // The reader will stop at whatever is missing.
            return Ok(if_complete);
        }

        let key = (context.id.clone(), manifest.next_offset, manifest.generation);
        let mut check = match self.cleaning_checks.0.get(&key) {
            Some(check @ CleaningCheck::Incomplete { .. }) => check,
            _ if lacks_offsets => CleaningCheck::Incomplete { since: Instant::now() },
            Some(CleaningCheck::Uncleaned { valid_until }) if Instant::now() < valid_until => {
                return Ok(if_complete);
            }
            Some(check @ CleaningCheck::Scanning(_)) => check,
            _ => CleaningCheck::Scanning(ScanProgress {
                at: manifest.next_offset,
                until: Offset::MAX,
                spent: Duration::ZERO,
            }),
        };
        while let CleaningCheck::Scanning(scan) = check {
            check = self.scan_once(scan, &context, compacts, hot).await?;
            if Instant::now() >= context.deadline {
                break;
            }
        }
        if !matches!(check, CleaningCheck::Denied) {
            self.cleaning_checks.0.insert(key, check);
        }
        Ok(match check {
            CleaningCheck::Scanning(_) | CleaningCheck::Interrupted => TombstoneStatus::Checking,
            CleaningCheck::Uncleaned { .. } | CleaningCheck::Denied => if_complete,
            CleaningCheck::Incomplete { since } if since.elapsed() < MAX_UPLOAD_WAIT => {
                TombstoneStatus::AwaitingUpload
            }
            CleaningCheck::Incomplete { .. } if manifest.has_evicted_records() => {
                self.report_overdue(manifest, context.id)
            }
            CleaningCheck::Incomplete { .. } => self.report_missed(manifest, context.id),
        })
    }

    /// Looks for signs of compaction in the next batches beyond the archive's end.
    async fn scan_once(
        &self,
        ScanProgress { at, until, spent }: ScanProgress,
        context: &ReaderContext<'_>,
        compacts: bool,
        hot: &mut dyn HotTier,
    ) -> Result<CleaningCheck> {
        let began = Instant::now();
        let mut read =
            async |at, bytes| hot.read(context.id, at, Isolation::ReadUncommitted, bytes).await;
        let found = match read(at, SEARCH_STEP_BYTES).await? {
            Ok(found) => found,
            Err(ResponseError::TopicAuthorizationFailed) => return Ok(CleaningCheck::Denied),
            // The hot tier's start is still readable, so the offset is past its end: the hot tier
            // is behind the archive.
            Err(ResponseError::OffsetOutOfRange) if read(context.hot_start, 1).await?.is_ok() => {
                return Ok(CleaningCheck::Uncleaned { valid_until: began });
            }
            Err(_) => return Ok(CleaningCheck::Interrupted),
        };
        let batches = found.fetched.whole_batches();
        let until = until.min(found.high_watermark);
        let spent = spent + began.elapsed();
        let last = batches.last().map(|last| last.header);
        // Unless the topic is known to be compacted, stop at recent records. A full scan would slow
        // every replay of every topic.
        let now = self.catalog.archive.system.now();
        let is_recent = !compacts
            && last.is_some_and(|last| now.since(last.max_timestamp) < MIN_REMOVED_TOMBSTONE_AGE);
        Ok(match last.map(|last| last.next_offset()) {
            _ if shows_cleaning(&batches, at) => {
                CleaningCheck::Incomplete { since: Instant::now() }
            }
            None if at < until => CleaningCheck::Incomplete { since: Instant::now() },
            Some(at) if at < until && !is_recent => {
                CleaningCheck::Scanning(ScanProgress { at, until, spent })
            }
            _ => CleaningCheck::Uncleaned {
                valid_until: Instant::now() + spent * SCAN_VALIDITY_FACTOR,
            },
        })
    }

    fn report_overdue(&self, manifest: &Manifest, id: &PartitionId) -> TombstoneStatus {
        let message = "the broker compacts it, and the archive lacks offsets that may hold \
                       tombstones, so consumers of its evicted records wait; check that its \
                       sidecar is running, or see `frostline verify`";
        self.problems.report(id, Some(manifest.revision), message);
        TombstoneStatus::Overdue
    }

    fn report_missed(&self, manifest: &Manifest, id: &PartitionId) -> TombstoneStatus {
        let message = "the broker compacts it, and the archive may have missed a tombstone, so \
                       consumers get the broker's log alone; check that its sidecar is running, \
                       or see `frostline verify`";
        self.problems.report(id, Some(manifest.revision), message);
        TombstoneStatus::Missed
    }
}
