//! Consumers that read through the proxy, and the promises made to them.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use kafka_protocol::ResponseError;
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::time::{Instant, sleep};

use super::Tally;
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

/// What consumers have been through. It is judged at the end, when every outcome is known.
#[derive(Default)]
pub struct Journal {
    /// Offsets that a consumer moved over without a batch for them.
    passed: Vec<(TopicId, Range<Offset>, Isolation)>,
    /// For `read_committed`: each batch that it got, and whether its application saw it.
    filtered: Vec<(TopicId, Offset, bool)>,
    /// Where the consumer that never ends is.
    pub position: Option<(TopicId, Offset)>,
    pub tally: Tally,
}

#[derive(Clone)]
pub struct Consumers {
    pub broker: ModelBroker,
    pub proxy: Arc<Mutex<TestProxy>>,
    pub bucket: Bucket,
    pub scenario: Scenario,
    pub journal: Arc<Mutex<Journal>>,
}

impl Consumers {
    pub fn journal(&self) -> MutexGuard<'_, Journal> {
        self.journal.lock().unwrap()
    }

    fn count(&self, name: &'static str) {
        *self.journal().tally.entry(name).or_default() += 1;
    }

    fn connect(&self, id: &PartitionId, isolation: Isolation, max_bytes: i32) -> Consumer {
        let mut consumer = self.proxy.lock().unwrap().consumer();
        (consumer.id, consumer.isolation, consumer.max_bytes) = (id.clone(), isolation, max_bytes);
        consumer
    }

    /// What the bucket really holds.
    pub fn manifest(&self, id: &PartitionId) -> Option<Manifest> {
        let stored =
            |key| document::decode::<Manifest>(self.bucket.contents().objects.get(&key)?).ok();
        let directory = format!("{}/{}/{}", id.topic, id.topic_id, id.index);
        // The copy tells the truth while an operator has harmed the manifest.
        [format!("{directory}/manifest.json"), format!("=topics/{directory}/manifest-copy.json")]
            .into_iter()
            .filter_map(stored)
            .max_by_key(|it| it.revision)
    }

    fn archive_start(&self, id: &PartitionId) -> Offset {
        self.manifest(id).map_or(Offset::MAX, |manifest| manifest.start_offset)
    }

    /// Whether readers may be told that the log begins at `offset`. `earlier` is the archive's
    /// start when they asked.
    fn may_begin_at(&self, id: &PartitionId, offset: Offset, earlier: Offset) -> bool {
        // A broker that compacts may be shown alone. The table read judges that.
        offset <= earlier.max(self.archive_start(id))
            || self.scenario.compaction
            || *id != self.broker.log().id
    }

    async fn earliest(&self, consumer: &mut Consumer) -> Offset {
        loop {
            let earlier = self.archive_start(&consumer.id);
            sleep(REFRESH_INTERVAL * 2).await;
            if let Ok(offset) = consumer.list_offset(EARLIEST).await {
                let sound = self.may_begin_at(&consumer.id, offset, earlier);
                assert!(sound, "the earliest offset, {offset}, hides the archive from {earlier}");
                return offset;
            }
        }
    }

    /// Reads for ever: slowly, so that the broker overtakes it, and again from the start at times.
    pub async fn follow(self, mut random: StdRng) {
        let committed = random.random() && !self.scenario.unclean_elections;
        let isolation =
            if committed { Isolation::ReadCommitted } else { Isolation::ReadUncommitted };
        loop {
            let id = self.broker.log().id.clone();
            let max_bytes = [1, 300, 1 << 20][random.random_range(0..3)];
            let mut consumer = self.connect(&id, isolation, max_bytes);
            let mut offset = self.earliest(&mut consumer).await;
            let mut earlier = self.archive_start(&id);
            while id == self.broker.log().id {
                self.journal().position = Some((id.topic_id, offset));
                let beyond_the_end = offset > self.broker.log().end();
                let next = match consumer.fetch(offset).await {
                    Ok(fetched) => self.note(&consumer, offset, &fetched),
                    Err(ResponseError::OffsetOutOfRange) => {
                        let sound = beyond_the_end
                            || offset > self.broker.log().end()
                            || self.may_begin_at(&id, offset + 1, earlier);
                        assert!(
                            sound,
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
                    self.journal().position = Some((id.topic_id, offset));
                    sleep(Duration::from_millis(random.random_range(0..1500))).await;
                    earlier = self.archive_start(&id);
                    if random.random_ratio(1, 40) {
                        break;
                    } else if random.random_ratio(1, 8) {
                        consumer = self.connect(&id, isolation, max_bytes);
                    }
                }
            }
        }
    }

    /// Returns where the consumer goes on.
    fn note(&self, consumer: &Consumer, mut offset: Offset, fetched: &FetchedBatches) -> Offset {
        let (topic_id, isolation) = (consumer.id.topic_id, consumer.isolation);
        let visible = consumer::visible(fetched);
        let journal = &mut *self.journal();
        let is_filler = |header: &BatchHeader| {
            header.has(BatchHeader::CONTROL) && header.producer_id == ProducerId(-1)
        };
        for batch in fetched.batches().unwrap() {
            let header = batch.header;
            if header.count > 0 && !is_filler(&header) {
                journal.passed.push((topic_id, offset..header.base_offset, isolation));
                offset = header.next_offset();
                if isolation == Isolation::ReadCommitted && header.awaits_marker() {
                    journal.filtered.push((topic_id, header.base_offset, visible.contains(&batch)));
                }
            }
        }
        journal.passed.push((topic_id, offset..fetched.next_offset, isolation));
        journal.passed.retain(|(_, offsets, _)| !offsets.is_empty());
        fetched.next_offset
    }

    /// A consumer passes an offset only if a cleaner removed it, or its loss was accepted. So it
    /// never passes one that a tier or a pin holds, or that a replica supplies later.
    pub fn check(&self, cluster: &Cluster, accepted: &BTreeSet<(TopicId, Offset)>) {
        let journal = &mut *self.journal();
        let log = &cluster.logs[cluster.leader];
        let place = |offset| log.partition_point(|it: &Batch| it.header.next_offset() <= offset);
        let before_accepted = |topic_id, offset| {
            accepted.range((topic_id, offset)..(topic_id, Offset::MAX)).next().is_some()
        };
        // With keys the bucket compacts too, and the table read judges that.
        for (topic_id, offsets, isolation) in journal.passed.iter().filter(|_| !self.scenario.keys)
        {
            for offset in (offsets.start.0..offsets.end.0).map(Offset) {
                let here = (*topic_id, offset);
                // Its transaction's marker may be among the lost offsets.
                let withheld = *isolation == Isolation::ReadCommitted
                    && before_accepted(*topic_id, offset)
                    && (*topic_id != cluster.topic_id()
                        || log[place(offset)].header.awaits_marker());
                assert!(
                    cluster.cleaned.contains(&here) || accepted.contains(&here) || withheld,
                    "a consumer passed offset {offset} ({:?})",
                    self.scenario
                );
                if accepted.contains(&here) {
                    journal.tally.insert("accepted gap passed", 1);
                }
            }
        }
        for &(_, offset, shown) in journal.filtered.iter().filter(|it| it.0 == cluster.topic_id()) {
            let committed = tables::commits(log, place(offset));
            assert!(
                shown == committed || (!shown && before_accepted(cluster.topic_id(), offset)),
                "read_committed was wrong about offset {offset}"
            );
        }
    }

    /// A table built through the proxy equals one built from the whole log, from the same offset.
    /// The cluster stands still meanwhile, or Kafka itself would not promise that.
    pub async fn check_table(&self, cluster: &Cluster, max_bytes: i32) {
        let leader = &cluster.replicas[cluster.leader];
        let (id, end) = (leader.id.clone(), leader.high_watermark);
        let mut consumer = self.connect(&id, Isolation::ReadUncommitted, max_bytes);
        let start = self.earliest(&mut consumer).await;
        let (mut offset, mut records, mut first_at) = (start, Vec::new(), None);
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
            first_at = first_at.or((!records.is_empty()).then(Instant::now));
        }
        // The bucket holds a tombstone for two seconds, and a manifest is cached for over one.
        let log = &cluster.logs[cluster.leader];
        let ahead = offset > end || start > end;
        if ahead || first_at.is_some_and(|at| at.elapsed() > Duration::from_millis(800)) {
            return;
        }
        // The log may begin with offsets whose loss was accepted.
        let manifest = self.manifest(&id).unwrap_or_default();
        let lost = manifest.accepted().find(|accepted| accepted.contains(&start));
        let start = lost.map_or(start, |it| it.end.min(self.broker.log().start).max(start));
        let found: Table = consumer::table(records);
        assert_eq!(found, tables::of_log(log, start..end), "from {start} ({:?})", self.scenario);
        self.count(if start < self.broker.log().start {
            "table from both tiers"
        } else if self.archive_start(&id) < start {
            "table from the broker alone"
        } else {
            "table"
        });
    }
}
