//! Uncompressed record batches, written and read without the product's code.

use std::ops::Range;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::{Buf, BufMut};
use crc_fast::{CrcAlgorithm, Digest, crc32_iscsi};

pub const HEADER: usize = 61;
const CRC: Range<usize> = 17..21;

/// Recent enough for any default retention, and old enough for a short local one.
static FIRST_TIMESTAMP: LazyLock<i64> = LazyLock::new(|| {
    let then = SystemTime::now() - Duration::from_secs(3600);
    then.duration_since(UNIX_EPOCH).expect("a clock after 1970").as_millis() as i64
});

pub fn put_varint(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

fn put_signed(out: &mut Vec<u8>, number: i64) {
    put_varint(out, ((number << 1) ^ (number >> 63)) as u64);
}

fn get_signed(bytes: &mut &[u8]) -> i64 {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let byte = bytes.get_u8();
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            break;
        }
    }
    (number >> 1) as i64 ^ -((number & 1) as i64)
}

/// A null field reads as an empty one.
fn get_field<'a>(bytes: &mut &'a [u8]) -> &'a [u8] {
    let len = get_signed(bytes).max(0) as usize;
    bytes.split_off(..len).expect("a record within its batch")
}

/// The records of a batch.
#[derive(Default)]
pub struct Body {
    pub bytes: Vec<u8>,
    pub count: i32,
}

impl Body {
    pub fn push(&mut self, key: Option<&[u8]>, value: &[u8]) {
        let mut record = Vec::with_capacity(value.len() + 64);
        record.extend([0, 0]);
        put_signed(&mut record, self.count.into());
        for field in [key, Some(value)] {
            put_signed(&mut record, field.map_or(-1, |field| field.len() as i64));
            record.extend_from_slice(field.unwrap_or_default());
        }
        record.push(0);
        put_signed(&mut self.bytes, record.len() as i64);
        self.bytes.extend_from_slice(&record);
        self.count += 1;
    }

    /// The timestamp follows the offset, so that batches with one body differ in their CRC.
    pub fn header(&self, offset: i64) -> Header {
        let mut header = [0; HEADER];
        let timestamp = *FIRST_TIMESTAMP + offset / 64;
        let mut out = &mut header[..];
        out.put_i64(offset);
        out.put_i32((HEADER - 12 + self.bytes.len()) as i32);
        out.put_i32(0);
        out.put_u8(2);
        out.put_bytes(0, 6);
        out.put_i32(self.count - 1);
        out.put_i64(timestamp);
        out.put_i64(timestamp);
        // No producer id, epoch or sequence.
        out.put_bytes(0xff, 14);
        out.put_i32(self.count);
        let mut crc = Digest::new(CrcAlgorithm::Crc32Iscsi);
        crc.update(&header[CRC.end..]);
        crc.update(&self.bytes);
        header[CRC].copy_from_slice(&(crc.finalize() as u32).to_be_bytes());
        Header(header)
    }
}

pub struct Header(pub [u8; HEADER]);

impl Header {
    pub fn crc(&self) -> u32 {
        (&self.0[CRC]).get_u32()
    }
}

/// A batch whose CRC has been checked.
pub struct Batch<'a> {
    pub offsets: Range<i64>,
    pub count: i32,
    pub crc: u32,
    bytes: &'a [u8],
}

pub struct Record<'a> {
    pub offset: i64,
    pub key: &'a [u8],
    pub value: &'a [u8],
}

impl<'a> Batch<'a> {
    /// Takes the next batch. A broker may end a reply with part of a batch, which is left.
    pub fn take(rest: &mut &'a [u8]) -> Option<Self> {
        let len = rest.get(8..12)?.get_u32() as usize + 12;
        let bytes = rest.split_off(..len)?;
        let at = |position: usize| &bytes[position..];
        let first = at(0).get_i64();
        let crc = at(CRC.start).get_u32();
        assert_eq!(crc32_iscsi(at(CRC.end)), crc, "the batch at offset {first} is damaged");
        let offsets = first..first + i64::from(at(23).get_i32()) + 1;
        Some(Self { offsets, count: at(57).get_i32(), crc, bytes })
    }

    pub fn records(&self) -> impl Iterator<Item = Record<'a>> {
        assert_eq!(self.bytes[22] & 7, 0, "an uncompressed batch came back compressed");
        let mut rest = &self.bytes[HEADER..];
        let first = self.offsets.start;
        (0..self.count).map(move |_| {
            let mut fields = &get_field(&mut rest)[1..];
            let _timestamp = get_signed(&mut fields);
            let delta = get_signed(&mut fields);
            let key = get_field(&mut fields);
            let value = get_field(&mut fields);
            Record { offset: first + delta, key, value }
        })
    }
}

/// A hash of a sequence of CRCs, which depends on their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CrcDigest(u64);

impl CrcDigest {
    pub fn add(&mut self, crc: u32) {
        self.0 = (self.0 ^ u64::from(crc)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23);
    }
}
