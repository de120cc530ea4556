//! Maintainers that evict, and the promise that no record is ever in neither tier.

use std::time::Duration;

use tokio::time::sleep;

use super::World;
use crate::archive::Archive;
use crate::base::globs::TopicFilter;
use crate::maintain::cluster::{
    ClusterMaintainer, ClusterSettings, EvictionReport, Hold, ReadBack,
};

impl World {
    /// The worst case for an eviction, which chance alone seldom arranges. An unclean leader writes
    /// other records at offsets that are archived, while no sidecar runs to notice.
    pub(super) async fn reuse_archived_offsets_unseen(&mut self) {
        let leader = self.cluster.leader;
        let maintainers = self.maintainers.iter_mut().filter_map(|host| host.task.take());
        maintainers.for_each(|task| task.abort());
        (0..3).for_each(|follower| self.cluster.fall_behind(follower));
        (0..3).for_each(|_| self.cluster.produce(&mut self.random, false, false));
        self.cluster.replicas[leader].roll();
        self.wait_for_sidecar_to_pin(leader).await;
        self.sidecars.iter_mut().filter_map(Option::take).for_each(|task| task.abort());
        self.cluster.elect(&mut self.random, true);
        (0..12).for_each(|_| self.cluster.produce(&mut self.random, false, false));
        self.start_maintainer(0);
        self.advance_time(3000).await;
    }

    /// Carries out on the leader's disk what it has been asked to delete, and checks that the archive
    /// has all that the leader now lacks.
    pub(super) async fn apply_evictions(&mut self) {
        if !self.scenario.evicts() {
            return;
        }
        loop {
            let deletions = std::mem::take(&mut self.brokers.state().deletions);
            let before = deletions.last().copied();
            let start = before.unwrap_or(self.cluster.replicas[self.cluster.leader].start());
            self.checker.check_new_manifests(&self.cluster).await;
            self.checker.check_archived_below(&self.cluster, start);
            before.inspect(|&before| self.cluster.delete_records(before));
            // The checks above let other tasks run.
            if self.brokers.state().deletions.is_empty() {
                return;
            }
        }
    }

    /// Rounds of eviction without end, or nothing if the scenario has none.
    pub(super) fn evict_forever(
        &self,
        archive: Archive,
    ) -> impl Future<Output = ()> + Send + use<> {
        let settings = ClusterSettings {
            policies: self.scenario.policies(),
            topics: TopicFilter::default(),
            longest_wait: Duration::MAX,
            segment_size: 0,
            interval: Duration::from_secs(1),
            metadata_interval: Duration::MAX,
            read_back: ReadBack::All,
            dry_run: false,
        };
        let maintainer =
            ClusterMaintainer::new(self.brokers.client(archive.system.clone()), archive, settings);
        let events = self.events.clone();
        let count = move |report: EvictionReport| {
            let name = match report.hold {
                _ if report.evicted.is_some() => "evicted",
                Some(Hold::OpenTransaction(_) | Hold::MarkerNotArchived(_)) => {
                    "eviction held by a transaction"
                }
                Some(Hold::Diverged(_)) => "eviction held by a divergence",
                _ => return Ok(()),
            };
            *events.lock().unwrap().entry(name).or_default() += 1;
            Ok(())
        };
        let evicts = self.scenario.evicts();
        async move {
            if evicts {
                loop {
                    let _ = maintainer.evict(&count).await;
                    sleep(maintainer.archive.system.jitter(maintainer.settings.interval)).await;
                }
            }
        }
    }
}
