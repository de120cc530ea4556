//! Log dirs without a broker, written by the protocol crate's encoder and not by our own.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use base64::prelude::*;
use bytes::Bytes;
use kafka_protocol::records::{
    Compression, Record, RecordBatchDecoder, RecordBatchEncoder, RecordEncodeOptions, TimestampType,
};

/// One record whose value is its offset in 20 digits, padded to `bytes`.
pub fn batch(offset: i64, bytes: usize) -> Vec<u8> {
    encode(&[record(offset, bytes)])
}

pub fn record(offset: i64, bytes: usize) -> Record {
    let mut value = vec![b'.'; bytes.max(20)];
    value[..20].copy_from_slice(format!("{offset:020}").as_bytes());
    Record {
        transactional: false,
        control: false,
        delete_horizon: false,
        partition_leader_epoch: 0,
        producer_id: -1,
        producer_epoch: -1,
        timestamp_type: TimestampType::Creation,
        offset,
        sequence: -1,
        timestamp: 1_700_000_000_000 + offset,
        key: None,
        value: Some(value.into()),
        headers: Default::default(),
    }
}

pub fn encode(records: &[Record]) -> Vec<u8> {
    let mut out = Vec::new();
    RecordBatchEncoder::encode(
        &mut out,
        records,
        &RecordEncodeOptions { version: 2, compression: Compression::None },
    )
    .unwrap();
    out
}

pub fn offsets_in(records: &Option<Bytes>) -> Vec<i64> {
    let sets = RecordBatchDecoder::decode_all(&mut records.clone().unwrap_or_default()).unwrap();
    sets.iter().flat_map(|set| &set.records).map(|record| record.offset).collect()
}

pub fn write_segment(partition_dir: &Path, offsets: std::ops::Range<i64>, bytes: usize) -> PathBuf {
    std::fs::create_dir_all(partition_dir).unwrap();
    let path = partition_dir.join(format!("{:020}.log", offsets.start));
    let mut file = File::create(&path).unwrap();
    offsets.for_each(|offset| file.write_all(&batch(offset, bytes)).unwrap());
    path
}

/// Writes a log dir as a broker would: closed segments of 1,000 records, an empty active segment,
/// and the high watermarks. Each partition is a topic, an index and its segments' base offsets.
pub fn commit(logs: &Path, partitions: &[(&str, i32, &[i64])]) {
    let mut checkpoint = format!("0\n{}\n", partitions.len());
    for (topic, index, bases) in partitions {
        let dir = logs.join(format!("{topic}-{index}"));
        let end = bases[bases.len() - 1] + 1000;
        for offsets in bases.iter().map(|&base| base..base + 1000).chain(std::iter::once(end..end))
        {
            if dir
                .join(format!("{:020}.log", offsets.start))
                .metadata()
                .ok()
                .is_none_or(|file| file.len() == 0)
            {
                write_segment(&dir, offsets, 200);
            }
        }
        checkpoint += &format!("{topic} {index} {end}\n");
    }
    std::fs::write(logs.join("next"), checkpoint).unwrap();
    std::fs::rename(logs.join("next"), logs.join("replication-offset-checkpoint")).unwrap();
}

/// Writes a key of 32 bytes of `fill`, in a file that only its owner can read.
pub fn write_master_key(path: &Path, fill: u8) {
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(path).unwrap();
    writeln!(file, "{}", BASE64_STANDARD.encode([fill; 32])).unwrap();
}

/// Whether the cleaner is still replacing a partition's files. A broker serves a cleaned segment
/// before the old files leave its disk, where a sidecar would still find them.
pub fn is_replacing_files(dir: &Path) -> bool {
    // In the order in which they appear, so that no rename slips between the two looks.
    ["swap", "deleted"].iter().any(|extension| !files(dir, extension).is_empty())
}

/// Waits until a partition has `count` segments, and none that the cleaner has replaced.
pub fn wait_for_cleaned_files(dir: &Path, count: usize) {
    super::process::wait_until("the old files to go", || {
        files(dir, "log").len() == count && !is_replacing_files(dir)
    });
}

/// Every file below `dir` with this extension, sorted.
pub fn files(dir: &Path, extension: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut found: Vec<_> = entries
        .flat_map(|path| if path.is_dir() { files(&path, extension) } else { vec![path] })
        .collect();
    found.retain(|path| path.extension().is_some_and(|other| other == extension));
    found.sort();
    found
}

/// The header of `batch`, in front of a body that the codec with this id has compressed.
pub fn with_body(batch: &[u8], codec: u8, body: &[u8]) -> Vec<u8> {
    let mut bytes = [&batch[..61], body].concat();
    bytes[8..12].copy_from_slice(&(49 + body.len() as u32).to_be_bytes());
    bytes[22] |= codec;
    let crc = crc_fast::crc32_iscsi(&bytes[21..]);
    bytes[17..21].copy_from_slice(&crc.to_be_bytes());
    bytes
}

/// Like `batch`, from offset 0, as a producer must send it.
pub fn to_produce(offset: i64, bytes: usize) -> Vec<u8> {
    encode(&[Record { offset: 0, ..record(offset, bytes) }])
}

/// Kafka's file, as the stock `zstd` command gets it out of an archived segment.
pub fn decompress(object: &Path) -> Vec<u8> {
    let ran = Command::new("zstd").args(["--decompress", "--stdout"]).arg(object).output().unwrap();
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    ran.stdout
}

/// Whether an object or a file holds `text`, as it is or compressed.
pub fn holds(bytes: &[u8], text: &str) -> bool {
    let inflated = zstd::decode_all(bytes).unwrap_or_default();
    [bytes, &inflated].iter().any(|it| String::from_utf8_lossy(it).contains(text))
}
