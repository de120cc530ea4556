//! Builds batches, as a producer and a broker together would.

use std::ops::Range;

use bytes::Bytes;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::base::Timestamp;
use crate::format::{
    Batch, BatchHeader, Codec, LeaderEpoch, MarkerType, Offset, ProducerId, Record, marker_batch,
};

pub fn record(offset: i64, time: i64, value: impl Into<Bytes>) -> Record {
    let offset = Offset(offset);
    let timestamp = Timestamp(time);
    Record { offset, timestamp, key: None, value: Some(value.into()), headers: Vec::new() }
}

pub fn compress(codec: Codec, body: &[u8]) -> Vec<u8> {
    match codec {
        // One bare block, as librdkafka sends it.
        Codec::Snappy => snap::raw::Encoder::new().compress_vec(body).unwrap(),
        _ => {
            let plain = header(0..1).encode(body);
            let packed = plain.recompress(codec.into(), usize::MAX).unwrap().unwrap();
            packed.bytes[crate::format::HEADER_LEN..].to_vec()
        }
    }
}

pub fn header(offsets: Range<i64>) -> BatchHeader {
    BatchHeader {
        leader_epoch: LeaderEpoch(0),
        last_offset_delta: (offsets.end - offsets.start - 1) as i32,
        ..BatchHeader::blank(Offset(offsets.start))
    }
}

pub fn build(header: BatchHeader, codec: Codec, records: &[Record]) -> Batch {
    BatchHeader { attributes: header.attributes | codec as u16, ..header }.fill(records).unwrap()
}

fn fill_every_offset(header: BatchHeader) -> Batch {
    let batch_records = (header.base_offset.0..header.next_offset().0)
        .map(|offset| record(offset, 1000 + offset, format!("{offset}@{}", header.leader_epoch)));
    build(header, Codec::None, &batch_records.collect::<Vec<_>>())
}

/// A batch with a record at each offset. Its value is `OFFSET@EPOCH`, and its timestamp is the
/// offset plus 1000.
pub fn plain(offsets: Range<i64>, epoch: i32) -> Batch {
    fill_every_offset(BatchHeader { leader_epoch: LeaderEpoch(epoch), ..header(offsets) })
}

/// Batches of ten records.
pub fn tens(offsets: Range<i64>, epoch: i32) -> Vec<Batch> {
    offsets.clone().step_by(10).map(|base| plain(base..offsets.end.min(base + 10), epoch)).collect()
}

/// A batch of one record, whose value has this many bytes.
pub fn sized(offset: i64, bytes: usize) -> Batch {
    build(
        header(offset..offset + 1),
        Codec::None,
        &[record(offset, 1000, vec![offset as u8; bytes])],
    )
}

/// Like `sized`, with a value that does not compress.
pub fn noise(offset: i64, bytes: usize) -> Batch {
    let mut value = vec![0; bytes];
    StdRng::seed_from_u64(offset as u64).fill_bytes(&mut value);
    build(header(offset..offset + 1), Codec::None, &[record(offset, 1000, value)])
}

fn transactional_header(producer: i64, offsets: Range<i64>) -> BatchHeader {
    let producer_id = ProducerId(producer);
    let attributes = BatchHeader::TRANSACTIONAL;
    BatchHeader { producer_id, producer_epoch: 0, base_sequence: 0, attributes, ..header(offsets) }
}

pub fn transactional(producer: i64, offsets: Range<i64>) -> Batch {
    fill_every_offset(transactional_header(producer, offsets))
}

/// A batch from words separated by spaces: `key=value`, or `key` for a tombstone. The stored value
/// is the whole word. Producer 0 uses no transaction.
pub fn keyed(producer: i64, base: i64, records: &str) -> Batch {
    let batch_records = records.split(' ').zip(base..).map(|(text, offset)| {
        let (key, value) = text.split_once('=').map_or((text, None), |(key, _)| (key, Some(text)));
        let key = Some(Bytes::from(key.to_owned()));
        let value = value.map(|text| Bytes::from(text.to_owned()));
        Record { key, value, ..record(offset, 1000 + offset, "") }
    });
    let batch_records: Vec<_> = batch_records.collect();
    let offsets = base..base + batch_records.len() as i64;
    build(
        if producer == 0 { header(offsets) } else { transactional_header(producer, offsets) },
        Codec::None,
        &batch_records,
    )
}

pub fn marker(producer: i64, offset: i64, outcome: MarkerType) -> Batch {
    marker_batch(
        BatchHeader {
            max_timestamp: Timestamp(1000 + offset),
            ..transactional_header(producer, offset..offset + 1)
        },
        outcome,
    )
}

/// Three records with the fields that a careless codec changes: null and empty keys and values,
/// repeated headers, and timestamps out of order.
pub fn edge_case_records(base: i64) -> Vec<Record> {
    let name = Bytes::from("trace");
    let empty = Some(Bytes::new());
    let headers =
        vec![(name.clone(), Some("a".into())), (name.clone(), None), (name, empty.clone())];
    vec![
        Record { key: None, value: empty.clone(), ..record(base, 1_798_000_000_000, "") },
        Record { key: empty, value: None, ..record(base + 1, 0, "") },
        Record { key: Some("k".into()), headers, ..record(base + 2, 5, vec![0xff, 0, 0x80]) },
    ]
}

/// A record of a KRaft metadata log. Each string has fewer than 127 bytes.
fn metadata_record(offset: i64, head: &[u8], strings: &[Option<&str>]) -> Batch {
    let mut value = head.to_vec();
    for string in strings {
        value.push(string.map_or(0, |it| it.len() as u8 + 1));
        value.extend(string.unwrap_or_default().bytes());
    }
    build(header(offset..offset + 1), Codec::None, &[record(offset, 0, value)])
}

/// The KRaft metadata record that creates `orders`.
pub fn topic_created(offset: i64) -> Batch {
    metadata_record(offset, &[1, 2, 0], &[Some("orders")])
}

/// The KRaft metadata record that sets `cleanup.policy` for `orders`, or with `None` removes it.
pub fn cleanup_policy(offset: i64, policy: Option<&str>) -> Batch {
    metadata_record(offset, &[1, 4, 0, 2], &[Some("orders"), Some("cleanup.policy"), policy])
}

/// A message of magic 0 or 1, with no key and no value.
pub fn old_message(offset: i64, magic: u8) -> Vec<u8> {
    let time = vec![0; 8 * usize::from(magic)];
    let body = [&[magic, 0][..], &time, &[0xff; 8]].concat();
    let crc = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32IsoHdlc, &body) as u32;
    let len = body.len() as u32 + 4;
    [&offset.to_be_bytes()[..], &len.to_be_bytes(), &crc.to_be_bytes(), &body].concat()
}
