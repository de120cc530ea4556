//! Writes the same batches to two topics, at the same offsets.

use rand::RngExt;
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::StdRng;

use crate::support::clients::Java;

pub const CODECS: [&str; 5] = ["none", "gzip", "snappy", "lz4", "zstd"];

/// `None` is null. No field may hold a space or a comma.
pub struct NewRecord {
    pub timestamp: i64,
    pub key: Option<String>,
    pub value: Option<String>,
    pub headers: Vec<(&'static str, Option<String>)>,
}

/// One JVM that holds every producer. A producer is named `CODEC`, or `CODEC/TRANSACTIONAL_ID`.
pub struct Writer {
    java: Java,
    topics: [&'static str; 2],
}

impl Writer {
    pub fn start(port: u16, topics: [&'static str; 2]) -> Self {
        Self { java: Java::start("Write", port, &topics.join(","), &[]), topics }
    }

    /// Writes one batch to each topic, and returns its first offset.
    pub fn send(
        &mut self,
        topics: [&'static str; 2],
        producer: &str,
        partition: i32,
        records: &[NewRecord],
    ) -> i64 {
        if self.topics != topics {
            self.java.tell(&format!("topics {}", topics.join(",")));
            self.topics = topics;
        }
        let records: Vec<_> = records.iter().map(encode).collect();
        let offsets = self.java.ask(&format!("send {producer} {partition} {}", records.join(" ")));
        assert_eq!(offsets[0], offsets[1], "{topics:?} are out of step");
        offsets[0].parse().unwrap()
    }

    /// `action` is `begin`, `commit` or `abort`.
    pub fn transaction(&mut self, action: &str, producer: &str) {
        self.java.ask(&format!("{action} {producer}"));
    }
}

fn encode(record: &NewRecord) -> String {
    let field = |text: &Option<String>| text.clone().unwrap_or("-".to_owned());
    let headers = record.headers.iter().map(|(name, value)| format!(",{name}={}", field(value)));
    let headers: String = headers.collect();
    format!("{},{},{}{headers}", record.timestamp, field(&record.key), field(&record.value))
}

pub fn random_text(random: &mut StdRng, length: std::ops::Range<usize>) -> String {
    let length = random.random_range(length);
    Alphanumeric.sample_string(random, length)
}

/// Records are dated from here on. Markers carry the broker's clock, and would match every seek by
/// time if records were older. The broker refuses records that are over an hour ahead.
pub fn first_timestamp() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64 + 20 * 60_000
}
