//! A broker's fetch response, while the proxy changes some of its partitions.

use kafka_protocol::messages::FetchResponse;

use crate::base::Result;
use crate::format::Offset;
use crate::log::RecordBytes;
use crate::protocol::{Reply, Request};
use crate::replay::Isolation;
use crate::serve::tiered::{HotOffsets, PartitionResult, fill};

/// Where a partition is in the response, as two indexes.
#[derive(Clone, Copy)]
pub struct PartitionSlot {
    pub topic: usize,
    pub partition: usize,
}

/// A fetch response whose records are held separately, so that they need not be copied.
pub struct EditedFetchResponse {
    pub response: FetchResponse,
    /// Indexed like the topics and partitions of `response`.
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

    /// The size of all records in bytes.
    pub fn len(&self) -> u64 {
        self.records.iter().flatten().flatten().map(RecordBytes::len).sum()
    }

    pub fn len_without(&self, slots: &[PartitionSlot]) -> u64 {
        self.len() - self.records_at(slots).map(RecordBytes::len).sum::<u64>()
    }

    fn records_at(&self, slots: &[PartitionSlot]) -> impl Iterator<Item = &RecordBytes> {
        slots.iter().flat_map(|&PartitionSlot { topic, partition }| &self.records[topic][partition])
    }

    /// Replaces the broker's answer for one partition.
    pub fn set(
        &mut self,
        PartitionSlot { topic, partition }: PartitionSlot,
        outcome: PartitionResult,
    ) {
        let answer = &mut self.response.responses[topic].partitions[partition];
        self.records[topic][partition] = fill(answer, outcome, self.isolation);
        self.replaced += 1;
    }

    /// Sets one partition's offsets to the hot tier's, but lowers the log start to `start`.
    pub fn set_offsets(
        &mut self,
        PartitionSlot { topic, partition }: PartitionSlot,
        hot: HotOffsets,
        start: Offset,
    ) {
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

    pub fn has_retry_error(&self) -> bool {
        self.error_codes().any(|code| code == PartitionResult::RETRY_ERROR.code())
    }

    /// Whether a partition outside `slots` already has the one batch that may exceed `limit`.
    pub fn exceeds(&self, limit: u64, slots: &[PartitionSlot]) -> bool {
        let exceeds = |run: &&RecordBytes| run.len() > limit;
        self.records.iter().flatten().flatten().filter(exceeds).count()
            > self.records_at(slots).filter(exceeds).count()
    }

    pub fn into_reply(self, request: &Request) -> Result<Reply> {
        request.fetch_reply(self.response, self.records.into_iter().flatten().collect())
    }
}
