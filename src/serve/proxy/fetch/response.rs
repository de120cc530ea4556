//! A broker's fetch response, while the proxy changes some of its partitions.

use kafka_protocol::messages::{FetchRequest, FetchResponse};

use crate::base::Result;
use crate::format::Offset;
use crate::log::RecordBytes;
use crate::protocol::{Reply, Request};
use crate::replay::Isolation;
use crate::serve::tiered::{HotOffsets, PartitionResult, fill};

/// A topic's place in the response, and a partition's place in that.
pub type Place = (usize, usize);

/// `records` mirrors the response's topics and partitions.
pub struct EditedFetchResponse {
    pub response: FetchResponse,
    pub records: Vec<Vec<Vec<RecordBytes>>>,
    pub isolation: Isolation,
    /// How many partitions no longer have the broker's answer.
    pub replaced: usize,
}

impl EditedFetchResponse {
    pub fn new(mut response: FetchResponse, isolation: Isolation) -> Self {
        let records = response.responses.iter_mut().map(|topic| {
            let each = topic.partitions.iter_mut().map(|partition| partition.records.take());
            each.map(|bytes| {
                bytes.into_iter().filter(|bytes| !bytes.is_empty()).map(RecordBytes::from).collect()
            })
            .collect()
        });
        Self { records: records.collect(), response, isolation, replaced: 0 }
    }

    pub fn len(&self) -> u64 {
        self.records.iter().flatten().flatten().map(RecordBytes::len).sum()
    }

    pub fn len_without(&self, places: &[Place]) -> u64 {
        self.len() - self.records_at(places).map(RecordBytes::len).sum::<u64>()
    }

    fn records_at(&self, places: &[Place]) -> impl Iterator<Item = &RecordBytes> {
        places.iter().flat_map(|&(topic, partition)| &self.records[topic][partition])
    }

    pub fn set(&mut self, (topic, partition): Place, outcome: PartitionResult) {
        let answer = &mut self.response.responses[topic].partitions[partition];
        self.records[topic][partition] = fill(answer, outcome, self.isolation);
        self.replaced += 1;
    }

    pub fn set_offsets(&mut self, (topic, partition): Place, hot: HotOffsets, start: Offset) {
        let answer = &mut self.response.responses[topic].partitions[partition];
        answer.high_watermark = hot.high_watermark.0;
        answer.last_stable_offset = hot.last_stable.0;
        answer.log_start_offset = start.min(hot.start).0;
    }

    fn error_codes(&self) -> impl Iterator<Item = i16> {
        let partitions = self.response.responses.iter().flat_map(|topic| &topic.partitions);
        partitions.map(|partition| partition.error_code).chain([self.response.error_code])
    }

    pub fn has_error(&self) -> bool {
        self.error_codes().any(|code| code != 0)
    }

    pub fn is_told_to_retry(&self) -> bool {
        self.error_codes().any(|code| code == PartitionResult::RETRY_ERROR.code())
    }

    /// Whether the broker has already used the one batch that may be too large, outside `places`.
    pub fn exceeds_limits_of(&self, fetch: &FetchRequest, places: &[Place]) -> bool {
        let limits =
            fetch.topics.iter().flat_map(|topic| &topic.partitions).map(|p| p.partition_max_bytes);
        let limit = limits.max().unwrap_or(0).min(fetch.max_bytes).max(0) as u64;
        let exceeds = |run: &&RecordBytes| run.len() > limit;
        self.records.iter().flatten().flatten().filter(exceeds).count()
            > self.records_at(places).filter(exceeds).count()
    }

    pub fn into_reply(self, request: &Request) -> Result<Reply> {
        request.fetch_reply(self.response, self.records.into_iter().flatten().collect())
    }
}
