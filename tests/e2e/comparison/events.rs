//! Plain and transactional records, in a topic that the broker keeps and in one that it deletes
//! from.

use std::collections::BTreeSet;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::answers::Query;
use super::writer::{CODECS, NewRecord, Writer, first_timestamp, random_text};
use crate::support::clients::{COMMITTED, UNCOMMITTED};
use crate::support::kafka::Kafka;
use crate::support::logs::files;
use crate::support::process::wait_until;
use crate::support::readers::Start;
use crate::support::wire::{Client, EARLIEST, LATEST};

pub const KEPT: &str = "events-kept";
pub const ARCHIVED: &str = "events-archived";
pub const TOPICS: [&str; 2] = [KEPT, ARCHIVED];
pub const PARTITIONS: i32 = 2;

struct TransactionalProducer {
    name: String,
    open: Option<Transaction>,
}

struct Transaction {
    aborts: bool,
    /// Random steps write to this transaction, but do not end it.
    held_open: bool,
    partitions: BTreeSet<i32>,
}

#[derive(Default)]
struct Partition {
    next_offset: i64,
    /// The offset and timestamp of each record.
    times: Vec<(i64, i64)>,
    /// The transactions that are held open have begun below this offset.
    held_open_below: i64,
    archive_end: i64,
    broker_start: i64,
}

pub struct Workload<'a> {
    kafka: &'a Kafka,
    random: StdRng,
    first_timestamp: i64,
    batches: usize,
    producers: Vec<TransactionalProducer>,
    partitions: Vec<Partition>,
}

impl<'a> Workload<'a> {
    pub fn create(kafka: &'a Kafka, seed: u64) -> Self {
        // Only this internal setting allows segments below 1 MiB.
        let configs = [("retention.ms", "-1"), ("internal.segment.bytes", "16384")];
        TOPICS.iter().for_each(|topic| kafka.create_topic(topic, PARTITIONS, &configs));
        let mut random = StdRng::seed_from_u64(seed);
        let producers = CODECS
            .sample(&mut random, 3)
            .map(|codec| TransactionalProducer { name: format!("{codec}/{codec}"), open: None })
            .collect();
        Self {
            kafka,
            random,
            first_timestamp: first_timestamp(),
            batches: 0,
            producers,
            partitions: (0..PARTITIONS).map(|_| Partition::default()).collect(),
        }
    }

    pub fn ends(&self) -> Vec<i64> {
        self.partitions.iter().map(|partition| partition.next_offset).collect()
    }

    /// Takes random steps, and changes every partition's leader partway through.
    pub fn write_round(&mut self, writer: &mut Writer) {
        (0..20).for_each(|_| self.step(writer));
        for partition in 0..PARTITIONS {
            TOPICS.iter().for_each(|topic| self.kafka.move_leader(topic, partition));
            CODECS.iter().for_each(|codec| self.send(writer, codec, partition));
        }
        (0..20).for_each(|_| self.step(writer));
    }

    /// Begins one transaction that will commit and one that will abort, in every partition.
    pub fn begin_long_transactions(&mut self, writer: &mut Writer) {
        self.end_transactions(writer);
        for (producer, aborts) in [(0, false), (1, true)] {
            self.begin(writer, producer, aborts, true);
            (0..PARTITIONS).for_each(|partition| self.send_within(writer, producer, partition));
        }
        self.partitions.iter_mut().for_each(|state| state.held_open_below = state.next_offset);
    }

    /// Writes what only the broker will have, which includes the long transactions' markers.
    pub fn write_past_archive(&mut self, writer: &mut Writer) {
        self.partitions.iter_mut().for_each(|state| state.archive_end = state.next_offset);
        for partition in 0..PARTITIONS {
            (0..2).for_each(|producer| self.send_within(writer, producer, partition));
        }
        (0..10).for_each(|_| self.step(writer));
        self.end_transactions(writer);
        self.write_round(writer);
        self.end_transactions(writer);
        // Every client, at either isolation level, then has a last record to stop at.
        (0..PARTITIONS).for_each(|partition| self.send(writer, "none", partition));
    }

    /// In partition 0 the tiers only just meet. In the others they overlap. Either way the long
    /// transactions begin in what is deleted.
    pub fn delete_prefix(&mut self) {
        for (partition, state) in (0..).zip(&mut self.partitions) {
            let dir = self.kafka.log_dir(1).join(format!("{ARCHIVED}-{partition}"));
            let segments = files(&dir, "log");
            assert!(segments.len() >= 5, "the log has hardly rolled: {segments:?}");
            state.broker_start = match partition {
                0 => state.archive_end,
                _ => self.random.random_range(state.held_open_below..state.archive_end),
            };
            let leader = self.kafka.port(self.kafka.leader(ARCHIVED, partition).unwrap());
            assert_eq!(
                Client::new(leader).delete_records(ARCHIVED, partition, state.broker_start),
                0
            );
            wait_until("the first segment's deletion", || !segments[0].exists());
        }
        let starts: Vec<_> = self.partitions.iter().map(|state| state.broker_start).collect();
        assert_eq!(self.kafka.offsets(ARCHIVED, PARTITIONS, EARLIEST), starts);
    }

    /// `port` serves the whole archive.
    pub fn assert_epochs_rose_in_both_tiers(&self, port: u16) {
        for (partition, state) in (0..).zip(&self.partitions) {
            let epochs = [0, state.broker_start - 1, state.next_offset - 1].map(|offset| {
                let batch = Client::new(port).fetch(ARCHIVED, partition, offset).records.unwrap();
                i32::from_be_bytes(batch[12..16].try_into().unwrap())
            });
            assert!(epochs[0] < epochs[1] && epochs[1] < epochs[2], "leader epochs {epochs:?}");
        }
    }

    fn step(&mut self, writer: &mut Writer) {
        let partition = self.random.random_range(0..PARTITIONS);
        let producer = self.random.random_range(0..self.producers.len());
        let may_end = self.producers[producer].open.as_ref().is_some_and(|open| !open.held_open);
        if self.random.random_bool(0.25) {
            let codec = CODECS.choose(&mut self.random).unwrap();
            self.send(writer, codec, partition);
        } else if may_end && self.random.random_bool(0.4) {
            self.end(writer, producer);
        } else {
            self.send_within(writer, producer, partition);
        }
    }

    fn begin(&mut self, writer: &mut Writer, producer: usize, aborts: bool, held_open: bool) {
        let producer = &mut self.producers[producer];
        writer.transaction("begin", &producer.name);
        producer.open = Some(Transaction { aborts, held_open, partitions: BTreeSet::new() });
    }

    fn send_within(&mut self, writer: &mut Writer, producer: usize, partition: i32) {
        if self.producers[producer].open.is_none() {
            // kafkajs misreads aborted transactions that overlap, even from Kafka.
            let may_abort =
                !self.producers.iter().flat_map(|any| &any.open).any(|open| open.aborts);
            let aborts = may_abort && self.random.random_bool(0.7);
            self.begin(writer, producer, aborts, false);
        }
        self.producers[producer].open.as_mut().unwrap().partitions.insert(partition);
        self.send(writer, &self.producers[producer].name.clone(), partition);
    }

    fn end(&mut self, writer: &mut Writer, producer: usize) {
        let producer = &mut self.producers[producer];
        let Some(transaction) = producer.open.take() else { return };
        writer.transaction(if transaction.aborts { "abort" } else { "commit" }, &producer.name);
        for partition in transaction.partitions {
            self.partitions[partition as usize].next_offset += 1;
        }
        // The broker writes markers after its reply. The next batch could overtake a marker in just
        // one of the topics, and their offsets would then differ.
        wait_until("the markers", || {
            TOPICS.iter().all(|topic| self.kafka.offsets(topic, PARTITIONS, LATEST) == self.ends())
        });
    }

    fn end_transactions(&mut self, writer: &mut Writer) {
        (0..self.producers.len()).for_each(|producer| self.end(writer, producer));
    }

    fn send(&mut self, writer: &mut Writer, producer: &str, partition: i32) {
        self.batches += 1;
        let count = self.random.random_range(1..=12);
        let records: Vec<_> = (0..count).map(|_| self.random_record()).collect();
        let state = &mut self.partitions[partition as usize];
        assert_eq!(writer.send(TOPICS, producer, partition, &records), state.next_offset);
        state.times.extend((state.next_offset..).zip(records.iter().map(|new| new.timestamp)));
        state.next_offset += count;
    }

    fn random_record(&mut self) -> NewRecord {
        let random = &mut self.random;
        // Times rise overall, but are out of order within batches and across segments.
        let spread = if random.random_bool(0.01) { 30_000 } else { 4_000 };
        let names = ["trace", "trace", "origin"];
        NewRecord {
            timestamp: self.first_timestamp
                + 1000 * self.batches as i64
                + random.random_range(0..spread),
            key: random_field(random, 10),
            value: random_field(random, 400).map(|text| text.repeat(2)),
            headers: names[..random.random_range(0..=names.len())]
                .iter()
                .map(|&name| (name, random_field(random, 3)))
                .collect(),
        }
    }

    pub fn choose_queries(&mut self) -> Vec<Query> {
        let mut queries = Vec::new();
        for (partition, state) in (0..).zip(&self.partitions) {
            let last_offset = state.next_offset - 1;
            for isolation in [COMMITTED, UNCOMMITTED] {
                for start in state.choose_starts(&mut self.random) {
                    queries.push(Query { partition, isolation, start, last_offset });
                }
            }
        }
        queries
    }
}

impl Partition {
    /// The edges of the tiers, and random offsets and times on either side of the broker's start.
    fn choose_starts(&self, random: &mut StdRng) -> Vec<Start> {
        let edges =
            BTreeSet::from([self.broker_start - 1, self.broker_start, self.archive_end - 1]);
        let mut starts = vec![Start::Earliest];
        starts.extend(edges.into_iter().map(Start::Offset));
        for range in [0..self.broker_start, self.broker_start..self.next_offset] {
            let within: Vec<_> = self.times.iter().filter(|(at, _)| range.contains(at)).collect();
            for earlier_by in [0, 1] {
                starts.push(Start::Offset(random.random_range(range.clone())));
                starts.push(Start::Time(within.choose(random).unwrap().1 - earlier_by));
            }
        }
        starts
    }
}

/// Null, empty, or text.
fn random_field(random: &mut StdRng, longest: usize) -> Option<String> {
    match random.random_range(0..10) {
        0 => None,
        1 => Some(String::new()),
        _ => Some(random_text(random, 1..longest + 1)),
    }
}
