//! DeleteRecords may mean "erase this" or only "free the disk", so a setting for each topic says
//! whether it reaches the archive.

use std::collections::{BTreeSet, HashMap};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};

use super::{Relay, Session};
use crate::archive::{Change, PartitionId};
use crate::error::Result;
use crate::format::{Offset, PartitionIndex, TopicName};
use crate::wire::{Reply, Request};

impl Session {
    pub(super) async fn delete_records(&mut self, request: &Request) -> Result<Reply> {
        let asked: DeleteRecordsRequest = request.body()?;
        let offsets: HashMap<(&str, i32), i64> = (asked.topics.iter())
            .flat_map(|t| {
                t.partitions.iter().map(|p| ((t.name.as_str(), p.partition_index), p.offset))
            })
            .collect();
        let relay = self.relay.clone();
        let names = asked.topics.iter().filter_map(|topic| topic.name.parse().ok());
        let trimming: BTreeSet<TopicName> =
            names.filter(|name| relay.settings.delete_records_trims.of(name)).collect();

        // The same id before and after shows which topic the broker accepted this for.
        self.upstream.identify(trimming.clone()).await?;
        let earlier = self.upstream.ids.clone();
        let frame = self.upstream.exchange(&request.frame).await?;
        let mut response: DeleteRecordsResponse = self.upstream.parse(&frame, request.version)?;
        drop(frame.lease);
        self.upstream.identify(trimming.clone()).await?;

        for topic in &mut response.topics {
            let Ok(name) = topic.name.parse::<TopicName>() else { continue };
            for answer in topic.partitions.iter_mut().filter(|answer| answer.error_code == 0) {
                if !trimming.contains(&name) {
                    tracing::warn!(
                        topic = %name, partition = answer.partition_index,
                        "DeleteRecords freed the broker's disk, and the archive keeps those records; \
                         to trim it too, set delete_records_trims = true for this topic",
                    );
                    continue;
                }
                // Retention may have taken the broker further than the client asked. -1 asks for all.
                let wanted =
                    offsets.get(&(name.as_str(), answer.partition_index)).copied().unwrap_or(0);
                let before = Offset(if wanted == -1 {
                    answer.low_watermark
                } else {
                    wanted.min(answer.low_watermark)
                });
                let certain =
                    self.upstream.ids.get(&name).filter(|&id| earlier.get(&name) == Some(id));
                let index = PartitionIndex(answer.partition_index);
                let id =
                    certain.map(|&topic_id| PartitionId { topic: name.clone(), topic_id, index });
                if !relay.trim(id, before).await {
                    (answer.error_code, answer.low_watermark) =
                        (ResponseError::KafkaStorageError.code(), -1);
                }
            }
        }
        request.reply(&response)
    }
}

impl Relay {
    async fn trim(&self, id: Option<PartitionId>, before: Offset) -> bool {
        let Some(id) = id else { return false };
        let archive = &self.archived.catalog.archive;
        let trim = async {
            archive.prepare_for_writing().await?;
            // Created if need be, so that a sidecar that is behind never uploads those records.
            let partition = archive.partition(id.clone());
            let mut snapshot = partition.load_or_create(before, "").await?;
            partition.commit(&mut snapshot, &[Change::Trim { before }]).await
        };
        let result = trim.await;
        self.archived.catalog.forget(&id);
        match &result {
            Ok(_) => {
                tracing::info!(partition = %id, before = before.0, "DeleteRecords trimmed the archive")
            }
            Err(error) => {
                tracing::error!(partition = %id, %error, "DeleteRecords could not trim the archive")
            }
        }
        result.is_ok()
    }
}
