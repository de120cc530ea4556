//! The records that every contestant moves, and log dirs that hold them.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use tempfile::TempDir;

use crate::batch::{Body, CrcDigest, HEADER};
use crate::json::Events;
use crate::settings::{MIB, size};

pub const TOPIC: &str = "bench";
pub const VALUE: usize = 1024;
pub const BATCH_RECORDS: i64 = 64;
/// The bytes of values in a batch.
pub const BATCH_BYTES: u64 = BATCH_RECORDS as u64 * VALUE as u64;

/// Bodies are made once, or making them would slow the producer. They repeat after 16 MiB, which is
/// further than any measured path compresses or deduplicates.
static BODIES: LazyLock<Vec<Body>> =
    LazyLock::new(|| (0..257).map(|_| random_body(BATCH_RECORDS)).collect());

static JSON_BODIES: LazyLock<Vec<Body>> = LazyLock::new(|| {
    let mut events = Events::default();
    let mut body = |_| {
        let mut body = Body::default();
        (0..BATCH_RECORDS).for_each(|_| body.push(None, events.next(VALUE).as_bytes()));
        body
    };
    (0..257).map(&mut body).collect()
});

pub fn random_body(records: i64) -> Body {
    let mut body = Body::default();
    let mut value = [0; VALUE];
    for _ in 0..records {
        rand::fill(&mut value);
        body.push(None, &value);
    }
    body
}

/// An eighth of the size, so that a replay crosses segments at any size.
pub fn segment_bytes() -> u64 {
    (size() / 8).min(128 * MIB)
}

pub fn scratch() -> TempDir {
    tempfile::tempdir().expect("a temporary directory")
}

/// A topic's contents.
pub struct Data {
    pub partitions: i32,
    batches: i64,
    bodies: &'static [Body],
    digests: Vec<CrcDigest>,
}

impl Data {
    /// The usual topic, with one consumer or producer for each of four partitions.
    pub fn standard() -> Self {
        Self::new(4, size())
    }

    pub fn new(partitions: i32, bytes: u64) -> Self {
        Self::of(&BODIES, partitions, bytes)
    }

    /// Like `new`, with JSON in place of random bytes.
    pub fn json(partitions: i32, bytes: u64) -> Self {
        Self::of(&JSON_BODIES, partitions, bytes)
    }

    fn of(bodies: &'static [Body], partitions: i32, bytes: u64) -> Self {
        let batches = bytes.div_ceil(BATCH_BYTES * partitions as u64) as i64;
        let mut data = Self { partitions, batches, bodies, digests: Vec::new() };
        let digest = |partition| {
            let mut digest = CrcDigest::default();
            data.bodies(partition).for_each(|(at, body)| digest.add(body.header(at).crc()));
            digest
        };
        data.digests = (0..partitions).map(digest).collect();
        data
    }

    /// A partition's batch bodies, each with its base offset.
    pub fn bodies(&self, partition: i32) -> impl Iterator<Item = (i64, &'static Body)> + use<> {
        let bodies = self.bodies.iter().cycle().skip(partition as usize * 61 % self.bodies.len());
        (0..self.batches).map(|nth| nth * BATCH_RECORDS).zip(bodies)
    }

    /// The end offset of each partition.
    pub fn end(&self) -> i64 {
        self.batches * BATCH_RECORDS
    }

    /// The size of all batches, as a log holds them.
    pub fn bytes(&self) -> u64 {
        self.partitions as u64 * self.batches as u64 * (HEADER + self.bodies[0].bytes.len()) as u64
    }

    pub fn digest(&self, partition: i32) -> CrcDigest {
        self.digests[partition as usize]
    }

    pub fn log_dir(&self, segment_bytes: u64) -> TempDir {
        let dir = scratch();
        for partition in 0..self.partitions {
            let mut log = LogWriter::new(dir.path(), partition, segment_bytes);
            self.bodies(partition).for_each(|(_, body)| log.append(body));
            log.finish();
        }
        dir
    }
}

/// Writes one partition of `TOPIC`.
pub struct LogWriter {
    dir: PathBuf,
    segment_bytes: u64,
    file: Option<BufWriter<File>>,
    offset: i64,
    bytes: u64,
    roll_at: u64,
}

impl LogWriter {
    pub fn new(log_dir: &Path, partition: i32, segment_bytes: u64) -> Self {
        let dir = log_dir.join(format!("{TOPIC}-{partition}"));
        std::fs::create_dir_all(&dir).expect("a partition's directory");
        Self { dir, segment_bytes, file: None, offset: 0, bytes: 0, roll_at: 0 }
    }

    pub fn append(&mut self, body: &Body) {
        if self.bytes >= self.roll_at {
            self.finish();
            self.roll_at = self.bytes + self.segment_bytes;
        }
        let file = self.file.get_or_insert_with(|| {
            let path = self.dir.join(format!("{:020}.log", self.offset));
            BufWriter::with_capacity(MIB as usize, File::create(path).expect("a new segment"))
        });
        for piece in [&body.header(self.offset).0[..], &body.bytes] {
            file.write_all(piece).expect("room on the disk");
            self.bytes += piece.len() as u64;
        }
        self.offset += i64::from(body.count);
    }

    /// Closes the segment, and returns the bytes in all of them.
    pub fn finish(&mut self) -> u64 {
        if let Some(mut file) = self.file.take() {
            file.flush().expect("room on the disk");
        }
        self.bytes
    }
}
