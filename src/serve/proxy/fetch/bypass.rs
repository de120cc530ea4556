//! Replays that bypass the broker, although it still has their records.
//!
//! Such a partition is still in each fetch that the broker gets, but as a *probe*: it asks for an
//! offset past any end, and names the archived records' epoch as the last one fetched. The broker
//! checks the client's ACLs and leader epoch as always. It then answers at once and without records,
//! as to a follower that has diverged: with its offsets, and with where that epoch ends in its log.
//!
//! A partition's first fetch on a connection is a probe too, so that a client without permission
//! causes no request to the store.

use std::collections::HashMap;
use std::time::Duration;

use futures::FutureExt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use metrics::counter;
use tokio::time::Instant;

use super::session::{AskedPartitions, is_incremental};
use crate::archive::PartitionId;
use crate::base::Result;
use crate::client::MAX_REMEMBERED;
use crate::format::{LeaderEpoch, Offset, PartitionIndex, TopicId};
use crate::protocol::text;
use crate::replay::Isolation;
use crate::serve::proxy::Proxy;
use crate::serve::proxy::live::{FetchedTopic, LIVE_FRESHNESS};
use crate::serve::proxy::upstream::{Upstream, offsets_in};
use crate::serve::tiered::{Bypass, HotCleaner, HotTier, ReaderProblems, isolation};

/// The first version of Fetch with the last fetched epoch.
pub const PROBE_VERSION: i16 = 12;
/// How long a replay waits for the store before the broker answers.
pub const PATIENCE: Duration = Duration::from_secs(2);
/// How long the broker then answers before the archive is tried again.
const PAUSE: Duration = Duration::from_secs(30);

/// A partition as a request names it.
type RequestKey = (String, TopicId, PartitionIndex);

fn key_of(topic: FetchedTopic, index: PartitionIndex) -> RequestKey {
    (topic.name.to_owned(), topic.id, index)
}

/// Why the broker answers after all. It labels a metric.
#[derive(Clone, Copy)]
pub enum Fallback {
    Store,
    Epoch,
    Policy,
}

/// A partition that the broker has let this client read.
struct Permitted {
    broker_start: Offset,
    paused_until: Instant,
    /// Whether the client may be replaying, and so waits for a manifest or an index to load.
    waits: bool,
    waiting_since: Option<Instant>,
}

/// A partition that the current fetch probes.
struct Probe {
    id: PartitionId,
    offset: Offset,
    /// `None` if the archive has not been looked at yet, or the broker has ruled the plan out.
    plan: Option<Box<Bypass>>,
}

/// What becomes of the broker's answer to a probe.
pub enum ProbeVerdict {
    /// It is an error or a redirection, which the client gets.
    PassOn,
    /// The client gets nothing, and asks again.
    Later,
    Serve(Box<Bypass>),
}

/// One connection's bypasses.
#[derive(Default)]
pub struct Bypasses {
    permitted: HashMap<PartitionId, Permitted>,
    probes: HashMap<RequestKey, Probe>,
    /// Since when no read from the archive has brought records.
    starved_since: Option<Instant>,
}

impl Bypasses {
    pub fn has_probes(&self) -> bool {
        !self.probes.is_empty()
    }

    pub fn is_probed(&self, topic: FetchedTopic, index: PartitionIndex) -> bool {
        self.has_probes() && self.probes.contains_key(&key_of(topic, index))
    }

    /// Turns into probes those partitions of `fetch` that the archive may answer. It never waits.
    pub fn add_probes(&mut self, proxy: &Proxy, fetch: &mut FetchRequest, asked: &AskedPartitions) {
        if !proxy.has_bypass_rules() {
            return;
        }
        self.restore_last_probes(fetch, asked);
        let isolation = isolation(fetch.isolation_level);
        for named in &mut fetch.topics {
            let topic = FetchedTopic { name: &named.topic, id: TopicId(named.topic_id) };
            // A client that names an epoch itself wants the broker's verdict on it.
            for partition in named.partitions.iter_mut().filter(|it| it.last_fetched_epoch < 0) {
                let index = PartitionIndex(partition.partition);
                let Some((id, age)) = proxy.bypass_rule(topic, index) else { continue };
                let offset = Offset(partition.fetch_offset);
                let Some(probe) = self.probe(proxy, id, offset, isolation, age) else { continue };
                partition.fetch_offset = Offset::MAX.0;
                partition.last_fetched_epoch = probe.plan.as_ref().map_or(0, |plan| plan.epoch.0);
                self.probes.insert(key_of(topic, index), probe);
            }
        }
        if self.probes.values().all(|probe| probe.plan.is_none()) {
            self.starved_since = None;
        }
    }

    /// The broker's session keeps a probe until a request names the partition again.
    fn restore_last_probes(&mut self, fetch: &mut FetchRequest, asked: &AskedPartitions) {
        let mut unnamed = std::mem::take(&mut self.probes);
        if !is_incremental(fetch) || unnamed.is_empty() {
            return;
        }
        for topic in &fetch.topics {
            for partition in &topic.partitions {
                let index = PartitionIndex(partition.partition);
                unnamed.remove(&(topic.topic.to_string(), TopicId(topic.topic_id), index));
            }
        }
        fetch.topics.extend(unnamed.into_keys().filter_map(|(name, id, index)| {
            let asked = asked.get(FetchedTopic { name: &name, id }, index)?;
            let partition = FetchPartition::default()
                .with_partition(index.0)
                .with_fetch_offset(asked.offset.0)
                .with_partition_max_bytes(asked.max_bytes)
                .with_current_leader_epoch(asked.current_leader_epoch.0);
            let topic = FetchTopic::default().with_topic(text(name).into()).with_topic_id(id.0);
            Some(topic.with_partitions(vec![partition]))
        }));
    }

    /// `None` if the broker is to be asked for the records.
    fn probe(
        &mut self,
        proxy: &Proxy,
        id: PartitionId,
        offset: Offset,
        isolation: Isolation,
        age: Duration,
    ) -> Option<Probe> {
        let Some(permitted) = self.permitted.get_mut(&id) else {
            let has_room = self.permitted.len() < MAX_REMEMBERED;
            return has_room.then_some(Probe { id, offset, plan: None });
        };
        if offset < permitted.broker_start || Instant::now() < permitted.paused_until {
            return None;
        }
        // A load goes on in the background, so a later fetch finds its result.
        let planned = async {
            let history = proxy.tiers.catalog.history(&id, LIVE_FRESHNESS).await?;
            proxy.tiers.plan_bypass(history, offset, isolation, age).await
        };
        match planned.now_or_never() {
            Some(planned) => {
                let plan = planned.ok().flatten().map(Box::new);
                (permitted.waits, permitted.waiting_since) = (plan.is_some(), None);
                plan.is_some().then_some(Probe { id, offset, plan })
            }
            None if !permitted.waits => None,
            None if permitted.waiting_since.get_or_insert_with(Instant::now).elapsed()
                < PATIENCE =>
            {
                Some(Probe { id, offset, plan: None })
            }
            None => {
                self.fall_back(&id, Fallback::Store);
                None
            }
        }
    }

    /// Reads the broker's answer to a probe, and takes out of it what only a probe brings.
    pub async fn judge(
        &mut self,
        topic: FetchedTopic<'_>,
        answer: &mut PartitionData,
        isolation: Isolation,
        upstream: &mut Upstream,
        problems: &ReaderProblems,
    ) -> Result<ProbeVerdict> {
        let key = key_of(topic, PartitionIndex(answer.partition_index));
        let Some(Probe { id, offset, plan }) = self.probes.get_mut(&key) else {
            return Ok(ProbeVerdict::PassOn);
        };
        let (id, offset, plan) = (id.clone(), *offset, plan.take());
        let epoch_end = std::mem::take(&mut answer.diverging_epoch);
        // To a probe, this error means that the broker's log lacks so late an epoch.
        let has_error = ![0, ResponseError::OffsetOutOfRange.code()].contains(&answer.error_code);
        if has_error || answer.preferred_read_replica.0 >= 0 {
            self.permitted.remove(&id);
            return Ok(ProbeVerdict::PassOn);
        }
        let hot = offsets_in(answer);
        let permitted = self.permitted.entry(id.clone()).or_insert(Permitted {
            broker_start: hot.start,
            paused_until: Instant::now(),
            waits: offset < hot.high_watermark,
            waiting_since: None,
        });
        permitted.broker_start = hot.start;
        let Some(mut plan) = plan.filter(|_| offset >= hot.start) else {
            return Ok(ProbeVerdict::Later);
        };
        plan.offsets.end =
            plan.offsets.end.min(Offset(epoch_end.end_offset)).min(hot.end(isolation));
        let fallback = if LeaderEpoch(epoch_end.epoch) != plan.epoch || plan.offsets.is_empty() {
            Fallback::Epoch
        } else if let cleaner = upstream.cleaner(&id).await?
            && cleaner != HotCleaner::KeepsTombstones
        {
            if cleaner == HotCleaner::Unknown {
                let message = "a replay reads the broker in spite of bypass_broker_after; grant its \
                               consumer DescribeConfigs on the topic";
                problems.report(&id.topic, None, message);
            }
            Fallback::Policy
        } else {
            self.probes.insert(key, Probe { id, offset, plan: Some(plan.clone()) });
            return Ok(ProbeVerdict::Serve(plan));
        };
        self.fall_back(&id, fallback);
        Ok(ProbeVerdict::Later)
    }

    /// Leaves the partition to the broker for a while.
    pub fn fall_back(&mut self, id: &PartitionId, cause: Fallback) {
        let reason = match cause {
            Fallback::Store => "store",
            Fallback::Epoch => "epoch",
            Fallback::Policy => "policy",
        };
        counter!("frostline_bypass_fallbacks_total", "reason" => reason).increment(1);
        tracing::debug!(partition = %id, reason, "the broker answers a replay");
        if let Some(permitted) = self.permitted.get_mut(id) {
            permitted.paused_until = Instant::now() + PAUSE;
            (permitted.waits, permitted.waiting_since) = (false, None);
        }
    }

    /// Notes how many bytes a fetch got from the archive. Waiting for a quota is no fault of the
    /// store's.
    pub fn note_served(&mut self, bytes: u64, began: Instant, was_throttled: bool) {
        counter!("frostline_bypassed_bytes_total").increment(bytes);
        let planned = self.probes.values().filter(|probe| probe.plan.is_some());
        let planned = Vec::from_iter(planned.map(|probe| probe.id.clone()));
        if bytes > 0 || was_throttled || planned.is_empty() {
            self.starved_since = None;
        } else if self.starved_since.get_or_insert(began).elapsed() >= PATIENCE {
            planned.iter().for_each(|id| self.fall_back(id, Fallback::Store));
        }
    }
}
