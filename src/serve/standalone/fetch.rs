//! Fetch. Sessions are declined, so every request names all of its partitions.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::{StandaloneSession, TopicRef, epochs};
use crate::archive::PartitionId;
use crate::base::Result;
use crate::embedded::LocalPartition;
use crate::format::{LeaderEpoch, Offset, PartitionIndex, TopicId};
use crate::log::{MIN_SENDFILE_BYTES, RecordBytes};
use crate::protocol::{Reply, Request};
use crate::replay::{Isolation, ReadLimit};
use crate::serve::tiered::{
    FetchLimits, HotTier, MAX_FETCH_BYTES, PartitionFetch, PartitionResult, RETRY_PAUSE,
    TieredAnswer, fetch_deadlines, fill, isolation,
};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Where one partition's records come from.
enum FetchSource {
    /// With the leader epoch that the client sent.
    Archive(PartitionFetch, LeaderEpoch),
    Local {
        partition: Arc<LocalPartition>,
        offset: Offset,
        max_bytes: u64,
    },
    /// Nothing is read, because the look-up failed or timed out.
    Nowhere(PartitionResult),
}

/// One partition's part of the reply.
struct PartitionSlot {
    answer: PartitionData,
    records: Vec<RecordBytes>,
    /// Whether waiting could add nothing: the read failed, or it returned records and more are
    /// ready.
    complete: bool,
}

impl PartitionSlot {
    fn fill(&mut self, outcome: PartitionResult, isolation: Isolation) {
        let end = if isolation == Isolation::ReadCommitted {
            self.answer.last_stable_offset
        } else {
            self.answer.high_watermark
        };
        self.complete = match &outcome {
            PartitionResult::FetchedBatches(fetched) => {
                fetched.len() > 0 && fetched.next_offset.0 < end
            }
            other => matches!(other, PartitionResult::Failed(_)),
        };
        self.records = fill(&mut self.answer, outcome, isolation);
    }

    fn set_offsets(&mut self, start: Offset, last_stable: Offset, end: Offset) {
        self.answer.log_start_offset = start.0;
        self.answer.last_stable_offset = last_stable.0;
        self.answer.high_watermark = end.0;
    }

    /// On a bucket-only listener, the offsets and the leader epoch come from the manifest.
    fn fill_from_archive(
        &mut self,
        wanted: &PartitionFetch,
        epoch: LeaderEpoch,
        answer: TieredAnswer,
        isolation: Isolation,
    ) {
        let mut outcome = answer.outcome.unwrap_or(PartitionResult::Later);
        if let Some(manifest) = answer.manifest.filter(|_| wanted.hot.is_none()) {
            self.set_offsets(
                manifest.start_offset,
                manifest.last_stable_offset(),
                manifest.next_offset,
            );
            if let Err(fenced) = epochs::check_archive(epoch, &manifest) {
                outcome = PartitionResult::Failed(fenced);
            }
        }
        self.fill(outcome, isolation);
    }
}

fn bytes_in(slots: &[PartitionSlot]) -> u64 {
    slots.iter().flat_map(|slot| &slot.records).map(RecordBytes::len).sum()
}

impl StandaloneSession<'_> {
    pub(super) async fn fetch(&mut self, request: &Request) -> Result<Reply> {
        let fetch: FetchRequest = request.body()?;
        if fetch.session_id != 0 && fetch.session_epoch > 0 {
            let code = ResponseError::FetchSessionIdNotFound.code();
            return request.reply(&FetchResponse::default().with_error_code(code));
        }
        let server = self.server;
        let user = self.access.user().map(|user| user.name.as_str());
        server.tiers.identify(&mut self.reader, user, request.client_id());
        let (poll_until, deadline) = fetch_deadlines(&fetch);
        loop {
            // Subscribe before the read, so that a flush during the read still ends the wait.
            let flushed = server.embedded.as_ref().map(|embedded| embedded.flushed.notified());
            let slots = self.read_once(&fetch, request.version, deadline).await?;
            let bytes = bytes_in(&slots);
            if slots.iter().any(|slot| slot.complete)
                || bytes as i64 >= fetch.min_bytes.into()
                || Instant::now() >= poll_until
            {
                let must_retry = |slot: &PartitionSlot| {
                    slot.answer.error_code == PartitionResult::RETRY_ERROR.code()
                };
                if bytes == 0 && slots.iter().any(must_retry) {
                    sleep(RETRY_PAUSE).await;
                }
                let (answers, records): (Vec<_>, _) =
                    slots.into_iter().map(|slot| (slot.answer, slot.records)).unzip();
                let mut answers = answers.into_iter();
                let topics = fetch.topics.iter().map(|topic| {
                    FetchableTopicResponse::default()
                        .with_topic(topic.topic.clone())
                        .with_topic_id(topic.topic_id)
                        .with_partitions(answers.by_ref().take(topic.partitions.len()).collect())
                });
                let response = FetchResponse::default().with_responses(topics.collect());
                return request.fetch_reply(response, records);
            }
            drop(slots);
            let next_poll = poll_until.min(Instant::now() + POLL_INTERVAL);
            match flushed.filter(|_| bytes == 0) {
                Some(flushed) => drop(timeout_at(next_poll, flushed).await),
                None => sleep_until(next_poll).await,
            }
        }
    }

    /// Reads each partition once, without waiting for new records.
    async fn read_once(
        &mut self,
        fetch: &FetchRequest,
        version: i16,
        deadline: Instant,
    ) -> Result<Vec<PartitionSlot>> {
        let isolation = isolation(fetch.isolation_level);
        let mut embedded = self.server.embedded.as_deref();
        // A slow store must not hold up what is on the local disk.
        let deadline = if embedded.is_some() {
            deadline.min(Instant::now() + POLL_INTERVAL)
        } else {
            deadline
        };
        let mut lookups = Vec::new();
        for topic in &fetch.topics {
            lookups.extend(
                topic
                    .partitions
                    .iter()
                    .map(|asked| self.prepare_slot(topic, asked, version, deadline)),
            );
        }
        let (mut slots, sources): (Vec<_>, Vec<_>) = join_all(lookups).await.into_iter().unzip();
        let max_bytes = (fetch.max_bytes.max(0) as u64).min(MAX_FETCH_BYTES);
        let mut round = FetchLimits { isolation, max_bytes, may_exceed: true, deadline };
        let mut memory = self.server.tiers.memory.reply_share().max(1);
        // For each of `wanted`, the index of its slot and the client's leader epoch.
        let mut archive_slots = Vec::new();
        let mut wanted = Vec::new();
        for (index, source) in sources.into_iter().enumerate() {
            let outcome = match source {
                FetchSource::Nowhere(outcome) => outcome,
                FetchSource::Archive(each, epoch) => {
                    archive_slots.push((index, epoch));
                    wanted.push(each);
                    continue;
                }
                FetchSource::Local { partition, offset, max_bytes } => {
                    self.read_local(&partition, offset, max_bytes, &round, &mut memory).await
                }
            };
            round.max_bytes = round.max_bytes.saturating_sub(outcome.len());
            round.may_exceed &= outcome.len() == 0;
            slots[index].fill(outcome, isolation);
        }
        let hot = embedded.as_mut().map(|it| it as &mut dyn HotTier);
        let answers = self.server.tiers.fetch(&mut self.reader, hot, &wanted, &round).await?;
        for (((index, epoch), wanted), answer) in
            archive_slots.into_iter().zip(&wanted).zip(answers)
        {
            slots[index].fill_from_archive(wanted, epoch, answer, isolation);
        }
        Ok(slots)
    }

    /// Reads from the embedded log. `memory` is how many more bytes this reply may copy into
    /// memory. Large reads are sent straight from the file, and do not count.
    async fn read_local(
        &self,
        partition: &LocalPartition,
        offset: Offset,
        max_bytes: u64,
        round: &FetchLimits,
        memory: &mut u64,
    ) -> PartitionResult {
        if offset >= partition.offsets().end(round.isolation) || *memory == 0 {
            return PartitionResult::Later;
        }
        // Only a reply without records waits for memory, so that no fetch waits while it holds
        // some.
        let wait_until = if round.may_exceed { round.deadline } else { Instant::now() };
        let Ok(lease) =
            timeout_at(wait_until, self.server.tiers.memory.lease(MIN_SENDFILE_BYTES)).await
        else {
            return PartitionResult::Later;
        };
        let limit =
            ReadLimit { bytes: max_bytes.min(round.max_bytes), at_least_one: round.may_exceed };
        match partition.read(offset, round.isolation, limit) {
            Ok(mut fetched) => {
                if let Some(RecordBytes::Memory(bytes)) = fetched.records.first_mut() {
                    *bytes = lease.attach(bytes.clone());
                    *memory = memory.saturating_sub(MIN_SENDFILE_BYTES);
                }
                PartitionResult::FetchedBatches(fetched)
            }
            // The offset was just evicted. The next read finds it in the archive.
            Err(ResponseError::OffsetOutOfRange) => PartitionResult::Later,
            Err(error) => PartitionResult::Failed(error),
        }
    }

    async fn prepare_slot(
        &self,
        topic: &FetchTopic,
        asked: &FetchPartition,
        version: i16,
        deadline: Instant,
    ) -> (PartitionSlot, FetchSource) {
        let topic_ref = if version >= 13 {
            TopicRef::Id(TopicId(topic.topic_id))
        } else {
            TopicRef::Name(&topic.topic)
        };
        let answer =
            PartitionData::default().with_partition_index(asked.partition).with_high_watermark(-1);
        let mut slot = PartitionSlot { answer, records: Vec::new(), complete: false };
        let source =
            match timeout_at(deadline, self.choose_source(topic_ref, asked, &mut slot)).await {
                Ok(found) => found
                    .unwrap_or_else(|error| FetchSource::Nowhere(PartitionResult::Failed(error))),
                Err(_) => FetchSource::Nowhere(PartitionResult::Later),
            };
        (slot, source)
    }

    /// Like `partition`, but the longer a reader has waited at one offset, the less often the topic
    /// is reloaded from the store.
    async fn fetched_partition(
        &self,
        topic_ref: TopicRef<'_>,
        asked: &FetchPartition,
    ) -> Result<PartitionId, ResponseError> {
        let catalog = &self.server.tiers.catalog;
        let index = PartitionIndex(asked.partition);
        let last_known = self.topic(topic_ref, catalog.idle_topic_freshness(Duration::MAX)).await;
        let idle = match last_known.map(|topic| topic.partition(index)) {
            Ok(Some(id)) => self.reader.idle(&id, Offset(asked.fetch_offset)),
            Err(error @ PartitionResult::RETRY_ERROR) => return Err(error),
            _ => Duration::ZERO,
        };
        let topic = self.topic(topic_ref, catalog.idle_topic_freshness(idle)).await?;
        topic.partition(index).ok_or(ResponseError::UnknownTopicOrPartition)
    }

    /// Decides which tier has the offset. Also writes the embedded log's offsets into `slot`.
    async fn choose_source(
        &self,
        topic_ref: TopicRef<'_>,
        asked: &FetchPartition,
        slot: &mut PartitionSlot,
    ) -> Result<FetchSource, ResponseError> {
        let id = self.fetched_partition(topic_ref, asked).await?;
        let offset = Offset(asked.fetch_offset);
        let epoch = LeaderEpoch(asked.current_leader_epoch);
        let max_bytes = asked.partition_max_bytes.max(0) as u64;
        let mut hot = None;
        if let Some(partition) = self.local_partition(&id, epoch)? {
            let offsets = partition.offsets();
            slot.set_offsets(offsets.deleted_to, offsets.last_stable, offsets.high_watermark);
            // An acks=1 producer learns an offset a moment before it is flushed.
            if !(offsets.deleted_to..=partition.log.next_offset()).contains(&offset) {
                return Err(ResponseError::OffsetOutOfRange);
            } else if offset >= offsets.start {
                return Ok(FetchSource::Local { partition, offset, max_bytes });
            }
            hot = Some(offsets);
        }
        Ok(FetchSource::Archive(
            PartitionFetch { id, offset, max_bytes, hot, cleaned: false, bypass: None },
            epoch,
        ))
    }
}
