//! The cluster as Frostline's own client sees it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use kafka_protocol::messages::ApiKey;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::World;
use crate::client::{Leader, NodeId};
use crate::format::LeaderEpoch;

impl World {
    /// Gives the log dirs a cluster id, and makes the brokers' replies late or lost at times.
    pub(super) fn prepare_model_cluster(&mut self) {
        self.cluster.replicas.iter().for_each(|replica| replica.join_cluster());
        let mut random = StdRng::seed_from_u64(self.random.random());
        self.brokers.state().configs.insert("cleanup.policy", self.cleanup_policy());
        self.brokers.state().max_fetch_bytes = 400;
        let store_faults = self.store_faults.clone();
        self.brokers.state().hook = Some(Box::new(move |api, _, _| {
            // Metadata is the last check. What may happen just after it is a stated limit, so its
            // reply comes either at once, or too late for the request to be sent.
            let least = if api == ApiKey::Metadata { 2100 } else { 1 };
            match random.random_range(0..30) {
                _ if store_faults.healed.load(Relaxed) => Some(Duration::ZERO),
                0 => None,
                1 | 2 => Some(Duration::from_millis(random.random_range(least..3000))),
                _ => Some(Duration::ZERO),
            }
        }));
    }

    pub(super) fn update_model_cluster(&self) {
        let state = &mut *self.brokers.state();
        assert!(state.deletions.is_empty(), "the cluster changed before an eviction was applied");
        let node = NodeId(self.cluster.leader as i32);
        state.leader = Leader { node, epoch: LeaderEpoch(self.cluster.epoch) };
        state.epochs.clone_from(&self.cluster.replicas[self.cluster.leader].epochs);
        if self.scenario.cluster_offloaders > 0 {
            state.in_sync = self.cluster.in_sync.iter().map(|&it| NodeId(it as i32)).collect();
            state.followers = (0..3).map(|it| (NodeId(it as i32), self.model_log(it))).collect();
        }
        // A leader begins its epoch as soon as it is elected.
        if state.epochs.is_empty() {
            state.epochs.push((self.cluster.epoch, self.cluster.end()));
        }
    }

    pub(super) fn count_fetches(&mut self) {
        for fetch in self.brokers.state().fetches.iter().filter(|it| it.bytes > 0) {
            let name = if fetch.is_to_leader { "fetched" } else { "fetched from a follower" };
            *self.checker.counts.entry(name).or_default() += 1;
        }
    }
}
