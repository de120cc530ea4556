//! Tells producers, in words that they print, that the archive is read-only.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::{InitProducerIdResponse, ProduceRequest, ProduceResponse};

use super::Session;
use crate::error::{Error, Result};
use crate::wire::{Reply, Request, text};

const READ_ONLY: &str =
    "This Frostline listener serves a read-only archive; produce to the Kafka cluster instead";

/// Grants an id that is never used, so that an idempotent producer gets as far as the refusal.
pub fn init_producer_id(request: &Request) -> Result<Reply> {
    request.reply(&InitProducerIdResponse::default().with_producer_id(0.into()))
}

impl Session<'_> {
    pub(super) fn refuse_produce(&self, request: &Request) -> Result<Reply> {
        let produce: ProduceRequest = request.body()?;
        if produce.acks == 0 {
            // With no reply to carry the error, a broker closes the connection.
            return Err(Error::refused(READ_ONLY));
        }
        let topics = produce.topic_data.into_iter().map(|topic| {
            let (error, message) = match self.access.may_write(&topic.name) {
                true => (ResponseError::PolicyViolation, Some(text(READ_ONLY))),
                false => (ResponseError::TopicAuthorizationFailed, None),
            };
            let refusal = PartitionProduceResponse::default()
                .with_error_code(error.code())
                .with_error_message(message)
                .with_base_offset(-1);
            let partitions =
                topic.partition_data.iter().map(|p| refusal.clone().with_index(p.index));
            TopicProduceResponse::default()
                .with_partition_responses(partitions.collect())
                .with_name(topic.name)
        });
        request.reply(&ProduceResponse::default().with_responses(topics.collect()))
    }
}
