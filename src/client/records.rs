//! Writes and reads one partition's records, at its leader.

use std::ops::Range;

use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest};
use serde::{Deserialize, Serialize};

use super::create::BROKER_TIMEOUT_MILLIS;
use super::own_client::{check_write, unanswered};
use super::{BrokerReplica, Client, Leader, OffsetQuery, TopicPartition};
use crate::base::{Error, Result};
use crate::format::{Batch, Offset, ProducerId, batches};
use crate::protocol::text;

const ACKS_ALL: i16 = -1;
const FETCH_BYTES: u64 = 4 << 20;

/// An idempotent producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Producer {
    pub id: ProducerId,
    pub epoch: i16,
}

impl Client {
    pub async fn new_producer(&self) -> Result<Producer> {
        let request = InitProducerIdRequest::default()
            .with_transactional_id(None)
            .with_transaction_timeout_ms(i32::MAX);
        let response = self.ask(None, &request).await?;
        check_write("InitProducerId", response.error_code, None)?;
        Ok(Producer { id: ProducerId(response.producer_id.0), epoch: response.producer_epoch })
    }

    /// Sends `batch` once, and returns its first offset when every in-sync replica has it.
    pub async fn produce(
        &self,
        leader: Leader,
        (topic, index): &TopicPartition,
        batch: &Batch,
    ) -> Result<Offset> {
        let data = PartitionProduceData::default()
            .with_index(index.0)
            .with_records(Some(batch.bytes.clone()));
        let data = TopicProduceData::default()
            .with_name(text(topic).into())
            .with_partition_data(vec![data]);
        let request = ProduceRequest::default()
            .with_acks(ACKS_ALL)
            .with_timeout_ms(BROKER_TIMEOUT_MILLIS)
            .with_topic_data(vec![data]);
        let response = self.ask_once(Some(leader.node), &request).await?;
        let answer = response.responses.first().and_then(|it| it.partition_responses.first());
        let answer = answer.ok_or_else(|| unanswered("Produce"))?;
        check_write("Produce", answer.error_code, answer.error_message.as_deref())?;
        Ok(Offset(answer.base_offset))
    }

    /// The next whole batches from `offset` on.
    pub async fn fetch_from_leader(
        &self,
        partition: &TopicPartition,
        offset: Offset,
    ) -> Result<Vec<Batch>> {
        let (topic_id, Leader { node, epoch }) = self.find_topic_id_and_leader(partition).await?;
        let replica = BrokerReplica { partition, topic_id, node, leader_epoch: epoch };
        let fetched = self.fetch(replica, offset, FETCH_BYTES).await?;
        Ok(batches(fetched.records).map_while(Result::ok).collect())
    }

    /// From the log's start to its high watermark.
    pub async fn log_offsets(
        &self,
        leader: Leader,
        partition: &TopicPartition,
    ) -> Result<Range<Offset>> {
        let ask = async |query| {
            let found =
                self.list_offsets(leader.node, &[(partition, leader.epoch, query)]).await?.pop();
            let found = found.transpose()?.flatten();
            found.map(|(offset, _)| offset).ok_or_else(|| unanswered("ListOffsets"))
        };
        Ok(ask(OffsetQuery::LogStart).await?..ask(OffsetQuery::HighWatermark).await?)
    }

    /// Like `log_offsets`, but fails as `Unavailable` while the leader has records that are not
    /// committed yet, and may still be.
    pub async fn settled_offsets(
        &self,
        leader: Leader,
        partition: &TopicPartition,
    ) -> Result<Range<Offset>> {
        let offsets = self.log_offsets(leader, partition).await?;
        let mut session = self.session(Some(leader.node)).await?;
        let found = session.epoch_ends(&[(partition, leader.epoch, leader.epoch)]).await?.pop();
        self.release(Some(leader.node), session);
        match found.ok_or_else(|| unanswered("OffsetForLeaderEpoch"))??.end == offsets.end {
            true => Ok(offsets),
            false => Err(Error::unavailable("its last records are not committed yet")),
        }
    }
}
