//! Checks a batch's records as they leave the decoder, and keeps none of their bytes.

use std::io::{BufRead, BufReader};
use std::ops::ControlFlow;

use super::record::{MAX_HEADERS, stray_bytes};
use super::{Batch, BatchHeader, CODEC_MEMORY, Codec, Decoder, HEADER_LEN, Malformed, Offset};
use crate::base::Timestamp;

const BUFFER_LEN: usize = 32 << 10;

/// What a scan reports about a well-formed record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordSummary {
    pub offset: Offset,
    pub timestamp: Timestamp,
    pub has_key: bool,
    /// The record's uncompressed length, without its length prefix.
    pub len: usize,
}

impl Batch {
    /// How many bytes of `CODEC_MEMORY` a scan leases. Zero if the batch is not compressed.
    pub fn scan_memory(&self) -> usize {
        self.header.codec().map_or(0, |codec| Decoder::memory(codec, &self.bytes[HEADER_LEN..]))
    }

    /// Calls `on_record` for each record until it breaks, and returns the break value. For a
    /// compressed batch this blocks until it has a lease of `CODEC_MEMORY`, so the caller must hold
    /// none.
    pub fn scan<T>(
        &self,
        on_record: impl FnMut(RecordSummary) -> ControlFlow<T>,
    ) -> Result<Option<T>, Malformed> {
        let codec = self.header.codec()?;
        let body = &self.bytes[HEADER_LEN..];
        if codec == Codec::None {
            return RecordScanner { codec, source: body, record_bytes_left: 0 }
                .run(&self.header, on_record);
        }
        let _lease = CODEC_MEMORY.lease(self.scan_memory());
        let source = BufReader::with_capacity(BUFFER_LEN, Decoder::new(codec, body)?);
        RecordScanner { codec, source, record_bytes_left: 0 }.run(&self.header, on_record)
    }
}

struct RecordScanner<R> {
    codec: Codec,
    source: R,
    record_bytes_left: usize,
}

impl<R: BufRead> RecordScanner<R> {
    fn run<T>(
        mut self,
        header: &BatchHeader,
        mut on_record: impl FnMut(RecordSummary) -> ControlFlow<T>,
    ) -> Result<Option<T>, Malformed> {
        for nth in 1..=header.count {
            let record = self.record(header)?;
            // Reading to the end also makes the codec check its checksum.
            if nth == header.count && !self.buffered()?.is_empty() {
                return Err(stray_bytes());
            }
            if let ControlFlow::Break(found) = on_record(record) {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    fn record(&mut self, header: &BatchHeader) -> Result<RecordSummary, Malformed> {
        self.record_bytes_left = usize::MAX;
        let len = usize::try_from(self.varint()?).map_err(|_| Malformed::Truncated)?;
        self.record_bytes_left = len;
        self.skip(1)?;
        let create_time = Timestamp(header.base_timestamp.0.wrapping_add(self.varint()?));
        let offset = header.base_offset + self.varint()?;
        if !header.offsets().contains(&offset) {
            return Err(Malformed::invalid("a record's offset lies outside its batch"));
        }
        let has_key = self.skip_nullable()?;
        self.skip_nullable()?;
        let headers = usize::try_from(self.varint()?).ok().filter(|&count| count <= MAX_HEADERS);
        for _ in 0..headers.ok_or_else(|| Malformed::invalid("a record has too many headers"))? {
            if !self.skip_nullable()? {
                return Err(Malformed::invalid("a header has no name"));
            }
            self.skip_nullable()?;
        }
        if self.record_bytes_left > 0 {
            return Err(stray_bytes());
        }
        let has_log_append_time = header.has(BatchHeader::LOG_APPEND_TIME);
        let timestamp = if has_log_append_time { header.max_timestamp } else { create_time };
        Ok(RecordSummary { offset, timestamp, has_key, len })
    }

    fn buffered(&mut self) -> Result<&[u8], Malformed> {
        self.source.fill_buf().map_err(|cause| self.codec.broken(cause))
    }

    /// Counts `len` bytes against the record's length.
    fn count_bytes(&mut self, len: usize) -> Result<(), Malformed> {
        let Some(record_bytes_left) = self.record_bytes_left.checked_sub(len) else {
            return Err(Malformed::Truncated);
        };
        self.record_bytes_left = record_bytes_left;
        Ok(())
    }

    fn varint(&mut self) -> Result<i64, Malformed> {
        let mut zigzag = 0_u64;
        for nth in 0..10 {
            self.count_bytes(1)?;
            let &[byte, ..] = self.buffered()? else { return Err(Malformed::Truncated) };
            self.source.consume(1);
            zigzag |= u64::from(byte & 0x7f) << (7 * nth);
            if byte < 0x80 {
                return Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
            }
        }
        Err(Malformed::invalid("a varint runs past ten bytes"))
    }

    fn skip(&mut self, mut len: usize) -> Result<(), Malformed> {
        self.count_bytes(len)?;
        while len > 0 {
            let step = self.buffered()?.len().min(len);
            if step == 0 {
                return Err(Malformed::Truncated);
            }
            self.source.consume(step);
            len -= step;
        }
        Ok(())
    }

    /// Skips a length-prefixed field. Returns false if it is null.
    fn skip_nullable(&mut self) -> Result<bool, Malformed> {
        match usize::try_from(self.varint()?) {
            Ok(len) => self.skip(len).map(|()| true),
            Err(_) => Ok(false),
        }
    }
}
