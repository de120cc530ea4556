//! Keyed records, in a `compact,delete` topic with an eager cleaner and in a twin that keeps its
//! whole log.
//!
//! The cleaner never touches the active segment. So a caller that lets the archive catch up before
//! each new segment knows that the archive saw every tombstone, and the tables must be equal.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::answers::Query;
use super::writer::{CODECS, NewRecord, Writer, first_timestamp, random_text};
use crate::support::clients::{COMMITTED, UNCOMMITTED};
use crate::support::kafka::Kafka;
use crate::support::process::wait_until;
use crate::support::readers::{Reader, Start, in_parallel};
use crate::support::wire::{Client, EARLIEST};

pub const WHOLE: &str = "profiles-whole";
pub const COMPACTED: &str = "profiles-compacted";
pub const TOPICS: [&str; 2] = [WHOLE, COMPACTED];

/// The broker rolls when a record is this much later than the segment's first.
const SEGMENT_MS: i64 = 10_000;

pub struct Workload<'a> {
    kafka: &'a Kafka,
    random: StdRng,
    /// The active segment's records are dated a little after this.
    timestamp: i64,
    /// The base offset of every segment written, the active one included.
    base_offsets: Vec<i64>,
    next_offset: i64,
    /// Each key that has been given a value, and the offset of its first value.
    keys: Vec<(String, i64)>,
    broker_start: i64,
    /// The tombstones for keys whose values are in the deleted prefix.
    prefix_tombstones: std::ops::Range<i64>,
}

impl<'a> Workload<'a> {
    pub fn create(kafka: &'a Kafka, seed: u64) -> Self {
        kafka.create_topic(WHOLE, 1, &[("retention.ms", "-1")]);
        let configs = [
            ("cleanup.policy", "compact,delete"),
            ("retention.ms", "-1"),
            ("delete.retention.ms", "0"),
            ("min.cleanable.dirty.ratio", "0"),
            ("segment.ms", &SEGMENT_MS.to_string()),
            ("internal.segment.bytes", "32768"),
        ];
        kafka.create_topic(COMPACTED, 1, &configs);
        Self {
            kafka,
            random: StdRng::seed_from_u64(seed),
            timestamp: first_timestamp(),
            base_offsets: Vec::new(),
            next_offset: 0,
            keys: Vec::new(),
            broker_start: 0,
            prefix_tombstones: 0..0,
        }
    }

    pub fn ends(&self) -> Vec<i64> {
        vec![self.next_offset]
    }

    /// Rolls, writes new keys and changes to old ones, and waits until all below them is cleaned.
    pub fn write_segment(&mut self, writer: &mut Writer) {
        self.timestamp += 2 * SEGMENT_MS;
        let base_offset = self.next_offset;
        self.base_offsets.push(base_offset);
        // This never changes and fills over half a segment, so the cleaner cannot join two.
        let large = self.value_for(&format!("large{base_offset}"), 17_000..18_000);
        self.send(writer, "none", &[large]);
        let keys: Vec<_> =
            (self.next_offset..).take(24).map(|at| (format!("user{at}"), at)).collect();
        let records: Vec<_> = keys.iter().map(|(key, _)| self.value_for(key, 1..100)).collect();
        let codec = CODECS.choose(&mut self.random).unwrap();
        self.send(writer, codec, &records);
        self.keys.extend(keys);
        self.write_changes(writer);
        if base_offset > 0 {
            self.kafka.ids().for_each(|id| self.wait_for_cleaner(id, base_offset));
        }
    }

    fn wait_for_cleaner(&self, broker: i32, offset: i64) {
        let log_dir = self.kafka.log_dir(broker);
        wait_until("the cleaner", || {
            let checkpoint = std::fs::read_to_string(log_dir.join("cleaner-offset-checkpoint"));
            checkpoint.is_ok_and(|text| text.contains(&format!("\n{COMPACTED} 0 {offset}\n")))
        });
        // The cleaner must not have joined segments: the test needs holes at the end of a file.
        for base_offset in self.base_offsets.iter().filter(|&&base| base >= self.broker_start) {
            let segment = log_dir.join(format!("{COMPACTED}-0/{base_offset:020}.log"));
            assert!(segment.exists(), "no segment starts at {base_offset}");
        }
    }

    /// Updates and tombstones, in every codec, without a roll.
    pub fn write_changes(&mut self, writer: &mut Writer) {
        for codec in CODECS {
            let count = self.random.random_range(1..=4);
            let records: Vec<_> = (0..count).map(|_| self.random_change()).collect();
            self.send(writer, codec, &records);
        }
        // Even on Kafka, kafka-go can stall where a segment's last batch has lost its last records.
        let lasting = self.value_for(&format!("lasting{}", self.next_offset), 1..10);
        self.send(writer, "none", &[lasting]);
        // The next segment outdates this batch, so that every cleaned segment ends in a hole.
        let last = self.value_for("last", 1..10);
        self.send(writer, "none", &[last]);
    }

    /// Deletes a prefix on the broker, and then some keys whose first values were in it. There must
    /// be four segments.
    pub fn delete_prefix_and_some_of_its_keys(&mut self, writer: &mut Writer) {
        self.broker_start =
            self.random.random_range(self.base_offsets[1] + 1..self.base_offsets[3]);
        let leader = self.kafka.port(self.kafka.leader(COMPACTED, 0).unwrap());
        assert_eq!(Client::new(leader).delete_records(COMPACTED, 0, self.broker_start), 0);
        TOPICS.iter().for_each(|topic| self.kafka.move_leader(topic, 0));

        let in_prefix = self.keys.partition_point(|(_, offset)| *offset < self.broker_start);
        let mut tombstones = Vec::new();
        for remaining in (in_prefix - 10..in_prefix).rev() {
            // No later change brings the key back.
            let (key, _) = self.keys.remove(self.random.random_range(0..=remaining));
            tombstones.push(self.record(&key, None));
        }
        let first = self.next_offset;
        self.send(writer, "none", &tombstones);
        self.prefix_tombstones = first..self.next_offset;
        self.write_changes(writer);
    }

    /// Every client reads the broker's own log, which also shows that each can read a cleaned one.
    pub fn assert_broker_lost_prefix_and_tombstones(&self, readers: &mut [Reader]) {
        assert_eq!(self.kafka.offsets(COMPACTED, 1, EARLIEST), [self.broker_start]);
        let port = self.kafka.port(1);
        let last_offset = self.next_offset - 1;
        in_parallel(readers, |reader| {
            let records = reader.read(port, COMPACTED, 0, COMMITTED, Start::Earliest, last_offset);
            let left =
                records.iter().find(|record| self.prefix_tombstones.contains(&record.offset));
            assert_eq!(left, None, "the cleaner kept a tombstone");
        });
    }

    /// A seek by time may rightly find another record in a cleaned log, so there is none here.
    pub fn choose_queries(&mut self) -> Vec<Query> {
        let mut queries = Vec::new();
        for isolation in [COMMITTED, UNCOMMITTED] {
            let starts = [
                Start::Earliest,
                Start::Offset(self.random.random_range(0..self.broker_start)),
                Start::Offset(self.random.random_range(self.broker_start..self.next_offset)),
            ];
            let last_offset = self.next_offset - 1;
            queries.extend(starts.map(|start| Query {
                partition: 0,
                isolation,
                start,
                last_offset,
            }));
        }
        queries
    }

    fn random_change(&mut self) -> NewRecord {
        let key = self.keys.choose(&mut self.random).unwrap().0.clone();
        if self.random.random_bool(0.4) {
            self.record(&key, None)
        } else {
            self.value_for(&key, 1..100)
        }
    }

    /// The value is never empty, because kafka-go would show that as a tombstone.
    fn value_for(&mut self, key: &str, length: std::ops::Range<usize>) -> NewRecord {
        let value = random_text(&mut self.random, length);
        self.record(key, Some(value))
    }

    fn record(&mut self, key: &str, value: Option<String>) -> NewRecord {
        NewRecord {
            timestamp: self.timestamp + self.random.random_range(0..SEGMENT_MS / 2),
            key: Some(key.to_owned()),
            value,
            headers: vec![("trace", Some(random_text(&mut self.random, 1..4)))],
        }
    }

    fn send(&mut self, writer: &mut Writer, codec: &str, records: &[NewRecord]) {
        assert_eq!(writer.send(TOPICS, codec, 0, records), self.next_offset);
        self.next_offset += records.len() as i64;
    }
}
