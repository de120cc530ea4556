//! Six stock consumers behind one interface.
//!
//! All but kcat are long-lived programs under `tests/clients`. Each takes a command on a line of
//! standard input, and prints a line for each record, up to the first at or past LAST:
//!
//! ```text
//! BOOTSTRAP TOPIC PARTITION ISOLATION earliest|offset|time NUMBER LAST
//! OFFSET TIMESTAMP KEY VALUE_CRC32 [HEADER=VALUE...]
//! ```
//!
//! Bytes are `x` and then hex, and null is `-`. A program that fails exits.
//!
//! The clients differ even against Kafka:
//! - kafka-go hands over markers and aborted records, and shows empty bytes as null. It moves a
//!   start that is below the log's start up to it, without an error.
//! - kafkajs lets aborted records through if two aborted transactions overlap. It joins a group.
//! - kcat's headers are parsed from text, so they must hold no comma or line break.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use tempfile::NamedTempFile;

use super::clients::kcat;
use super::kafka::{java, tools_dir};

pub const KAFKA_GO: &str = "kafka-go";
const LIBRDKAFKA: &str = "librdkafka";
const NAMES: [&str; 6] = ["Java", LIBRDKAFKA, "franz-go", "sarama", KAFKA_GO, "kafkajs"];

/// A client that delivers nothing for this long has stalled.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Earliest,
    Offset(i64),
    /// In milliseconds. Some record must be that late.
    Time(i64),
}

/// Keys and headers are text, with any other byte escaped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub offset: i64,
    pub timestamp: i64,
    pub key: Option<String>,
    /// The value's [`digest`].
    pub value: Option<u32>,
    pub headers: Vec<(String, Option<String>)>,
}

pub fn digest(value: &[u8]) -> u32 {
    crc_fast::crc32_iso_hdlc(value)
}

pub fn offsets_of(records: &[Record]) -> Vec<i64> {
    records.iter().map(|record| record.offset).collect()
}

pub struct Reader {
    name: &'static str,
    /// kcat runs once for each read. The others are replaced only after a failure.
    program: Option<Program>,
    /// The current read, in words.
    description: String,
    last_offset: i64,
    received: Vec<Record>,
}

impl Reader {
    /// The programs start in the background, so call this early.
    pub fn all() -> Vec<Self> {
        NAMES.map(Self::new).into()
    }

    pub fn new(name: &'static str) -> Self {
        let program = (name != LIBRDKAFKA).then(|| Program::long_lived(name));
        Self { name, program, description: String::new(), last_offset: 0, received: Vec::new() }
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Reads up to and including the first record at or past `last_offset`.
    #[track_caller]
    pub fn read(
        &mut self,
        port: u16,
        topic: &str,
        partition: i32,
        isolation: &str,
        start: Start,
        last_offset: i64,
    ) -> Vec<Record> {
        self.begin(port, topic, partition, isolation, start, last_offset);
        self.finish()
    }

    /// Starts a read, which goes on in the background until [`Self::finish`] collects it.
    pub fn begin(
        &mut self,
        port: u16,
        topic: &str,
        partition: i32,
        isolation: &str,
        start: Start,
        last_offset: i64,
    ) {
        self.description =
            format!("{topic}-{partition} on port {port}, {isolation}, {start:?} to {last_offset}");
        self.last_offset = last_offset;
        self.received.clear();
        if self.name == LIBRDKAFKA {
            self.program = Some(Program::kcat(port, topic, partition, isolation, start));
            return;
        }
        let start = match start {
            Start::Earliest => "earliest 0".to_owned(),
            Start::Offset(offset) => format!("offset {offset}"),
            Start::Time(time) => format!("time {time}"),
        };
        let command =
            format!("127.0.0.1:{port} {topic} {partition} {isolation} {start} {last_offset}\n");
        let program = self.program.get_or_insert_with(|| Program::long_lived(self.name));
        // If the program has died, collecting the read says so, with its log.
        let _ = program.child.stdin.as_mut().unwrap().write_all(command.as_bytes());
    }

    #[track_caller]
    pub fn finish(&mut self) -> Vec<Record> {
        match self.try_finish() {
            Ok(records) => records,
            Err(failure) => panic!("{failure}"),
        }
    }

    /// Fails if the client exits, repeats a record or stalls. It can be used again afterwards.
    pub fn try_finish(&mut self) -> Result<Vec<Record>, String> {
        self.wait_for_offset(self.last_offset)?;
        if self.name == LIBRDKAFKA {
            self.program = None;
        }
        Ok(std::mem::take(&mut self.received))
    }

    /// Waits until the current read has delivered a record at or past `offset`.
    pub fn wait_for_offset(&mut self, offset: i64) -> Result<(), String> {
        loop {
            let reached = self.received.last().map(|record| record.offset);
            if reached >= Some(offset) {
                return Ok(());
            }
            let program = self.program.as_ref().expect("no read has begun");
            let problem = match program.records.recv_timeout(STALL_TIMEOUT) {
                Ok(record) if Some(record.offset) > reached => {
                    self.received.push(record);
                    continue;
                }
                Ok(record) => format!("went back to offset {}", record.offset),
                Err(RecvTimeoutError::Timeout) => "stalled".to_owned(),
                Err(RecvTimeoutError::Disconnected) => "exited".to_owned(),
            };
            let place = reached
                .map_or("before any record".to_owned(), |offset| format!("after offset {offset}"));
            let log = program.end_of_log();
            self.program = None;
            return Err(format!("{} {problem} {place}: {}\n{log}", self.name, self.description));
        }
    }
}

/// Runs `work` for every reader at once. Each thread has its client's name, which a panic shows.
pub fn in_parallel<T: Send>(
    readers: &mut [Reader],
    work: impl Fn(&mut Reader) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = readers
            .iter_mut()
            .map(|reader| {
                let thread = std::thread::Builder::new().name(reader.name.to_owned());
                (reader.name, thread.spawn_scoped(scope, || work(reader)).unwrap())
            })
            .collect();
        let mut results = Vec::new();
        let mut failed = Vec::new();
        for (name, thread) in threads {
            match thread.join() {
                Ok(result) => results.push(result),
                Err(_) => failed.push(name),
            }
        }
        assert!(failed.is_empty(), "these clients failed: {failed:?}");
        results
    })
}

/// A client's process. Its output is a pipe, so that a read ends without polling.
struct Program {
    child: Child,
    records: Receiver<Record>,
    log: NamedTempFile,
}

impl Program {
    fn long_lived(name: &str) -> Self {
        let mut command = match name {
            "Java" => java("Read"),
            "kafkajs" => {
                let mut node = Command::new("node");
                node.env("NODE_PATH", tools_dir().join("node/node_modules"));
                node.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/node/read.js"));
                node
            }
            _ => {
                let mut go = Command::new(tools_dir().join("bin/read-with-go"));
                go.arg(name);
                go
            }
        };
        Self::spawn(&mut command, parse_line)
    }

    fn kcat(port: u16, topic: &str, partition: i32, isolation: &str, start: Start) -> Self {
        let start = match start {
            Start::Earliest => "beginning".to_owned(),
            Start::Offset(offset) => offset.to_string(),
            Start::Time(time) => format!("s@{time}"),
        };
        let arguments = format!(
            "-C -q -u -E -t {topic} -p {partition} -o {start} -m 60 -X isolation.level={isolation} \
             -X auto.offset.reset=error -X check.crcs=true"
        );
        Self::spawn(kcat(port, &arguments).args(["-f", "%o %T %K %S %h\n%k%s"]), parse_kcat)
    }

    fn spawn(command: &mut Command, parse: fn(&mut dyn BufRead) -> Option<Record>) -> Self {
        let log = NamedTempFile::new().unwrap();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.reopen().unwrap());
        let mut child = command.spawn().unwrap_or_else(|cause| {
            panic!("cannot start {:?}: {cause}; scripts/test installs it", command.get_program())
        });
        let mut output = BufReader::new(child.stdout.take().unwrap());
        let (sender, records) = channel();
        std::thread::spawn(move || {
            std::iter::from_fn(|| parse(&mut output)).all(|record| sender.send(record).is_ok())
        });
        Self { child, records, log }
    }

    fn end_of_log(&self) -> String {
        let log = String::from_utf8_lossy(&std::fs::read(&self.log).unwrap()).into_owned();
        let lines: Vec<_> = log.lines().map(|line| format!("    {line:.300}\n")).collect();
        lines[lines.len().saturating_sub(25)..].concat()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// `None` at the end, and for a line that the program's death cut short.
fn next_line(output: &mut dyn BufRead) -> Option<Vec<u8>> {
    let mut line = Vec::new();
    output.read_until(b'\n', &mut line).ok()?;
    (line.pop()? == b'\n').then_some(line)
}

fn parse_line(output: &mut dyn BufRead) -> Option<Record> {
    let line = String::from_utf8(next_line(output)?).unwrap();
    let words: Vec<_> = line.split(' ').collect();
    let headers = words[4..].iter().map(|header| {
        let (name, value) = header.split_once('=').unwrap();
        (from_hex(name).unwrap(), from_hex(value))
    });
    Some(Record {
        offset: words[0].parse().unwrap(),
        timestamp: words[1].parse().unwrap(),
        key: from_hex(words[2]),
        value: words[3].parse().ok(),
        headers: headers.collect(),
    })
}

fn from_hex(word: &str) -> Option<String> {
    let hex = word.strip_prefix('x')?;
    let bytes = (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16));
    Some(bytes.collect::<Result<Vec<_>, _>>().unwrap().escape_ascii().to_string())
}

/// A line of offset, timestamp, two lengths and headers, and then the key's and value's bytes.
fn parse_kcat(output: &mut dyn BufRead) -> Option<Record> {
    let line = next_line(output)?.escape_ascii().to_string();
    let words: Vec<_> = line.splitn(5, ' ').collect();
    let mut field = |length: &str| {
        // Null has the length -1.
        let Ok(length) = length.parse() else { return Some(None) };
        let mut bytes = vec![0; length];
        output.read_exact(&mut bytes).ok().map(|()| Some(bytes))
    };
    let headers = words[4].split_terminator(',').map(|header| {
        let (name, value) = header.split_once('=').unwrap();
        (name.to_owned(), (value != "NULL").then(|| value.to_owned()))
    });
    Some(Record {
        offset: words[0].parse().unwrap(),
        timestamp: words[1].parse().unwrap(),
        key: field(words[2])?.map(|key| key.escape_ascii().to_string()),
        value: field(words[3])?.map(|value| digest(&value)),
        headers: headers.collect(),
    })
}
