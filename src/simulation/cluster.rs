//! Kafka's replication of one partition over three brokers, reduced to what shows on disk.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IteratorRandom;

use crate::format::{Batch, LeaderEpoch, MarkerType, Offset, TopicId};
use crate::testing::batches::{keyed, marker, plain, transactional};
use crate::testing::broker::ModelReplica;
use crate::testing::topic_id;

/// How many transactional producers there are.
pub const PRODUCERS: i64 = 3;

pub struct Cluster {
    pub replicas: Vec<ModelReplica>,
    /// Each replica's log from offset 0, including batches that it has deleted or never fetched.
    pub logs: Vec<Vec<Batch>>,
    pub leader: usize,
    pub in_sync: BTreeSet<usize>,
    pub epoch: i32,
    /// Whether any election so far was unclean.
    pub was_unclean: bool,
    has_deleted_records: bool,
    /// Every batch that was ever committed, under any leader.
    pub committed: BTreeMap<TopicId, BTreeSet<Bytes>>,
    /// Offsets that some cleaner has removed.
    pub cleaned: BTreeSet<(TopicId, Offset)>,
}

impl Cluster {
    pub fn new() -> Self {
        Self {
            replicas: (0..3).map(|_| ModelReplica::new()).collect(),
            logs: vec![Vec::new(); 3],
            leader: 0,
            in_sync: (0..3).collect(),
            epoch: 0,
            was_unclean: false,
            has_deleted_records: false,
            committed: BTreeMap::new(),
            cleaned: BTreeSet::new(),
        }
    }

    pub fn topic_id(&self) -> TopicId {
        self.replicas[self.leader].id.topic_id
    }

    pub fn end(&self) -> Offset {
        self.replicas[self.leader].end()
    }

    pub fn write(&mut self, batch: Batch) {
        let batch = batch.with_leader_epoch(LeaderEpoch(self.epoch));
        self.replicas[self.leader].append(std::slice::from_ref(&batch));
        self.logs[self.leader].push(batch);
        self.advance_high_watermark();
    }

    /// With `keys`, each batch has one of a few keys, and some end in a tombstone.
    pub fn produce(&mut self, random: &mut StdRng, transactions: bool, keys: bool) {
        let end = self.end().0;
        let producer = random.random_range(1..=PRODUCERS);
        let offsets = end..end + random.random_range(1..4);
        let key = random.random_range(0..8);
        let mut records: Vec<_> =
            offsets.clone().map(|offset| format!("{key}={offset}@{}", self.epoch)).collect();
        records.extend(random.random_ratio(1, 4).then(|| key.to_string()));
        self.write(match random.random_range(0..6) {
            0 | 1 if transactions && keys => keyed(producer, end, &records.join(" ")),
            0 | 1 if transactions => transactional(producer, offsets),
            2 if transactions => marker(producer, end, MarkerType::Commit),
            3 if transactions => marker(producer, end, MarkerType::Abort),
            _ if keys => keyed(0, end, &records.join(" ")),
            _ => plain(offsets, self.epoch),
        });
    }

    fn advance_high_watermark(&mut self) {
        let shared =
            self.in_sync.iter().map(|&other| self.shared_with_leader(other)).min().unwrap();
        let committed = &self.logs[self.leader][..shared];
        let topic_id = self.topic_id();
        let leader = &mut self.replicas[self.leader];
        leader.high_watermark = leader.high_watermark.max(end_of(committed));
        self.committed
            .entry(topic_id)
            .or_default()
            .extend(committed.iter().map(|batch| batch.bytes.clone()));
    }

    /// How many batches at the start of `other`'s log are also in the leader's.
    fn shared_with_leader(&self, other: usize) -> usize {
        let same_topic = self.replicas[other].id.topic_id == self.topic_id();
        let pairs = self.logs[other].iter().zip(&self.logs[self.leader]);
        pairs.take_while(|(theirs, ours)| same_topic && theirs.header == ours.header).count()
    }

    /// One follower fetch of up to `limit` batches, after any truncation that it needs.
    pub fn replicate(&mut self, follower: usize, limit: usize) {
        if follower == self.leader {
            return;
        }
        let topic_id = self.topic_id();
        let leader_log = self.logs[self.leader].clone();
        let mut shared = self.shared_with_leader(follower);
        let leader_start = self.replicas[self.leader].start();
        let replica = &mut self.replicas[follower];
        if replica.id.topic_id != topic_id {
            replica.recreate(topic_id);
        }
        replica.truncate(end_of(&leader_log[..shared]));
        if replica.end() < leader_start {
            replica.restart_at(leader_start);
            shared = leader_log.partition_point(|batch| batch.header.base_offset < leader_start);
        }
        let fetched = &leader_log[shared..leader_log.len().min(shared.saturating_add(limit))];
        replica.append(fetched);
        self.logs[follower] = leader_log[..shared + fetched.len()].to_vec();
        if self.logs[follower].len() == leader_log.len() {
            self.in_sync.insert(follower);
        }
        self.advance_high_watermark();
        self.replicas[follower].high_watermark =
            self.replicas[self.leader].high_watermark.min(self.replicas[follower].end());
        if self.has_deleted_records {
            let replica = &mut self.replicas[follower];
            replica.delete_records(leader_start.min(replica.high_watermark));
        }
    }

    /// Moves the leader's log start, back to where a batch begins. Followers learn it as they fetch.
    pub fn delete_records(&mut self, before: Offset) {
        let log = &self.logs[self.leader];
        let start =
            end_of(&log[..log.partition_point(|batch| batch.header.next_offset() <= before)]);
        self.replicas[self.leader].delete_records(start);
        self.has_deleted_records = true;
    }

    /// Removes a follower from the in-sync replicas.
    pub fn fall_behind(&mut self, follower: usize) {
        if follower != self.leader {
            self.in_sync.remove(&follower);
            self.advance_high_watermark();
        }
    }

    /// The follower loses its log, and starts again at offset 0 under the same topic id.
    pub fn replace_disk(&mut self, follower: usize) {
        if follower != self.leader {
            self.fall_behind(follower);
            self.replicas[follower].restart_at(Offset::ZERO);
            self.logs[follower].clear();
        }
    }

    /// Elects an in-sync replica, or with `unclean` one that is out of sync, if there is one.
    pub fn elect(&mut self, random: &mut StdRng, unclean: bool) {
        let eligible = |&broker: &usize| {
            self.in_sync.contains(&broker) != unclean
                && self.replicas[broker].id.topic_id == self.topic_id()
        };
        let Some(chosen) = (0..3).filter(eligible).choose(random) else { return };
        if unclean {
            self.in_sync = [chosen].into();
            self.was_unclean = true;
        }
        self.leader = chosen;
        self.epoch += 1;
        self.replicas[chosen].begin_epoch(self.epoch);
        self.advance_high_watermark();
    }

    /// Only the leader changes now. Each follower does at its next fetch.
    pub fn recreate_topic(&mut self) {
        let next = topic_id(self.topic_id().0.as_u128() + 1);
        self.replicas[self.leader].recreate(next);
        self.logs[self.leader].clear();
        self.epoch = 0;
        self.in_sync = [self.leader].into();
    }

    /// Runs a broker's cleaner. With `keys` it compacts by key and removes tombstones at once.
    /// Otherwise it keeps only the batches whose base offset is a multiple of 3.
    pub fn clean(&mut self, broker: usize, keys: bool) {
        let replica = &mut self.replicas[broker];
        let closed = replica.segments[1..]
            .iter()
            .take_while(|(base, _)| *base <= replica.high_watermark)
            .count();
        let last_record = |batch: &Batch| batch.records().unwrap().last().unwrap().unwrap();
        let closed_batches = replica.segments[..closed].iter().flat_map(|(_, batches)| batches);
        let latest: BTreeMap<_, _> =
            closed_batches.map(last_record).map(|record| (record.key.clone(), record)).collect();
        let keep = |batch: &Batch| match last_record(batch) {
            last if keys => last.value.is_some() && latest[&last.key] == last,
            _ => batch.header.base_offset.0 % 3 == 0,
        };
        let removed = replica.segments[..closed]
            .iter()
            .flat_map(|(_, batches)| batches)
            .filter(|batch| !keep(batch));
        let offsets =
            removed.flat_map(|batch| batch.header.base_offset.0..batch.header.next_offset().0);
        self.cleaned.extend(offsets.map(|offset| (replica.id.topic_id, Offset(offset))));
        if closed > 0 {
            replica.clean(closed, keep);
        }
    }
}

fn end_of(log: &[Batch]) -> Offset {
    log.last().map_or(Offset::ZERO, |last| last.header.next_offset())
}
