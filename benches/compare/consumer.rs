//! The one consumer for every server: one fetch in flight, one buffer, and no work for each record.

use std::io::Read;
use std::ops::Range;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::{FetchRequest, FetchResponse, ResponseHeader};
use kafka_protocol::protocol::{Decodable, HeaderVersion};

use crate::batch::{Batch, CrcDigest};
use crate::data::{BATCH_BYTES, Data};
use crate::settings::MIB;
use crate::support::wire::{Client, fetch_request};
use crate::topics;

const VERSION: i16 = 16;
const PARTITION_LIMIT: u64 = 8 * MIB;
const STALL_TIMEOUT: Duration = Duration::from_secs(120);
/// A replay has at most this many consumers, which take partitions in turn.
const CONSUMERS: i32 = 4;

pub struct Consumer {
    pub client: Client,
    request: FetchRequest,
    buffer: Bytes,
}

impl Consumer {
    pub fn new(bootstrap: u16, topic: &str) -> Self {
        let (port, id) = topics::locate(bootstrap, topic);
        let mut request = fetch_request(topic, [(0, 0)]);
        request.topics[0].topic_id = id;
        request.topics[0].topic = Default::default();
        Self { client: Client::new(port), request, buffer: Bytes::new() }.limit(PARTITION_LIMIT)
    }

    pub fn limit(mut self, bytes: u64) -> Self {
        self.request.topics[0].partitions[0].partition_max_bytes = bytes as i32;
        self
    }

    /// Visits each batch that reaches into `offsets`.
    pub fn read(&mut self, partition: i32, offsets: Range<i64>, mut visit: impl FnMut(&Batch)) {
        let mut next = offsets.start;
        let mut progressed = Instant::now();
        while next < offsets.end {
            let records = self.fetch(partition, next);
            let mut rest = &records[..];
            while let Some(batch) = Batch::take(&mut rest) {
                assert!(batch.offsets.end > next, "offsets {:?} came again", batch.offsets);
                visit(&batch);
                next = batch.offsets.end;
                progressed = Instant::now();
                if next >= offsets.end {
                    break;
                }
            }
            assert!(
                progressed.elapsed() < STALL_TIMEOUT,
                "partition {partition} is stuck at {next}"
            );
        }
    }

    /// Reads a whole partition, and checks its offsets, count and bytes.
    pub fn replay(&mut self, data: &Data, partition: i32) {
        let mut next = 0;
        let mut digest = CrcDigest::default();
        self.read(partition, 0..data.end(), |batch| {
            assert_eq!(batch.offsets, next..next + i64::from(batch.count), "offsets are missing");
            next = batch.offsets.end;
            digest.add(batch.crc);
        });
        assert_eq!((next, digest), (data.end(), data.digest(partition)), "other records came back");
    }

    fn fetch(&mut self, partition: i32, offset: i64) -> Bytes {
        let asked = &mut self.request.topics[0].partitions[0];
        asked.partition = partition;
        asked.fetch_offset = offset;
        self.client.send(&self.request, VERSION).expect("an open connection");
        let mut frame = self.receive();
        ResponseHeader::decode(&mut frame, FetchResponse::header_version(VERSION))
            .expect("a response header");
        let mut response = FetchResponse::decode(&mut frame, VERSION).expect("a fetch response");
        assert_eq!(response.error_code, 0, "the fetch failed");
        let answer = response.responses.remove(0).partitions.remove(0);
        assert_eq!(answer.error_code, 0, "the fetch of partition {partition} at {offset} failed");
        answer.records.unwrap_or_default()
    }

    fn receive(&mut self) -> Bytes {
        let mut len = [0; 4];
        self.client.0.read_exact(&mut len).expect("a reply");
        let len = u32::from_be_bytes(len) as usize;
        // The last reply has been dropped, so this takes the buffer back without a copy.
        let mut buffer = BytesMut::from(std::mem::take(&mut self.buffer));
        if buffer.len() < len {
            buffer = BytesMut::zeroed(len + BATCH_BYTES as usize);
        }
        self.client.0.read_exact(&mut buffer[..len]).expect("a whole reply");
        self.buffer = buffer.freeze();
        self.buffer.slice(..len)
    }
}

/// Runs `work` on `count` threads at once, and passes on a panic.
pub fn in_parallel(count: i32, work: impl Fn(i32) + Sync) {
    std::thread::scope(|scope| {
        let work = &work;
        (0..count).for_each(|nth| drop(scope.spawn(move || work(nth))));
    });
}

/// Reads and checks a whole topic. Returns its bytes.
pub fn replay(bootstrap: u16, topic: &str, data: &Data) -> u64 {
    replay_with_limit(bootstrap, topic, data, PARTITION_LIMIT)
}

/// Fetches one batch at a time, because a replay has too few requests to warm up a JIT compiler.
pub fn warm_up(bootstrap: u16, topic: &str, data: &Data) {
    replay_with_limit(bootstrap, topic, data, BATCH_BYTES);
}

fn replay_with_limit(bootstrap: u16, topic: &str, data: &Data, limit: u64) -> u64 {
    in_parallel(data.partitions.min(CONSUMERS), |first| {
        let mut consumer = Consumer::new(bootstrap, topic).limit(limit);
        for partition in (first..data.partitions).step_by(CONSUMERS as usize) {
            consumer.replay(data, partition);
        }
    });
    data.bytes()
}
