//! DeleteRecords reaches the archive too, as under Kafka's own tiering, unless a topic's rule says
//! that it only frees the broker's disk.

use std::collections::{BTreeSet, HashMap};

use futures::StreamExt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};

use super::Proxy;
use crate::archive::PartitionId;
use crate::base::{Result, TopicName};
use crate::client::BrokerConnection;
use crate::format::{Offset, PartitionIndex};
use crate::maintain::trim_for_broker;
use crate::protocol::{Reply, Request};

const PARALLEL_TRIMS: usize = 16;

/// Forwards the request, and then trims the archive of each partition that the broker accepted it
/// for.
pub async fn delete_records(
    proxy: &Proxy,
    broker: &mut BrokerConnection,
    request: &Request,
) -> Result<Reply> {
    if let Some(refusal) = request.refuse_eviction()? {
        return Ok(refusal);
    }
    let asked: DeleteRecordsRequest = request.body()?;
    let offsets: HashMap<(&str, i32), i64> = (asked.topics.iter())
        .flat_map(|t| t.partitions.iter().map(|p| ((t.name.as_str(), p.partition_index), p.offset)))
        .collect();
    let trimming: BTreeSet<TopicName> = (asked.topics.iter())
        .filter_map(|topic| topic.name.parse().ok())
        .filter(|name| proxy.settings.topics.chooses(name))
        .filter(|name| proxy.settings.delete_records_trims.of(name).unwrap_or(true))
        .collect();

    // Topic ids are compared before and after, so that a topic which was recreated meanwhile is not
    // trimmed.
    broker.refresh_topic_ids(trimming.clone()).await?;
    let ids_before = broker.topics.ids.clone();
    let frame = broker.exchange(&request.frame).await?;
    let mut response: DeleteRecordsResponse = broker.parse(frame.bytes, request.version)?;
    drop(frame.lease);
    broker.refresh_topic_ids(trimming.clone()).await?;

    let mut trims = Vec::new();
    for topic in &mut response.topics {
        let Some(name) = topic.name.parse().ok().and_then(|name| trimming.get(&name)) else {
            continue;
        };
        let topic_id = broker.topics.ids.get(name).filter(|&id| ids_before.get(name) == Some(id));
        for answer in topic.partitions.iter_mut().filter(|answer| answer.error_code == 0) {
            // Retention may have taken the broker further than the client asked. -1 asks for all.
            let before = match offsets.get(&(name.as_str(), answer.partition_index)) {
                Some(-1) => answer.low_watermark,
                wanted => wanted.copied().unwrap_or(0).min(answer.low_watermark),
            };
            let index = PartitionIndex(answer.partition_index);
            let id = topic_id.map(|&topic_id| PartitionId::new(name.clone(), topic_id, index));
            trims.push(async move {
                match proxy.trim(id, Offset(before)).await {
                    Some(start) => answer.low_watermark = answer.low_watermark.min(start.0),
                    None => {
                        answer.error_code = ResponseError::KafkaStorageError.code();
                        answer.low_watermark = -1;
                    }
                }
            });
        }
    }
    futures::stream::iter(trims).buffer_unordered(PARALLEL_TRIMS).count().await;
    request.reply(&response)
}

impl Proxy {
    /// Trims the archive, and returns its new start. Returns `None` if the trim failed, or the
    /// topic's id is uncertain.
    async fn trim(&self, id: Option<PartitionId>, before: Offset) -> Option<Offset> {
        let id = id?;
        let archive = &self.tiers.catalog.archive;
        let result =
            async { trim_for_broker(&archive.locate(id.clone()).await?, before).await }.await;
        self.tiers.catalog.forget(&id);
        match &result {
            Ok(_) => tracing::info!(partition = %id, before = before.0, "DeleteRecords trimmed the archive"),
            Err(error) => self.tiers.problems.report(
                format_args!("DeleteRecords on {id}"),
                None,
                format_args!(
                    "the archive still has its records below {before}: {error}; repeat the request, \
                     or run `frostline trim`"
                ),
            ),
        }
        result.ok().map(|manifest| manifest.start_offset)
    }
}
