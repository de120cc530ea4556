//! A bare protocol client, for what stock clients hide: error codes, addresses and exact sizes.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};

pub const LATEST: i64 = -1;
pub const EARLIEST: i64 = -2;

pub fn text(value: &str) -> StrBytes {
    StrBytes::from_string(value.to_owned())
}

pub struct Client(pub TcpStream);

pub fn fetch_request(topic: &str, offsets: impl IntoIterator<Item = (i32, i64)>) -> FetchRequest {
    let partitions = offsets.into_iter().map(|(partition, offset)| {
        FetchPartition::default()
            .with_partition(partition)
            .with_fetch_offset(offset)
            .with_partition_max_bytes(1 << 20)
    });
    let topic =
        FetchTopic::default().with_topic(text(topic).into()).with_partitions(partitions.collect());
    FetchRequest::default()
        .with_topics(vec![topic])
        .with_max_bytes(50 << 20)
        .with_max_wait_ms(500)
        .with_min_bytes(1)
}

pub fn produce_request(topic: &str, partition: i32, batch: Vec<u8>) -> ProduceRequest {
    let partition =
        PartitionProduceData::default().with_index(partition).with_records(Some(batch.into()));
    let topic = TopicProduceData::default()
        .with_name(text(topic).into())
        .with_partition_data(vec![partition]);
    ProduceRequest::default().with_acks(-1).with_timeout_ms(30_000).with_topic_data(vec![topic])
}

/// How many bytes of records a partition was answered with.
pub fn len(answer: &PartitionData) -> usize {
    answer.records.as_ref().map_or(0, Bytes::len)
}

impl Client {
    pub fn new(port: u16) -> Self {
        let socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        socket.set_nodelay(true).unwrap();
        Self(socket)
    }

    /// A client that may send large requests. The server requires a connection's first to be small.
    pub fn after_api_versions(port: u16) -> Self {
        let mut client = Self::new(port);
        client.call(&ApiVersionsRequest::default(), 0);
        client
    }

    pub fn send<T: Request>(&mut self, request: &T, version: i16) -> std::io::Result<()> {
        self.send_as("test", request, version)
    }

    fn send_as<T: Request>(
        &mut self,
        client_id: &str,
        request: &T,
        version: i16,
    ) -> std::io::Result<()> {
        let mut frame = Vec::new();
        let header =
            RequestHeader::default().with_request_api_key(T::KEY).with_request_api_version(version);
        header
            .with_client_id(Some(text(client_id)))
            .encode(&mut frame, T::header_version(version))
            .unwrap();
        request.encode(&mut frame, version).unwrap();
        self.0.write_all(&[&(frame.len() as u32).to_be_bytes(), &frame[..]].concat())
    }

    pub fn receive<T: Decodable + HeaderVersion>(&mut self, version: i16) -> Option<T> {
        let mut length = [0; 4];
        self.0.read_exact(&mut length).ok()?;
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        self.0.read_exact(&mut frame).ok()?;
        let mut frame = Bytes::from(frame);
        ResponseHeader::decode(&mut frame, T::header_version(version)).unwrap();
        Some(T::decode(&mut frame, version).unwrap())
    }

    /// `None` if the connection closes instead.
    pub fn try_call<T: Request>(&mut self, request: &T, version: i16) -> Option<T::Response> {
        self.send(request, version).ok()?;
        self.receive(version)
    }

    #[track_caller]
    pub fn call<T: Request>(&mut self, request: &T, version: i16) -> T::Response {
        self.try_call(request, version).expect("the connection closed")
    }

    /// Reads until the server closes. False if it never does.
    pub fn is_closed(&mut self) -> bool {
        let drained = std::io::copy(&mut self.0, &mut std::io::sink());
        drained.err().is_none_or(|cause| cause.kind() == std::io::ErrorKind::ConnectionReset)
    }

    pub fn log_in(mut self, user: &str, password: &str) -> Self {
        assert_eq!(
            self.call(&SaslHandshakeRequest::default().with_mechanism(text("PLAIN")), 1).error_code,
            0
        );
        let login = SaslAuthenticateRequest::default()
            .with_auth_bytes(format!("\0{user}\0{password}").into());
        assert_eq!(self.call(&login, 2).error_code, 0);
        self
    }

    pub fn metadata(&mut self, topic: Option<&str>) -> MetadataResponse {
        let topics = topic
            .map(|name| vec![MetadataRequestTopic::default().with_name(Some(text(name).into()))]);
        self.call(&MetadataRequest::default().with_topics(topics), 12)
    }

    pub fn list_offset(&mut self, topic: &str, partition: i32, query: i64) -> Result<i64, i16> {
        let partition =
            ListOffsetsPartition::default().with_partition_index(partition).with_timestamp(query);
        let topic = ListOffsetsTopic::default()
            .with_name(text(topic).into())
            .with_partitions(vec![partition]);
        let response = self.call(
            &ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]),
            7,
        );
        let answer = &response.topics[0].partitions[0];
        if answer.error_code == 0 { Ok(answer.offset) } else { Err(answer.error_code) }
    }

    pub fn fetch_all(&mut self, request: &FetchRequest) -> Vec<PartitionData> {
        self.call(request, 12).responses.remove(0).partitions
    }

    /// Repeats a fetch until it gives records or an error.
    pub fn fetch(&mut self, topic: &str, partition: i32, offset: i64) -> PartitionData {
        super::process::wait_for("records or an error", || {
            let answer = self.fetch_all(&fetch_request(topic, [(partition, offset)])).remove(0);
            (answer.error_code != 0 || len(&answer) > 0).then_some(answer)
        })
    }

    pub fn produce(&mut self, topic: &str, partition: i32, batch: Vec<u8>) {
        assert_eq!(
            self.call(&produce_request(topic, partition, batch), 9).responses[0]
                .partition_responses[0]
                .error_code,
            0
        );
    }

    pub fn delete_records(&mut self, topic: &str, partition: i32, offset: i64) -> i16 {
        self.delete_records_as("test", topic, partition, offset)
    }

    pub fn delete_records_as(
        &mut self,
        client_id: &str,
        topic: &str,
        partition: i32,
        offset: i64,
    ) -> i16 {
        let partition =
            DeleteRecordsPartition::default().with_partition_index(partition).with_offset(offset);
        let topic = DeleteRecordsTopic::default()
            .with_name(text(topic).into())
            .with_partitions(vec![partition]);
        let request =
            DeleteRecordsRequest::default().with_topics(vec![topic]).with_timeout_ms(30_000);
        self.send_as(client_id, &request, 2).unwrap();
        let response: DeleteRecordsResponse = self.receive(2).expect("the connection closed");
        response.topics[0].partitions[0].error_code
    }
}
