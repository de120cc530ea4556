//! Consumers that read through the proxy, and the promises made to them.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use kafka_protocol::ResponseError;
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::time::{Instant, sleep};

use super::EventCounts;
use super::cluster::Cluster;
use super::scenario::Scenario;
use super::tables::{self, Table};
use crate::archive::{Manifest, PartitionId};
use crate::format::{Batch, BatchHeader, Offset, ProducerId, TopicId, document};
use crate::replay::{FetchedBatches, Isolation};
use crate::serve::tiered::EARLIEST;
use crate::testing::consumer;
use crate::testing::proxy::{Consumer, REFRESH_INTERVAL, TestProxy};
use crate::testing::store::Bucket;
use crate::testing::upstream::ModelBroker;

const RETRY_BACKOFF: Duration = Duration::from_millis(400);

/// What consumers received. It is checked at the end, when every transaction's outcome is known.
#[derive(Default)]
pub struct ConsumerObservations {
    skipped: Vec<SkippedOffsets>,
    transactional: Vec<TransactionalBatch>,
    /// The next offset of the consumer in [`Consumers::read_forever`].
    pub position: Option<(TopicId, Offset)>,
    pub counts: EventCounts,
}

/// Offsets that a consumer moved over without a batch for them.
struct SkippedOffsets {
    topic_id: TopicId,
    offsets: Range<Offset>,
    isolation: Isolation,
}

/// A transaction's batch that a `read_committed` consumer received.
struct TransactionalBatch {
    topic_id: TopicId,
    base_offset: Offset,
    /// Whether the client handed it to the application.
    visible: bool,
}

/// Starts consumers of the proxy, and checks what they receive.
#[derive(Clone)]
pub struct Consumers {
    pub broker: ModelBroker,
    pub proxy: Arc<Mutex<TestProxy>>,
    pub bucket: Bucket,
    pub scenario: Scenario,
    pub observations: Arc<Mutex<ConsumerObservations>>,
}

impl Consumers {
    pub fn observations(&self) -> MutexGuard<'_, ConsumerObservations> {
        self.observations.lock().unwrap()
    }

    fn count(&self, name: &'static str) {
        *self.observations().counts.entry(name).or_default() += 1;
    }

    fn connect(&self, id: &PartitionId, isolation: Isolation, max_bytes: i32) -> Consumer {
        let mut consumer = self.proxy.lock().unwrap().consumer();
        consumer.id = id.clone();
        consumer.isolation = isolation;
        consumer.max_bytes = max_bytes;
        consumer
    }

    /// The latest manifest, read straight from the bucket, without faults or caches.
    pub fn manifest(&self, id: &PartitionId) -> Option<Manifest> {
        let directory = format!("{}/{}/{}", id.topic, id.topic_id, id.index);
        let objects = &self.bucket.contents().objects;
        let stored = objects.get(&format!("{directory}/manifest.json"));
        let copy = objects.get(&format!("=topics/{directory}/manifest-copy"));
        // While an operator has damaged or rolled back the manifest, its copy is the latest.
        let stored = stored.and_then(|bytes| document::decode::<Manifest>(bytes).ok());
        let copy = copy.and_then(|bytes| document::decode_compressed(bytes).ok());
        stored.into_iter().chain(copy).max_by_key(|it| it.revision)
    }

    fn archive_start(&self, id: &PartitionId) -> Offset {
        self.manifest(id).map_or(Offset::MAX, |manifest| manifest.start_offset)
    }

    /// Whether readers may be told that the log begins at `offset`. `earlier_start` is the
    /// archive's start at the time of their request.
    fn may_begin_at(&self, id: &PartitionId, offset: Offset, earlier_start: Offset) -> bool {
        // The proxy may serve a compacted topic from the broker alone. `check_table` covers that.
        offset <= earlier_start.max(self.archive_start(id))
            || self.scenario.compaction
            || *id != self.broker.log().id
    }

    /// Asks for the earliest offset until there is an answer, and checks the answer.
    async fn earliest(&self, consumer: &mut Consumer) -> Offset {
        loop {
            let earlier_start = self.archive_start(&consumer.id);
            sleep(REFRESH_INTERVAL * 2).await;
            if let Ok(offset) = consumer.list_offset(EARLIEST).await {
                let allowed = self.may_begin_at(&consumer.id, offset, earlier_start);
                assert!(
                    allowed,
                    "the earliest offset, {offset}, hides the archive from {earlier_start}"
                );
                return offset;
            }
        }
    }

    /// Runs a consumer that never ends. It reads slowly, so that the broker's retention overtakes
    /// it, and at times it begins again from the start.
    pub async fn read_forever(self, mut random: StdRng) {
        let committed = random.random() && !self.scenario.unclean_elections;
        let isolation =
            if committed { Isolation::ReadCommitted } else { Isolation::ReadUncommitted };
        loop {
            let id = self.broker.log().id.clone();
            let max_bytes = [1, 300, 1 << 20][random.random_range(0..3)];
            let mut consumer = self.connect(&id, isolation, max_bytes);
            let mut offset = self.earliest(&mut consumer).await;
            let mut earlier_start = self.archive_start(&id);
            while id == self.broker.log().id {
                self.observations().position = Some((id.topic_id, offset));
                let beyond_the_end = offset > self.broker.log().end();
                let next = match consumer.fetch(offset).await {
                    Ok(fetched) => self.record_fetch(&consumer, offset, &fetched),
                    Err(ResponseError::OffsetOutOfRange) => {
                        let allowed = beyond_the_end
                            || offset > self.broker.log().end()
                            || self.may_begin_at(&id, offset + 1, earlier_start);
                        assert!(
                            allowed,
                            "a consumer was reset at {offset}, which the archive covers"
                        );
                        self.count("consumer reset");
                        break;
                    }
                    Err(error) => {
                        assert!(error.is_retriable(), "a consumer got {error}");
                        self.count("consumer told to retry");
                        sleep(RETRY_BACKOFF).await;
                        offset
                    }
                };
                if next != offset {
                    if offset < self.broker.log().start {
                        self.count("archive served");
                    }
                    offset = next;
                    self.observations().position = Some((id.topic_id, offset));
                    sleep(Duration::from_millis(random.random_range(0..1500))).await;
                    earlier_start = self.archive_start(&id);
                    if random.random_ratio(1, 40) {
                        break;
                    } else if random.random_ratio(1, 8) {
                        consumer = self.connect(&id, isolation, max_bytes);
                    }
                }
            }
        }
    }

    /// Adds a fetch at `offset` to the observations. Returns the offset to fetch next.
    fn record_fetch(
        &self,
        consumer: &Consumer,
        mut offset: Offset,
        fetched: &FetchedBatches,
    ) -> Offset {
        let topic_id = consumer.id.topic_id;
        let isolation = consumer.isolation;
        let visible = consumer::visible(fetched);
        let observations = &mut *self.observations();
        let skipped = |offsets| SkippedOffsets { topic_id, offsets, isolation };
        let is_filler = |header: &BatchHeader| {
            header.has(BatchHeader::CONTROL) && header.producer_id == ProducerId(-1)
        };
        for batch in fetched.batches().unwrap() {
            let header = batch.header;
            if header.count > 0 && !is_filler(&header) {
                observations.skipped.push(skipped(offset..header.base_offset));
                offset = header.next_offset();
                if isolation == Isolation::ReadCommitted && header.awaits_marker() {
                    observations.transactional.push(TransactionalBatch {
                        topic_id,
                        base_offset: header.base_offset,
                        visible: visible.contains(&batch),
                    });
                }
            }
        }
        observations.skipped.push(skipped(offset..fetched.next_offset));
        observations.skipped.retain(|skipped| !skipped.offsets.is_empty());
        fetched.next_offset
    }

    /// Checks that consumers skipped only offsets that a cleaner removed or whose loss was
    /// accepted, and that `read_committed` showed just the committed transactions.
    pub fn check(&self, cluster: &Cluster, accepted: &BTreeSet<(TopicId, Offset)>) {
        let observations = &mut *self.observations();
        let log = &cluster.logs[cluster.leader];
        let index_of = |offset| log.partition_point(|it: &Batch| it.header.next_offset() <= offset);
        let precedes_accepted_loss = |topic_id, offset| {
            accepted.range((topic_id, offset)..(topic_id, Offset::MAX)).next().is_some()
        };
        // With keys the archive may be compacted too, which `check_table` covers.
        for SkippedOffsets { topic_id, offsets, isolation } in
            observations.skipped.iter().filter(|_| !self.scenario.keys)
        {
            for offset in (offsets.start.0..offsets.end.0).map(Offset) {
                let topic_offset = (*topic_id, offset);
                // A batch may be withheld if its transaction's marker could be among lost offsets.
                let withheld = *isolation == Isolation::ReadCommitted
                    && precedes_accepted_loss(*topic_id, offset)
                    && (*topic_id != cluster.topic_id()
                        || log[index_of(offset)].header.awaits_marker());
                assert!(
                    cluster.cleaned.contains(&topic_offset)
                        || accepted.contains(&topic_offset)
                        || withheld,
                    "a consumer passed offset {offset} ({:?})",
                    self.scenario
                );
                if accepted.contains(&topic_offset) {
                    observations.counts.insert("accepted gap passed", 1);
                }
            }
        }
        let of_current_topic =
            observations.transactional.iter().filter(|batch| batch.topic_id == cluster.topic_id());
        for &TransactionalBatch { base_offset: offset, visible, .. } in of_current_topic {
            let committed = tables::commits(log, index_of(offset));
            assert!(
                visible == committed
                    || (!visible && precedes_accepted_loss(cluster.topic_id(), offset)),
                "read_committed was wrong about offset {offset}"
            );
        }
    }

    /// A table built through the proxy equals one built from the whole log, from the same offset.
    /// The cluster must not change meanwhile, or Kafka itself would not promise that.
    pub async fn check_table(&self, cluster: &Cluster, max_bytes: i32) {
        let leader = &cluster.replicas[cluster.leader];
        let id = leader.id.clone();
        let end = leader.high_watermark;
        let mut consumer = self.connect(&id, Isolation::ReadUncommitted, max_bytes);
        let start = self.earliest(&mut consumer).await;
        let mut offset = start;
        let mut records = Vec::new();
        let mut first_record_at = None;
        while offset < end {
            match consumer.fetch(offset).await {
                Ok(fetched) => {
                    let all = consumer::visible(&fetched).into_iter();
                    let all = all.flat_map(|batch| batch.records().unwrap()).map(Result::unwrap);
                    records.extend(all.filter(|record| record.offset >= offset));
                    offset = fetched.next_offset;
                }
                Err(ResponseError::OffsetOutOfRange) => return,
                Err(_) => sleep(RETRY_BACKOFF).await,
            }
            first_record_at = first_record_at.or((!records.is_empty()).then(Instant::now));
        }
        // A slow read may rightly miss a tombstone: the archive keeps one for two seconds, and a
        // manifest may be cached for over a second.
        let log = &cluster.logs[cluster.leader];
        let past_the_end = offset > end || start > end;
        if past_the_end
            || first_record_at.is_some_and(|at| at.elapsed() > Duration::from_millis(800))
        {
            return;
        }
        // The consumer rightly passes offsets that are in neither tier, if their loss was accepted.
        let manifest = self.manifest(&id).unwrap_or_default();
        let is_lost = |offset| {
            offset < self.broker.log().start && manifest.accepted().any(|it| it.contains(&offset))
        };
        let is_due = |offset| (start..end).contains(&offset) && !is_lost(offset);
        let found: Table = consumer::table(records);
        assert_eq!(found, tables::of_log_at(log, is_due), "from {start} ({:?})", self.scenario);
        self.count(if start < self.broker.log().start {
            "table from both tiers"
        } else if self.archive_start(&id) < start {
            "table from the broker alone"
        } else {
            "table"
        });
    }
}
