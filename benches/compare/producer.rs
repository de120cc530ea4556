//! The one producer for every server: `acks=all`, and no copy of the records.

use std::collections::VecDeque;
use std::io::{IoSlice, Write};

use bytes::BufMut;
use kafka_protocol::messages::{ApiKey, ProduceResponse};

use crate::batch::{Body, HEADER, put_varint};
use crate::consumer::in_parallel;
use crate::data::Data;
use crate::support::wire::Client;
use crate::topics;

const VERSION: i16 = 12;
/// As in the stock clients.
const IN_FLIGHT: usize = 5;

pub struct Producer {
    client: Client,
    topic: String,
    sent: i32,
    /// The offset that each unanswered request must get.
    waiting: VecDeque<i64>,
}

impl Producer {
    pub fn new(bootstrap: u16, topic: &str) -> Self {
        let mut client = Client::new(topics::locate(bootstrap, topic).0);
        // Stock clients send a small request first, and a server may refuse a large first request.
        client.metadata(Some(topic));
        Self { client, topic: topic.to_owned(), sent: 0, waiting: VecDeque::new() }
    }

    /// `offset` is the base offset that the server must assign.
    pub fn send(&mut self, partition: i32, offset: i64, body: &Body) {
        if self.waiting.len() == IN_FLIGHT {
            self.receive();
        }
        let mut header = body.header(offset).0;
        // A client leaves the base offset at zero.
        header[..8].fill(0);
        let start = self.request_start(partition, HEADER + body.bytes.len());
        // The partition, the topic and the request each end with no tagged fields.
        let pieces = [&start[..], &header, &body.bytes, &[0; 3]];
        let len = (pieces.iter().map(|piece| piece.len()).sum::<usize>() as u32).to_be_bytes();
        let mut slices: Vec<_> = [&len[..]].into_iter().chain(pieces).map(IoSlice::new).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let written = self.client.0.write_vectored(rest).expect("an open connection");
            IoSlice::advance_slices(&mut rest, written);
        }
        self.sent += 1;
        self.waiting.push_back(offset);
    }

    pub fn flush(&mut self) {
        while !self.waiting.is_empty() {
            self.receive();
        }
    }

    /// All that comes before the records. The protocol crate's encoder would copy those.
    fn request_start(&self, partition: i32, records: usize) -> Vec<u8> {
        let mut out = Vec::with_capacity(64);
        out.put_i16(ApiKey::Produce as i16);
        out.put_i16(VERSION);
        out.put_i32(self.sent);
        // An empty client id, no tagged fields and no transactional id.
        out.put_bytes(0, 4);
        out.put_i16(-1);
        out.put_i32(60_000);
        // Compact lengths are one more than the count.
        out.put_u8(2);
        put_varint(&mut out, self.topic.len() as u64 + 1);
        out.put_slice(self.topic.as_bytes());
        out.put_u8(2);
        out.put_i32(partition);
        put_varint(&mut out, records as u64 + 1);
        out
    }

    fn receive(&mut self) {
        let response: ProduceResponse = self.client.receive(VERSION).expect("a reply");
        let answer = &response.responses[0].partition_responses[0];
        assert_eq!(answer.error_code, 0, "a produce failed: {:?}", answer.error_message);
        assert_eq!(Some(answer.base_offset), self.waiting.pop_front(), "it landed elsewhere");
    }
}

/// Fills an empty topic, on one connection for each partition. Returns the bytes.
pub fn load(bootstrap: u16, topic: &str, data: &Data) -> u64 {
    in_parallel(data.partitions, |partition| {
        let mut producer = Producer::new(bootstrap, topic);
        data.bodies(partition).for_each(|(offset, body)| producer.send(partition, offset, body));
        producer.flush();
    });
    data.bytes()
}
