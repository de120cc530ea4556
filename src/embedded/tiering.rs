//! The embedded log's chores: checkpoints, rolling, retention over both tiers, and compaction.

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

impl Embedded {
    /// Needs no store, so an outage stops none of it.
    pub async fn tend_locally(&self) {
        let mut complained_at: Option<Instant> = None;
        loop {
            // One partition's failure must not keep the others' watermarks from the offloader.
            let result = blocking(|| {
                if self.check_not_lost().is_err() {
                    return Ok(());
                }
                let each: Vec<_> = self
                    .all_partitions()
                    .iter()
                    .map(|local| self.roll_and_expire(&local.log))
                    .collect();
                let _unchanging = lock(&self.registry);
                each.into_iter().fold(self.write_watermarks(), Result::and)
            });
            if let Err(error) = result
                && complained_at.is_none_or(|at| at.elapsed() > MAX_BACKOFF)
            {
                tracing::error!(%error, "cannot tend the embedded log; will try again");
                complained_at = Some(Instant::now());
            }
            sleep(CHECKPOINT_INTERVAL).await;
        }
    }

    fn roll_and_expire(&self, log: &Log) -> Result<()> {
        let (now, mut retention) = (self.archive.system.now(), log.config().retention);
        log.roll_if_old(now)?;
        let (closed, active_bytes) = log.metadata();
        // Evicted records come first, and may be younger than these. Only the manifest can tell.
        retention.age.take_if(|_| log.offsets().start > log.trimmed_to());
        retention
            .expired_to(&closed, active_bytes, now)
            .map_or(Ok(()), |offset| log.delete_before(offset))
    }

    /// Makes everything durable, for a clean stop.
    pub fn close(&self) -> Result<()> {
        let _unchanging = lock(&self.registry);
        let each: Vec<_> =
            self.all_partitions().iter().map(|partition| partition.log.checkpoint()).collect();
        each.into_iter().fold(self.write_watermarks(), Result::and)
    }

    pub async fn tend_tiers(&self) {
        let mut known: HashMap<PartitionId, (Option<VersionedManifest>, u32, Instant)> =
            HashMap::new();
        let mut continue_at = Instant::now();
        loop {
            if Instant::now() >= continue_at {
                for error in self.continue_awaited().await {
                    tracing::warn!(%error, "cannot continue a topic; will try again");
                }
                for error in self.expire_deleted().await {
                    tracing::warn!(%error, "cannot apply a deleted topic's retention; will try again");
                }
                continue_at = Instant::now() + MAX_BACKOFF;
            }
            let partitions = self.all_partitions();
            known.retain(|id, _| self.partition(id).is_some());
            for partition in partitions {
                let (snapshot, failures, retry_at) =
                    known.entry(partition.id.clone()).or_insert((None, 0, Instant::now()));
                if Instant::now() < *retry_at {
                    continue;
                }
                match self.tier(&partition, snapshot).await {
                    Ok(()) => *failures = 0,
                    Err(error) => {
                        tracing::warn!(partition = %partition.id, %error, "cannot evict or compact; will try again");
                        // Its pages may have been collected.
                        (*snapshot, *failures) = (None, *failures + 1);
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

    async fn tier(
        &self,
        local: &LocalPartition,
        known: &mut Option<VersionedManifest>,
    ) -> Result<()> {
        if !local.is_claimed.load(Relaxed) {
            self.claim(local).await?;
        }
        let (log, remote) = (&local.log, self.archive.partition(local.id.clone()));
        let (config, now, (closed, active_bytes)) =
            (log.config(), self.archive.system.now(), log.metadata());
        // The manifest is read only while there are closed segments that it was not known to hold.
        let closed_to = closed.last().map_or(log.offsets().start, |last| last.offsets.end);
        let behind =
            |snapshot: &VersionedManifest| held_to(snapshot, log.offsets().start) < closed_to;
        if known.as_ref().map_or(closed_to > Offset::ZERO, behind) {
            match known {
                Some(snapshot) => remote.refresh(snapshot).await?,
                None => *known = remote.find_snapshot().await?,
            }
        }
        // Another writer's records at these offsets are not this log's.
        known.take_if(|snapshot| snapshot.manifest.writer != self.writer());
        let Some(snapshot) = known else { return Ok(()) };

        if config.retention != Retention::default() {
            let (mut all, local_start) =
                (Vec::new(), closed.first().map_or(closed_to, |first| first.offsets.start));
            let mut walk = remote
                .walk(&snapshot.manifest.entries, |extent| extent.offsets.start < local_start);
            while let Some(segment) = walk.next().await? {
                let offsets = segment.offsets.start..segment.offsets.end.min(local_start);
                all.push(SegmentMetadata { offsets, ..segment.metadata() });
            }
            all.extend(closed.iter().cloned());
            let expired = config.retention.expired_to(&all, active_bytes, now);
            expired.map_or(Ok(()), |offset| blocking(|| log.delete_before(offset)))?;
        }
        let trim = [Change::OnlyAs(self.writer()), Change::Trim { before: log.trimmed_to() }];
        remote.commit(snapshot, &trim).await?;

        let mut surplus = config.local_retention.expired_to(&closed, active_bytes, now);
        if config.compaction.is_none() && !closed.is_empty() && self.is_short_of_space()? {
            surplus = surplus.max(closed.first().map(|oldest| oldest.offsets.end));
        }
        let evictable_to = surplus.min(Some(held_to(snapshot, log.offsets().start)));
        if closed.first().is_some_and(|first| Some(first.offsets.end) <= evictable_to) {
            // The bucket must still have what it had when the manifest was last read.
            remote.refresh(snapshot).await?;
        }
        if snapshot.manifest.writer != self.writer() {
            return Ok(());
        }
        let held = held_to(snapshot, log.offsets().start);
        // Compaction waits for the archive too, so that the archive gets every record.
        blocking(|| {
            surplus
                .map_or(Ok(()), |offset| log.evict_before(offset.min(held)))
                .and_then(|()| log.compact(held, now))
        })
    }
}

/// The first offset from `start` on that the archive lacks.
fn held_to(snapshot: &VersionedManifest, start: Offset) -> Offset {
    let lacking = snapshot.manifest.wanted().into_iter().find(|range| range.end > start);
    lacking.map_or(start, |range| range.start.max(start))
}
