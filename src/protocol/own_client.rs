//! How Frostline's own client and Frostline's listeners recognise each other.
//!
//! DeleteRecords through the proxy trims the archive, so an eviction that went there would delete
//! both copies of a record. Each side therefore refuses the other, independently.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::SupportedFeatureKey;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::{
    ApiKey, ApiVersionsResponse, DeleteRecordsRequest, DeleteRecordsResponse,
};

use super::{Reply, Request, text};
use crate::base::Result;

/// The client id of Frostline's own requests.
pub const OWN_CLIENT_ID: &str = "frostline";
/// The feature that a listener adds to its ApiVersions response. No other client is shown it.
const LISTENER_FEATURE: &str = "frostline.listener";

/// Whether this answer to ApiVersions 3 or later came from, or through, a Frostline listener.
pub fn is_own_listener(response: &ApiVersionsResponse) -> bool {
    response.supported_features.iter().any(|feature| feature.name.as_str() == LISTENER_FEATURE)
}

impl Request {
    /// Encodes a listener's answer to this ApiVersions request.
    pub fn api_versions_reply(&self, mut response: ApiVersionsResponse) -> Result<Reply> {
        if self.client_id() == OWN_CLIENT_ID && self.version >= 3 {
            let feature = SupportedFeatureKey::default().with_name(text(LISTENER_FEATURE));
            response.supported_features.push(feature.with_min_version(1).with_max_version(1));
        }
        self.reply(&response)
    }

    /// The refusal, if this is a DeleteRecords from Frostline's own client.
    pub fn refuse_eviction(&self) -> Result<Option<Reply>> {
        if self.api != ApiKey::DeleteRecords || self.client_id() != OWN_CLIENT_ID {
            return Ok(None);
        }
        tracing::warn!(
            "refused DeleteRecords from the client id {OWN_CLIENT_ID:?}, which is eviction's; \
             cluster.bootstrap must name the brokers themselves"
        );
        let refusal = DeleteRecordsPartitionResult::default()
            .with_error_code(ResponseError::PolicyViolation.code())
            .with_low_watermark(-1);
        let topics = self.body::<DeleteRecordsRequest>()?.topics.into_iter().map(|topic| {
            let indexes = topic.partitions.iter().map(|asked| asked.partition_index);
            let results = indexes.map(|index| refusal.clone().with_partition_index(index));
            DeleteRecordsTopicResult::default()
                .with_partitions(results.collect())
                .with_name(topic.name)
        });
        self.reply(&DeleteRecordsResponse::default().with_topics(topics.collect())).map(Some)
    }
}
