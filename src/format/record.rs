//! The records inside a batch. Each is a length, an unused byte, a time delta, an offset delta,
//! a key, a value and headers. Numbers are zigzag varints, and a length of -1 means null.

use bytes::{Buf, Bytes};

use super::budget::ORDINARY_JOB_BYTES;
use super::{Batch, BatchHeader, BlockingLease, CODEC_MEMORY, HEADER_LEN, Malformed, Offset};
use crate::base::Timestamp;

/// A header takes two bytes on disk and 64 in memory, so their number needs its own limit.
pub(super) const MAX_HEADERS: usize = 1 << 20;
/// About how many bytes `next_run` parses. Parsed records can be thirty times the size of their
/// bytes, so few are held at once.
const RUN_BYTES: usize = 256 << 10;

/// One record, as a consumer sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// Its place in the partition.
    pub offset: Offset,
    /// The producer's time, or the broker's where the topic uses `LogAppendTime`.
    pub timestamp: Timestamp,
    /// `None` is a null key, which differs from an empty one.
    pub key: Option<Bytes>,
    /// `None` is a tombstone.
    pub value: Option<Bytes>,
    /// Names and values in order. A name may repeat.
    pub headers: Vec<(Bytes, Option<Bytes>)>,
}

impl Record {
    /// Writes the key, value and headers.
    pub(crate) fn put_contents(&self, out: &mut Vec<u8>) {
        put_nullable(out, self.key.as_deref());
        put_nullable(out, self.value.as_deref());
        put_varint(out, self.headers.len() as i64);
        for (name, value) in &self.headers {
            put_nullable(out, Some(name));
            put_nullable(out, value.as_deref());
        }
    }

    /// The inverse of `put_contents`.
    pub(crate) fn from_contents(
        offset: Offset,
        timestamp: Timestamp,
        mut fields: Bytes,
    ) -> Result<Self, Malformed> {
        let key = nullable(&mut fields)?;
        let value = nullable(&mut fields)?;
        let count = usize::try_from(varint(&mut fields)?).ok().filter(|&n| n <= MAX_HEADERS);
        let mut headers = Vec::new();
        for _ in 0..count.ok_or_else(|| Malformed::invalid("a record has too many headers"))? {
            let name = nullable(&mut fields)?;
            let name = name.ok_or_else(|| Malformed::invalid("a header has no name"))?;
            headers.push((name, nullable(&mut fields)?));
        }
        if !fields.is_empty() {
            return Err(stray_bytes());
        }
        Ok(Self { offset, timestamp, key, value, headers })
    }
}

pub(super) fn stray_bytes() -> Malformed {
    Malformed::invalid("stray bytes follow a record")
}

/// Parses one record at a time. Stops after the first error.
#[derive(Clone)]
pub struct Records {
    header: BatchHeader,
    body: Bytes,
    records_left: i32,
}

impl Records {
    pub(super) fn new(header: BatchHeader, body: Bytes) -> Self {
        Self { header, body, records_left: header.count }
    }

    /// The next few records. Empty at the end.
    pub fn next_run(&mut self) -> Result<Vec<Record>, Malformed> {
        let before = self.body.len();
        let mut run = Vec::new();
        while before - self.body.len() < RUN_BYTES
            && let Some(record) = self.next()
        {
            run.push(record?);
        }
        Ok(run)
    }

    fn parse(&mut self) -> Result<Record, Malformed> {
        let mut fields = nullable(&mut self.body)?.ok_or(Malformed::Truncated)?;
        fields.try_get_u8()?;
        let create_time =
            Timestamp(self.header.base_timestamp.0.wrapping_add(varint(&mut fields)?));
        let offset = self.header.base_offset + varint(&mut fields)?;
        if !self.header.offsets().contains(&offset) {
            return Err(Malformed::invalid("a record's offset lies outside its batch"));
        }
        self.records_left -= 1;
        if self.records_left == 0 && !self.body.is_empty() {
            return Err(stray_bytes());
        }
        let has_log_append_time = self.header.has(BatchHeader::LOG_APPEND_TIME);
        let timestamp = if has_log_append_time { self.header.max_timestamp } else { create_time };
        Record::from_contents(offset, timestamp, fields)
    }
}

impl Iterator for Records {
    type Item = Result<Record, Malformed>;

    fn next(&mut self) -> Option<Self::Item> {
        (self.records_left > 0).then(|| self.parse().inspect_err(|_| self.records_left = 0))
    }
}

fn varint(bytes: &mut Bytes) -> Result<i64, Malformed> {
    unsigned_varint(bytes).map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

pub(super) fn unsigned_varint(bytes: &mut Bytes) -> Result<u64, Malformed> {
    let mut value = 0_u64;
    for shift in (0..70).step_by(7) {
        let byte = bytes.try_get_u8()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(Malformed::invalid("a varint runs past ten bytes"))
}

fn nullable(bytes: &mut Bytes) -> Result<Option<Bytes>, Malformed> {
    match usize::try_from(varint(bytes)?) {
        Err(_) => Ok(None),
        Ok(len) if len <= bytes.len() => Ok(Some(bytes.split_to(len))),
        Ok(_) => Err(Malformed::Truncated),
    }
}

impl Batch {
    /// Like `records`, but bounds the memory of background work. For a batch that needs more than
    /// `ORDINARY_JOB_BYTES` bytes, this blocks until no other such batch is in memory, and returns a
    /// lease. Hold the lease for as long as the records.
    pub fn records_within_budget(
        &self,
    ) -> Result<(Records, Option<BlockingLease<'static>>), Malformed> {
        let codec = self.header.codec()?;
        let body = self.bytes.slice(HEADER_LEN..);
        if self.scan_memory() <= ORDINARY_JOB_BYTES {
            match codec.decompress_within(body, ORDINARY_JOB_BYTES) {
                Err(Malformed::TooLarge) => {}
                decompressed => return Ok((Records::new(self.header, decompressed?), None)),
            }
        }
        let lease = CODEC_MEMORY.lease(usize::MAX);
        Ok((self.records()?, Some(lease)))
    }
}

pub(super) fn put_varint(out: &mut Vec<u8>, value: i64) {
    let mut zigzag = ((value << 1) ^ (value >> 63)) as u64;
    while zigzag > 0x7f {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}

fn put_nullable(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    put_varint(out, bytes.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(bytes.unwrap_or_default());
}
