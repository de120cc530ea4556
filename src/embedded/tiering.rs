//! Background work: checkpoints, rolling, retention over both tiers, eviction and compaction.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Embedded, LocalPartition, Log};
use crate::archive::{Change, PartitionId, VersionedManifest};
use crate::base::{Disk, IoContext, OsDisk, Result, blocking, lock};
use crate::cleanup::{Retention, SegmentMetadata};
use crate::format::Offset;

const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(200);
const TIERING_INTERVAL: Duration = Duration::from_millis(500);
pub(super) const MAX_BACKOFF: Duration = Duration::from_secs(15);

/// What the tiering loop remembers about one partition.
struct TieringState {
    /// The manifest as it was last read.
    manifest: Option<VersionedManifest>,
    failures: u32,
    retry_at: Instant,
}

impl Embedded {
    /// Rolls segments, applies retention on disk and writes checkpoints, for ever. It does not use
    /// the store, so an outage does not stop it.
    pub async fn run_local_maintenance(&self) {
        let mut logged_at: Option<Instant> = None;
        loop {
            // One partition's failure must not keep the others' watermarks from the offloader.
            let result = blocking(|| {
                if self.check_prefix_not_lost().is_err() {
                    return Ok(());
                }
                let results: Vec<_> = self
                    .all_partitions()
                    .iter()
                    .map(|local| self.roll_and_expire(&local.log))
                    .collect();
                let _registry = lock(&self.registry);
                results.into_iter().fold(self.write_checkpoints(), Result::and)
            });
            if let Err(error) = result
                && logged_at.is_none_or(|at| at.elapsed() > MAX_BACKOFF)
            {
                tracing::error!(%error, "cannot tend the embedded log; will try again");
                logged_at = Some(Instant::now());
            }
            sleep(CHECKPOINT_INTERVAL).await;
        }
    }

    fn roll_and_expire(&self, log: &Log) -> Result<()> {
        let now = self.archive.system.now();
        let mut retention = log.config().retention;
        log.roll_if_old(now)?;
        let (closed, active_bytes) = log.metadata();
        // Evicted records have lower offsets, but may have later timestamps than local ones. Only
        // `tier_partition`, which has the manifest, can then expire records by age.
        retention.age.take_if(|_| log.offsets().start > log.trimmed_to());
        retention
            .expired_to(&closed, active_bytes, now)
            .map_or(Ok(()), |offset| log.delete_before(offset))
    }

    /// Makes everything durable, for a clean stop.
    pub fn close(&self) -> Result<()> {
        let _registry = lock(&self.registry);
        let results: Vec<_> =
            self.all_partitions().iter().map(|partition| partition.log.checkpoint()).collect();
        results.into_iter().fold(self.write_checkpoints(), Result::and)
    }

    /// Runs all background work that needs the store, for ever.
    pub async fn run_tiering(&self) {
        let mut states: HashMap<PartitionId, TieringState> = HashMap::new();
        let mut next_topics_pass = Instant::now();
        loop {
            if Instant::now() >= next_topics_pass {
                for error in self.continue_awaited_topics().await {
                    tracing::warn!(%error, "cannot continue a topic; will try again");
                }
                for error in self.expire_deleted().await {
                    tracing::warn!(%error, "cannot apply a deleted topic's retention; will try again");
                }
                next_topics_pass = Instant::now() + MAX_BACKOFF;
            }
            let partitions = self.all_partitions();
            states.retain(|id, _| self.partition(id).is_some());
            for partition in partitions {
                let TieringState { manifest, failures, retry_at } =
                    states.entry(partition.id.clone()).or_insert(TieringState {
                        manifest: None,
                        failures: 0,
                        retry_at: Instant::now(),
                    });
                if Instant::now() < *retry_at {
                    continue;
                }
                match self.tier_partition(&partition, manifest).await {
                    Ok(()) => *failures = 0,
                    Err(error) => {
                        tracing::warn!(partition = %partition.id, %error, "cannot evict or compact; will try again");
                        // The cached manifest's pages may have been collected.
                        *manifest = None;
                        *failures += 1;
                        *retry_at =
                            Instant::now() + self.archive.system.backoff(*failures, MAX_BACKOFF);
                    }
                }
            }
            sleep(TIERING_INTERVAL).await;
        }
    }

    fn is_short_of_space(&self) -> Result<bool> {
        let dir = &self.settings.dir;
        let disk = blocking(|| OsDisk.space(dir)).doing("measure", dir)?;
        Ok(disk.free < self.settings.min_free_space.bytes_of(disk))
    }

    /// Applies retention over both tiers, then evicts and compacts what the archive has.
    async fn tier_partition(
        &self,
        local: &LocalPartition,
        cached: &mut Option<VersionedManifest>,
    ) -> Result<()> {
        if !local.is_claimed.load(Relaxed) {
            self.claim(local).await?;
        }
        let log = &local.log;
        let remote = self.archive.partition(local.id.clone());
        let config = log.config();
        let now = self.archive.system.now();
        let (closed, active_bytes) = log.metadata();
        // Read the manifest only while its cached version lacks some closed segment.
        let closed_to = closed.last().map_or(log.offsets().start, |last| last.offsets.end);
        let is_behind =
            |versioned: &VersionedManifest| archived_to(versioned, log.offsets().start) < closed_to;
        if cached.as_ref().map_or(closed_to > Offset::ZERO, is_behind) {
            match cached {
                Some(versioned) => remote.refresh(versioned).await?,
                None => *cached = remote.find_versioned_manifest().await?,
            }
        }
        // Another writer's records at these offsets are not this log's.
        cached.take_if(|versioned| versioned.manifest.writer != self.writer());
        let Some(versioned) = cached else { return Ok(()) };

        if config.retention != Retention::default() {
            let mut both_tiers = Vec::new();
            let local_start = closed.first().map_or(closed_to, |first| first.offsets.start);
            let mut walk = remote
                .walk(&versioned.manifest.entries, |extent| extent.offsets.start < local_start);
            while let Some(segment) = walk.next().await? {
                let offsets = segment.offsets.start..segment.offsets.end.min(local_start);
                both_tiers.push(SegmentMetadata { offsets, ..segment.metadata() });
            }
            both_tiers.extend(closed.iter().cloned());
            let expired = config.retention.expired_to(&both_tiers, active_bytes, now);
            expired.map_or(Ok(()), |offset| blocking(|| log.delete_before(offset)))?;
        }
        let trim =
            [Change::RequireWriter(self.writer()), Change::Trim { before: log.trimmed_to() }];
        remote.commit(versioned, &trim).await?;

        let mut locally_expired_to = config.local_retention.expired_to(&closed, active_bytes, now);
        if config.compaction.is_none() && !closed.is_empty() && self.is_short_of_space()? {
            locally_expired_to =
                locally_expired_to.max(closed.first().map(|oldest| oldest.offsets.end));
        }
        let evictable_to =
            locally_expired_to.min(Some(archived_to(versioned, log.offsets().start)));
        if closed.first().is_some_and(|first| Some(first.offsets.end) <= evictable_to) {
            // Before evicting, check that the bucket still has these records.
            remote.refresh(versioned).await?;
        }
        if versioned.manifest.writer != self.writer() {
            return Ok(());
        }
        let archived_end = archived_to(versioned, log.offsets().start);
        // Compaction waits for the archive too, so that the archive gets every record.
        blocking(|| {
            locally_expired_to
                .map_or(Ok(()), |offset| log.evict_before(offset.min(archived_end)))
                .and_then(|()| log.compact(archived_end, now))
        })
    }
}

/// The first offset from `start` on that the archive lacks.
fn archived_to(versioned: &VersionedManifest, start: Offset) -> Offset {
    let lacking = versioned.manifest.wanted().into_iter().find(|range| range.end > start);
    lacking.map_or(start, |range| range.start.max(start))
}
