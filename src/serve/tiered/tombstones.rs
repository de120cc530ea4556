//! Topics that a broker both compacts and expires. Its cleaner removes a tombstone once no older
//! value is left in its own log, and knows nothing of the values in the archive.
//!
//! So a reader of those values stays in the archive to its very end, where the tombstones still
//! are. That is enough only if the archive has every tombstone up to there, and the cleaner has not
//! been past there. Otherwise readers get the broker's log alone.

use std::time::Duration;

use kafka_protocol::ResponseError;
use tokio::time::Instant;

use super::markers::SEARCH_STEP_BYTES;
use super::{Cleaner, HotTier, OnGap, Tiers};
use crate::archive::{Manifest, PartitionId};
use crate::base::{LruMap, Result};
use crate::format::{Batch, BatchHeader, Offset};
use crate::replay::Isolation;

/// A healthy sidecar uploads a closed segment within this time, even if the cleaner came first.
const UPLOAD_PATIENCE: Duration = Duration::from_secs(20);
/// A scan of the hot tier holds for this many times as long as it took, which bounds its cost.
const SCAN_HOLDS_FOR: u32 = 100;
/// No cleaner with a usual `delete.retention.ms` has removed a tombstone this young.
const YOUNG: Duration = Duration::from_secs(15 * 60);

/// Whether the archive's older records may be shown together with the hot tier's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tombstones {
    /// As far as anything shows, the hot tier removes none.
    Kept,
    /// The hot tier may lack some, and the archive has them.
    Archived,
    /// The hot tier is still being scanned.
    Checking,
    /// The archive lacks some offsets, which a sidecar may be about to upload.
    Expected,
    Missed,
}

/// By partition, and by the archive's end and generation.
pub(super) struct Checks(LruMap<(PartitionId, Offset, u64), Check>);

impl Default for Checks {
    fn default() -> Self {
        Self(LruMap::new(100_000))
    }
}

#[derive(Clone, Copy)]
enum Check {
    Scanning(Scan),
    /// The next reader starts again.
    Interrupted,
    /// A client that may not read cannot be misled. It must not disturb another's scan.
    Denied,
    Uncleaned {
        holds_until: Instant,
    },
    Incomplete {
        since: Instant,
    },
}

#[derive(Clone, Copy)]
struct Scan {
    at: Offset,
    until: Offset,
    spent: Duration,
}

/// What is known of one reader that wants a partition's history.
pub(super) struct Visitor<'a> {
    pub id: &'a PartitionId,
    pub hot_start: Offset,
    /// It already holds archived values, so it is too late to hide them.
    pub replaying: bool,
    pub saw_cleaning: bool,
    pub deadline: Instant,
}

/// Whether a cleaner has been over these batches, which were read from `offset`.
pub fn shows_cleaning(batches: &[Batch], mut offset: Offset) -> bool {
    batches.iter().any(|Batch { header, .. }| {
        let follows = header.base_offset <= std::mem::replace(&mut offset, header.next_offset());
        let whole = i64::from(header.count) == header.next_offset() - header.base_offset;
        !follows || !whole || header.has(BatchHeader::DELETE_HORIZON)
    })
}

impl Tiers {
    /// For an archive that starts before the hot tier.
    pub(super) async fn tombstones(
        &self,
        manifest: &Manifest,
        visitor: Visitor<'_>,
        hot: &mut dyn HotTier,
    ) -> Result<Tombstones> {
        let doubted = manifest.may_lack_tombstones();
        let cleaner = match hot.cleaner(visitor.id).await? {
            Cleaner::Own => return Ok(Tombstones::Kept),
            _ if manifest.broker_compacts => Cleaner::RemovesTombstones,
            Cleaner::KeepsTombstones => return Ok(Tombstones::Kept),
            _ if doubted || visitor.saw_cleaning => Cleaner::RemovesTombstones,
            cleaner => cleaner,
        };
        let compacts = cleaner == Cleaner::RemovesTombstones;
        let sound = if compacts { Tombstones::Archived } else { Tombstones::Kept };
        if visitor.replaying {
            return Ok(sound);
        }
        let skips = self.settings.on_gap == OnGap::Skip && !manifest.gaps.is_empty();
        if doubted || (compacts && (skips || !manifest.accepted_gaps.is_empty())) {
            return Ok(self.missed(manifest, visitor.id));
        }
        let broken = !manifest.gaps.is_empty() || manifest.next_offset < visitor.hot_start;
        if broken && !compacts {
            // The reader will stop at whatever is missing.
            return Ok(sound);
        }

        let key = (visitor.id.clone(), manifest.next_offset, manifest.generation);
        let mut check = match self.cleaning.0.get(&key) {
            Some(check @ Check::Incomplete { .. }) => check,
            _ if broken => Check::Incomplete { since: Instant::now() },
            Some(Check::Uncleaned { holds_until }) if Instant::now() < holds_until => {
                return Ok(sound);
            }
            Some(check @ Check::Scanning(_)) => check,
            _ => Check::Scanning(Scan {
                at: manifest.next_offset,
                until: Offset::MAX,
                spent: Duration::ZERO,
            }),
        };
        while let Check::Scanning(scan) = check {
            check = self.scan_once(scan, &visitor, compacts, hot).await?;
            if Instant::now() >= visitor.deadline {
                break;
            }
        }
        if !matches!(check, Check::Denied) {
            self.cleaning.0.insert(key, check);
        }
        Ok(match check {
            Check::Scanning(_) | Check::Interrupted => Tombstones::Checking,
            Check::Uncleaned { .. } | Check::Denied => sound,
            Check::Incomplete { since } if since.elapsed() < UPLOAD_PATIENCE => {
                Tombstones::Expected
            }
            Check::Incomplete { .. } => self.missed(manifest, visitor.id),
        })
    }

    /// Looks for the cleaner's work in the next part of what only the hot tier has.
    async fn scan_once(
        &self,
        Scan { at, until, spent }: Scan,
        visitor: &Visitor<'_>,
        compacts: bool,
        hot: &mut dyn HotTier,
    ) -> Result<Check> {
        let began = Instant::now();
        let mut read =
            async |at, bytes| hot.read(visitor.id, at, Isolation::ReadUncommitted, bytes).await;
        let found = match read(at, SEARCH_STEP_BYTES).await? {
            Ok(found) => found,
            Err(ResponseError::TopicAuthorizationFailed) => return Ok(Check::Denied),
            // If its start has not moved, the hot tier is behind the archive.
            Err(ResponseError::OffsetOutOfRange) if read(visitor.hot_start, 1).await?.is_ok() => {
                return Ok(Check::Uncleaned { holds_until: began });
            }
            Err(_) => return Ok(Check::Interrupted),
        };
        let batches = found.fetched.whole_batches();
        let until = until.min(found.high_watermark);
        let spent = spent + began.elapsed();
        let last = batches.last().map(|last| last.header);
        // Without a sign of compaction, a whole scan would tax every replay of every topic.
        let now = self.catalog.archive.system.now();
        let young = !compacts && last.is_some_and(|last| now.since(last.max_timestamp) < YOUNG);
        Ok(match last.map(|last| last.next_offset()) {
            _ if shows_cleaning(&batches, at) => Check::Incomplete { since: Instant::now() },
            None if at < until => Check::Incomplete { since: Instant::now() },
            Some(at) if at < until && !young => Check::Scanning(Scan { at, until, spent }),
            _ => Check::Uncleaned { holds_until: Instant::now() + spent * SCAN_HOLDS_FOR },
        })
    }

    fn missed(&self, manifest: &Manifest, id: &PartitionId) -> Tombstones {
        let message = "the broker compacts it, and the archive may have missed a tombstone, so \
                       consumers get the broker's log alone; check that its sidecar is running, \
                       or see `frostline verify`";
        self.problems.report(id, Some(manifest.revision), message);
        Tombstones::Missed
    }
}
