//! Passes a large fetch response on while it arrives, parsing only the fields between its records.
//! The frame's length is sent first, so a field can be overwritten but never resized.

use kafka_protocol::ResponseError;

use super::session::NO_SESSION;
use crate::base::{Error, Result};
use crate::format::{Offset, PartitionIndex, TopicId};
use crate::protocol::Connection;
use crate::serve::proxy::live::FetchedTopic;

/// Records shorter than this are buffered with the fields around them.
const MIN_UNBUFFERED: usize = 32 << 10;
const MAX_BUFFERED: usize = 64 << 10;
/// No client knows this tag, so each skips it.
const UNKNOWN_TAG: u8 = 127;

/// One response on its way from the broker's connection to the client's.
pub struct StreamingFetchResponse<'a> {
    from: &'a mut Connection,
    to: &'a mut Connection,
    version: i16,
    /// The bytes of the frame that are not read yet.
    unread: usize,
    /// Read from the broker, and not yet sent to the client.
    buffer: Vec<u8>,
}

fn malformed() -> Error {
    Error::damaged("the broker's fetch response is malformed")
}

impl<'a> StreamingFetchResponse<'a> {
    pub fn new(from: &'a mut Connection, to: &'a mut Connection, len: usize, version: i16) -> Self {
        Self { from, to, version, unread: len, buffer: (len as u32).to_be_bytes().into() }
    }

    /// Forwards the response, with the session id that `session_id` gives for the broker's, and
    /// lowering each log start offset to `archive_start`. Returns whether any partition was
    /// OFFSET_OUT_OF_RANGE. That error is cleared, so the client sees a partition without records
    /// and asks again.
    pub async fn run(
        mut self,
        correlation_id: i32,
        session_id: impl FnOnce(i32) -> i32,
        mut archive_start: impl FnMut(FetchedTopic, PartitionIndex) -> Option<Offset>,
    ) -> Result<bool> {
        if i32::from_be_bytes(*self.field().await?) != correlation_id {
            return Err(Error::damaged("the broker answered another request"));
        }
        self.forward_tags().await?;
        // Throttle time, and later an error code.
        if self.version >= 7 {
            self.forward(6).await?;
            let field = self.field().await?;
            *field = session_id(i32::from_be_bytes(*field)).to_be_bytes();
        } else {
            self.forward(4).await?;
            session_id(NO_SESSION);
        }
        let mut out_of_range = false;
        for _ in 0..self.length::<4>().await? {
            let mut name = String::new();
            let mut id = TopicId(uuid::Uuid::nil());
            if self.version >= 13 {
                id.0 = uuid::Uuid::from_bytes(*self.field().await?);
            } else {
                let len = self.length::<2>().await?.min(MAX_BUFFERED);
                name = String::from_utf8_lossy(self.take(len).await?).into_owned();
            }
            for _ in 0..self.length::<4>().await? {
                out_of_range |= self
                    .partition(|index| archive_start(FetchedTopic { name: &name, id }, index))
                    .await?;
            }
            self.forward_tags().await?;
        }
        // The only tag here holds the brokers' real addresses. Without it, a client asks for
        // metadata.
        self.blank_tags().await?;
        if self.unread > 0 {
            return Err(malformed());
        }
        self.send().await?;
        self.to.flush().await.map(|()| out_of_range)
    }

    /// Forwards one partition. Returns whether it was OFFSET_OUT_OF_RANGE.
    async fn partition(
        &mut self,
        archive_start: impl FnOnce(PartitionIndex) -> Option<Offset>,
    ) -> Result<bool> {
        let index = PartitionIndex(i32::from_be_bytes(*self.field().await?));
        let error_code = self.field().await?;
        let out_of_range =
            i16::from_be_bytes(*error_code) == ResponseError::OffsetOutOfRange.code();
        if out_of_range {
            *error_code = [0; 2];
        }
        // High watermark and last stable offset.
        self.forward(16).await?;
        if self.version >= 5 {
            let field = self.field().await?;
            let start = i64::from_be_bytes(*field);
            let archived_from = if start > 0 { archive_start(index) } else { None };
            *field = archived_from.map_or(start, |from| from.0.min(start)).to_be_bytes();
        }
        for _aborted in 0..self.length::<4>().await? {
            self.forward(16).await?;
            self.forward_tags().await?;
        }
        // The preferred read replica.
        self.forward(if self.version >= 11 { 4 } else { 0 }).await?;
        let records = self.length::<4>().await?;
        self.forward(records).await?;
        self.forward_tags().await.map(|()| out_of_range)
    }

    async fn send(&mut self) -> Result<()> {
        self.to.write_all(&[&self.buffer], None).await.map(|()| self.buffer.clear())
    }

    /// Reads the next `len` bytes, which the caller may overwrite before they are sent.
    async fn take(&mut self, len: usize) -> Result<&mut [u8]> {
        self.unread = self.unread.checked_sub(len).ok_or_else(malformed)?;
        if self.buffer.len() >= MAX_BUFFERED {
            self.send().await?;
        }
        let start = self.buffer.len();
        self.buffer.resize(start + len, 0);
        self.from.read_exact(&mut self.buffer[start..]).await?;
        Ok(&mut self.buffer[start..])
    }

    async fn field<const N: usize>(&mut self) -> Result<&mut [u8; N]> {
        self.take(N).await?.try_into().map_err(|_| malformed())
    }

    /// Forwards `len` bytes unchanged.
    async fn forward(&mut self, len: usize) -> Result<()> {
        if len < MIN_UNBUFFERED {
            return self.take(len).await.map(drop);
        }
        self.unread = self.unread.checked_sub(len).ok_or_else(malformed)?;
        self.send().await?;
        self.from.pass(self.to, len).await
    }

    async fn varint(&mut self) -> Result<usize> {
        let mut value = 0;
        for shift in [0, 7, 14, 21, 28] {
            let [byte] = *self.field().await?;
            value |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(malformed())
    }

    /// Reads the length of an array, a string or bytes, which takes `N` bytes before version 12.
    /// Null counts as empty.
    async fn length<const N: usize>(&mut self) -> Result<usize> {
        if self.version >= 12 {
            return Ok(self.varint().await?.saturating_sub(1));
        }
        let bytes = *self.field::<N>().await?;
        Ok(if bytes[0] >= 0x80 {
            0
        } else {
            bytes.iter().fold(0, |value, &byte| value << 8 | usize::from(byte))
        })
    }

    async fn tag_count(&mut self) -> Result<usize> {
        if self.version >= 12 { self.varint().await } else { Ok(0) }
    }

    /// Forwards the tagged fields unchanged.
    async fn forward_tags(&mut self) -> Result<()> {
        for _ in 0..self.tag_count().await? {
            self.varint().await?;
            let len = self.varint().await?;
            self.forward(len).await?;
        }
        Ok(())
    }

    /// Overwrites tagged field 0 with zeros under an unknown tag. Any other tag is an error.
    async fn blank_tags(&mut self) -> Result<()> {
        for _ in 0..self.tag_count().await? {
            let tag @ [0] = self.field().await? else { return Err(malformed()) };
            *tag = [UNKNOWN_TAG];
            let len = self.varint().await?;
            for start in (0..len).step_by(MAX_BUFFERED) {
                self.take(MAX_BUFFERED.min(len - start)).await?.fill(0);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use kafka_protocol::messages::fetch_response::*;
    use kafka_protocol::messages::{FetchResponse, ResponseHeader};
    use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::protocol::text;

    async fn stream_response(frame: Vec<u8>, version: i16) -> (Result<bool>, Bytes) {
        let [(mut broker, from), (to, mut client)] = [(); 2].map(|()| tokio::io::duplex(4 << 20));
        broker.write_all(&frame).await.unwrap();
        drop(broker);
        let [mut from, mut to] =
            [from, to].map(|stream| Connection::new(Box::new(stream), std::time::Duration::MAX));
        let start = |topic: FetchedTopic, _| {
            (topic.name == "orders" || topic.id.0.as_u128() == 9).then_some(Offset(3))
        };
        let out_of_range = StreamingFetchResponse::new(&mut from, &mut to, frame.len(), version)
            .run(7, |id| id, start)
            .await;
        let mut received = Vec::new();
        drop(to);
        client.read_to_end(&mut received).await.unwrap();
        (out_of_range, received.into())
    }

    #[tokio::test]
    async fn every_version_passes_with_only_the_intended_fields_changed() {
        for version in 4..=18 {
            let response = |error_code, log_start: i64| {
                let aborted = vec![AbortedTransaction::default().with_first_offset(5)];
                let large = PartitionData::default()
                    .with_aborted_transactions(Some(aborted))
                    .with_records(Some(vec![1; 700_000].into()));
                let large = large.with_log_start_offset(if version >= 5 { log_start } else { -1 });
                let cold = PartitionData::default()
                    .with_error_code(error_code)
                    .with_aborted_transactions(None)
                    .with_records(None);
                let mut moved =
                    PartitionData::default().with_error_code(6).with_records(Some("small".into()));
                moved.current_leader.leader_epoch = if version >= 12 { 4 } else { -1 };
                let topic =
                    FetchableTopicResponse::default().with_partitions(vec![large, cold, moved]);
                let topic = if version >= 13 {
                    topic.with_topic_id(uuid::Uuid::from_u128(9))
                } else {
                    topic.with_topic(text("orders").into())
                };
                FetchResponse::default().with_responses(vec![topic.clone(), topic])
            };
            let endpoints = Vec::from_iter(
                (version >= 16).then(|| NodeEndpoint::default().with_host(text("hidden-host"))),
            );
            let mut frame = Vec::new();
            let header_version = FetchResponse::header_version(version);
            ResponseHeader::default()
                .with_correlation_id(7)
                .encode(&mut frame, header_version)
                .unwrap();
            response(1, 100).with_node_endpoints(endpoints).encode(&mut frame, version).unwrap();

            let (out_of_range, mut received) = stream_response(frame.clone(), version).await;
            assert!(
                out_of_range.unwrap()
                    && !String::from_utf8_lossy(&received).contains("hidden-host")
            );
            assert_eq!(received.split_to(4), (frame.len() as u32).to_be_bytes()[..]);
            ResponseHeader::decode(&mut received, header_version).unwrap();
            let passed = FetchResponse::decode(&mut received, version).unwrap();
            assert!(
                passed.with_unknown_tagged_fields(Default::default()) == response(0, 3)
                    && received.is_empty(),
                "version {version}"
            );
            for len in [3, 30, 5000, frame.len() - 1] {
                assert!(stream_response(frame[..len].to_vec(), version).await.0.is_err());
            }
        }
    }
}
