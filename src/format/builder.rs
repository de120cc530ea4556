//! Writes a batch record by record, and holds only its compressed form.

use std::io::BufRead;

use super::encoder::Encoder;
use super::record::put_varint;
use super::{Batch, BatchHeader, HEADER_LEN, Malformed, Record};
use crate::base::Timestamp;

pub struct BatchBuilder {
    header: BatchHeader,
    body: Encoder,
    /// A reused buffer for a record's length, attributes and deltas.
    prefix: Vec<u8>,
    /// A reused buffer for a record's key, value and headers.
    contents: Vec<u8>,
}

impl BatchBuilder {
    /// The batch keeps this header's offsets, producer and codec.
    pub fn new(mut header: BatchHeader) -> Result<Self, Malformed> {
        header.count = 0;
        header.max_timestamp = Timestamp::NONE;
        if !header.has(BatchHeader::DELETE_HORIZON) {
            header.base_timestamp = Timestamp::NONE;
        }
        let body = Encoder::new(header.codec()?.into())?;
        Ok(Self { header, body, prefix: Vec::new(), contents: Vec::new() })
    }

    /// The batch's size so far, without the bytes that the codec still buffers.
    pub fn len(&self) -> usize {
        HEADER_LEN + self.body.len()
    }

    pub fn push(&mut self, record: &Record) -> Result<(), Malformed> {
        self.contents.clear();
        record.put_contents(&mut self.contents);
        self.write_prefix(record, self.contents.len())?;
        self.body.write(&self.contents)
    }

    /// Adds a record with the offset and time of `template`. Its key, value and headers are the `len`
    /// bytes of `contents`.
    pub fn push_contents(
        &mut self,
        template: &Record,
        len: usize,
        mut contents: impl BufRead,
    ) -> Result<(), Malformed> {
        self.write_prefix(template, len)?;
        let mut written = 0;
        while let more @ 1.. = self.body.write_from(&mut contents)? {
            written += more;
        }
        if written == len { Ok(()) } else { Err(Malformed::Truncated) }
    }

    fn write_prefix(&mut self, record: &Record, contents_len: usize) -> Result<(), Malformed> {
        let Self { header, body, prefix, .. } = self;
        if header.count == 0 {
            header.max_timestamp = record.timestamp;
            if !header.has(BatchHeader::DELETE_HORIZON) {
                header.base_timestamp = record.timestamp;
            }
        }
        header.count += 1;
        header.max_timestamp = header.max_timestamp.max(record.timestamp);
        prefix.clear();
        prefix.push(0);
        put_varint(prefix, record.timestamp.0.wrapping_sub(header.base_timestamp.0));
        put_varint(prefix, record.offset - header.base_offset);
        // The record's length comes first but counts the deltas, so append it and rotate it to the
        // front.
        let deltas_len = prefix.len();
        put_varint(prefix, deltas_len.saturating_add(contents_len) as i64);
        prefix.rotate_left(deltas_len);
        body.write(prefix)
    }

    pub fn finish(self) -> Result<Batch, Malformed> {
        drop(self.contents);
        Ok(self.header.encode(&self.body.finish()?))
    }
}

impl BatchHeader {
    /// A batch of `records` under this header's offsets, producer and codec.
    pub fn fill(self, records: &[Record]) -> Result<Batch, Malformed> {
        let mut builder = BatchBuilder::new(self)?;
        records.iter().try_for_each(|record| builder.push(record))?;
        builder.finish()
    }
}
