//! What each client reads from the topic that Kafka kept, and whether it reads the same elsewhere.

use std::collections::BTreeMap;

use crate::support::clients::{COMMITTED, UNCOMMITTED};
use crate::support::readers::{KAFKA_GO, Reader, Record, Start, in_parallel};

#[derive(Debug)]
pub struct Query {
    pub partition: i32,
    pub isolation: &'static str,
    pub start: Start,
    pub last_offset: i64,
}

/// Reduces the records that were read to the part that must agree.
type Summary = fn(Vec<Record>) -> Vec<Record>;

/// Each client is compared with itself, because clients differ in what they hand over.
pub struct Answers {
    queries: Vec<Query>,
    summary: Summary,
    by_client: BTreeMap<&'static str, Vec<Vec<Record>>>,
}

impl Answers {
    pub fn read(
        readers: &mut [Reader],
        port: u16,
        topic: &str,
        queries: Vec<Query>,
        summary: Summary,
    ) -> Self {
        let by_client = in_parallel(readers, |reader| {
            let answers =
                queries.iter().map(|&Query { partition, isolation, start, last_offset }| {
                    summary(reader.read(port, topic, partition, isolation, start, last_offset))
                });
            let answers = answers.collect();
            (reader.name(), answers)
        });
        let answers = Self { queries, summary, by_client: by_client.into_iter().collect() };
        answers.assert_clients_agree();
        answers
    }

    /// A program that lost a field, or ignored its start, would still agree with itself.
    fn assert_clients_agree(&self) {
        for (name, answers) in self.by_client.iter().filter(|(name, _)| **name != KAFKA_GO) {
            for ((query, got), java) in
                self.queries.iter().zip(answers).zip(&self.by_client["Java"])
            {
                assert_eq!(difference(got, java), None, "{name} against Java, on Kafka: {query:?}");
            }
        }
    }

    pub fn assert_aborted_records_were_hidden(&self) {
        let count = |isolation| -> usize {
            let answers = self.queries.iter().zip(&self.by_client["Java"]);
            answers
                .filter(|(query, _)| query.isolation == isolation && query.start == Start::Earliest)
                .map(|(_, records)| records.len())
                .sum()
        };
        assert!(count(COMMITTED) < count(UNCOMMITTED));
    }

    /// Repeats every read at another address. Returns each client's first failure.
    pub fn compare(
        &self,
        readers: &mut [Reader],
        place: &str,
        port: u16,
        topic: &str,
    ) -> Vec<String> {
        let outcomes = in_parallel(readers, |reader| {
            for (query, expected) in self.queries.iter().zip(&self.by_client[reader.name()]) {
                let &Query { partition, isolation, start, last_offset } = query;
                reader.begin(port, topic, partition, isolation, start, last_offset);
                let got = (self.summary)(reader.try_finish()?);
                if let Some(difference) = difference(&got, expected) {
                    return Err(format!(
                        "{} differs: {topic}, {query:?}\n{difference}",
                        reader.name()
                    ));
                }
            }
            Ok(())
        });
        let failures = outcomes.into_iter().filter_map(Result::err);
        failures.map(|failure| format!("{place}, {failure}")).collect()
    }
}

fn difference(got: &[Record], expected: &[Record]) -> Option<String> {
    let at = got.iter().zip(expected).take_while(|(left, right)| left == right).count();
    (got != expected)
        .then(|| format!("    got      {:?}\n    expected {:?}", got.get(at), expected.get(at)))
}

/// Every record. kafka-go hands over markers too, whose times differ between two topics.
pub fn without_marker_times(mut records: Vec<Record>) -> Vec<Record> {
    // A marker's key starts with its version, in two zero bytes. Other keys here are text.
    let is_marker =
        |record: &Record| record.key.as_ref().is_some_and(|key| key.starts_with(r"\x00"));
    records.iter_mut().filter(|record| is_marker(record)).for_each(|marker| marker.timestamp = 0);
    records
}

/// Each key's latest record, unless that is a tombstone.
pub fn table(records: Vec<Record>) -> Vec<Record> {
    let latest: BTreeMap<_, _> =
        records.into_iter().map(|record| (record.key.clone(), record)).collect();
    latest.into_values().filter(|record| record.value.is_some()).collect()
}
