//! Where the archive ends and the broker takes over. Offsets can be in neither tier there, and a
//! transaction can begin in one and end in the other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use moka::sync::Cache;
use tokio::time::Instant;

use super::upstream::Bounds;
use super::{Relay, Session};
use crate::archive::{Manifest, PartitionId};
use crate::broker::Outcome as Answer;
use crate::error::Result;
use crate::format::{Offset, Outcome, ProducerId, Timestamp, batches};
use crate::replay::{History, Isolation};

const SEARCH_STEP_BYTES: i32 = 1 << 20;

/// What this proxy has found out about each partition's seam, for one end of the archive.
pub struct Seams {
    missing_since: Cache<(PartitionId, Offset), Instant>,
    markers: Cache<(PartitionId, Offset), Markers>,
}

/// The markers of the archive's open transactions that were found in the broker's log.
#[derive(Clone)]
struct Markers {
    searched_to: Offset,
    outcomes: BTreeMap<ProducerId, Outcome>,
}

impl Default for Seams {
    fn default() -> Self {
        let idle = Duration::from_secs(24 * 3600);
        Self {
            missing_since: Cache::builder().max_capacity(100_000).time_to_idle(idle).build(),
            markers: Cache::builder().max_capacity(10_000).time_to_idle(idle).build(),
        }
    }
}

impl Relay {
    /// Whether offsets are in neither tier, and a pin may yet supply them.
    pub(super) fn awaits_sidecar(&self, history: &History, broker_start: Offset) -> bool {
        let (partition, end) = (&history.partition.id, history.manifest.next_offset);
        if end >= broker_start {
            return false;
        }
        let since = self.seams.missing_since.get_with((partition.clone(), end), || {
            tracing::error!(
                %partition, first = end.0, last = broker_start.0 - 1,
                "consumers are waiting for offsets that are in neither tier; check the sidecar",
            );
            Instant::now()
        });
        let waiting = since.elapsed() < self.settings.gap_wait;
        metrics::counter!("frostline_seam_waits_total").increment(waiting.into());
        waiting
    }
}

impl Session {
    /// A history that can be read at `offset`, which lies below the broker's log. Or else what
    /// to answer for now.
    pub(super) async fn bridge(
        &mut self,
        mut history: History,
        offset: Offset,
        broker: Bounds,
        isolation: Isolation,
    ) -> Result<Result<History, Answer>> {
        if offset < history.end(isolation) {
            return Ok(Ok(history));
        }
        let (relay, end) = (self.relay.clone(), history.manifest.next_offset);
        let key = (history.partition.id.clone(), end);
        let mut manifest = Manifest::clone(&history.manifest);
        if end < broker.start {
            if relay.awaits_sidecar(&history, broker.start) {
                return Ok(Err(Answer::Failed(ResponseError::KafkaStorageError)));
            }
            // Dated long ago, because the wait for it is over.
            manifest.skip_to(broker.start, Timestamp(0));
        } else {
            let known = relay.seams.markers.get(&key);
            let mut markers =
                known.unwrap_or(Markers { searched_to: end, outcomes: BTreeMap::new() });
            let blocking = |markers: &Markers| {
                let mut open = manifest.open_transactions.0.iter();
                open.any(|(producer, &first)| {
                    first <= offset && !markers.outcomes.contains_key(producer)
                })
            };
            if blocking(&markers) && markers.searched_to < broker.high_watermark {
                self.search_for_markers(&history, &mut markers).await?;
                relay.seams.markers.insert(key, markers.clone());
            }
            if blocking(&markers) {
                return Ok(Err(Answer::Later));
            }
            let outcome = |producer| markers.outcomes.get(&producer).copied();
            manifest.open_transactions.take(|producer| outcome(producer) == Some(Outcome::Commit));
            history.aborted_later =
                manifest.open_transactions.take(|producer| outcome(producer).is_some());
        }
        history.manifest = Arc::new(manifest);
        Ok(Ok(history))
    }

    /// Reads one more step of the broker's log. The broker's own list of aborts would be quicker,
    /// but a replica that joined after a transaction began does not list it.
    async fn search_for_markers(&mut self, history: &History, markers: &mut Markers) -> Result<()> {
        let id = &history.partition.id;
        let partition = FetchPartition::default()
            .with_partition(id.index.0)
            .with_fetch_offset(markers.searched_to.0)
            .with_partition_max_bytes(SEARCH_STEP_BYTES);
        let topic =
            FetchTopic::default().with_topic_id(id.topic_id.0).with_partitions(vec![partition]);
        let fetch =
            FetchRequest::default().with_max_bytes(SEARCH_STEP_BYTES).with_topics(vec![topic]);
        let answers = self.upstream.ask(&fetch, 13).await?.responses;
        let records =
            answers.into_iter().flat_map(|topic| topic.partitions).find_map(|p| p.records);
        for batch in batches(records.unwrap_or_default()).map_while(Result::ok) {
            // The cleaner may have removed a marker from a hole. The sidecar decides such cases.
            let contiguous = batch.header.base_offset <= markers.searched_to;
            let Some(marker) = batch.marker().ok().filter(|_| contiguous) else { break };
            let producer = batch.header.producer_id;
            if let Some(outcome) =
                marker.filter(|_| history.manifest.open_transactions.0.contains_key(&producer))
            {
                markers.outcomes.entry(producer).or_insert(outcome);
            }
            markers.searched_to = batch.header.next_offset();
        }
        Ok(())
    }
}
