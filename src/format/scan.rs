//! Checks a batch's records as they leave the decoder, and keeps none of their bytes.

use std::io::{BufRead, BufReader};
use std::ops::ControlFlow;

use super::record::{MAX_HEADERS, stray_bytes};
use super::{Batch, BatchHeader, CODEC_MEMORY, Codec, Decoder, HEADER_LEN, Malformed, Offset};
use crate::base::Timestamp;

const BUFFER_LEN: usize = 32 << 10;

/// What a scan tells of a well-formed record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordSummary {
    pub offset: Offset,
    pub timestamp: Timestamp,
    pub has_key: bool,
    /// Uncompressed, without the length in front of it.
    pub len: usize,
}

impl Batch {
    /// What a scan leases. Zero if the batch is not compressed.
    pub fn scan_memory(&self) -> usize {
        self.header.codec().map_or(0, |codec| Decoder::memory(codec, &self.bytes[HEADER_LEN..]))
    }

    /// Shows each record to `visit`, and returns what it breaks off with. For a compressed batch
    /// this blocks until it has a lease of `CODEC_MEMORY`, so the caller must hold none.
    pub fn scan<T>(
        &self,
        visit: impl FnMut(RecordSummary) -> ControlFlow<T>,
    ) -> Result<Option<T>, Malformed> {
        let codec = self.header.codec()?;
        let body = &self.bytes[HEADER_LEN..];
        if codec == Codec::None {
            return Scanner { codec, source: body, left: 0 }.run(&self.header, visit);
        }
        let _lease = CODEC_MEMORY.lease(self.scan_memory());
        let source = BufReader::with_capacity(BUFFER_LEN, Decoder::new(codec, body)?);
        Scanner { codec, source, left: 0 }.run(&self.header, visit)
    }
}

struct Scanner<R> {
    codec: Codec,
    source: R,
    /// Of the current record.
    left: usize,
}

impl<R: BufRead> Scanner<R> {
    fn run<T>(
        mut self,
        header: &BatchHeader,
        mut visit: impl FnMut(RecordSummary) -> ControlFlow<T>,
    ) -> Result<Option<T>, Malformed> {
        for nth in 1..=header.count {
            let record = self.record(header)?;
            // Reading to the end also makes the codec check its checksum.
            if nth == header.count && !self.ready()?.is_empty() {
                return Err(stray_bytes());
            }
            if let ControlFlow::Break(found) = visit(record) {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    fn record(&mut self, header: &BatchHeader) -> Result<RecordSummary, Malformed> {
        self.left = usize::MAX;
        let len = usize::try_from(self.varint()?).map_err(|_| Malformed::Truncated)?;
        self.left = len;
        self.skip(1)?;
        let created = Timestamp(header.base_timestamp.0.wrapping_add(self.varint()?));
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
        if self.left > 0 {
            return Err(stray_bytes());
        }
        let appended = header.has(BatchHeader::LOG_APPEND_TIME);
        let timestamp = if appended { header.max_timestamp } else { created };
        Ok(RecordSummary { offset, timestamp, has_key, len })
    }

    fn ready(&mut self) -> Result<&[u8], Malformed> {
        self.source.fill_buf().map_err(|cause| self.codec.broken(cause))
    }

    /// Counts `len` bytes against the record's length.
    fn claim(&mut self, len: usize) -> Result<(), Malformed> {
        let Some(left) = self.left.checked_sub(len) else { return Err(Malformed::Truncated) };
        self.left = left;
        Ok(())
    }

    fn varint(&mut self) -> Result<i64, Malformed> {
        let mut zigzag = 0_u64;
        for nth in 0..10 {
            self.claim(1)?;
            let &[byte, ..] = self.ready()? else { return Err(Malformed::Truncated) };
            self.source.consume(1);
            zigzag |= u64::from(byte & 0x7f) << (7 * nth);
            if byte < 0x80 {
                return Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
            }
        }
        Err(Malformed::invalid("a varint runs past ten bytes"))
    }

    fn skip(&mut self, mut len: usize) -> Result<(), Malformed> {
        self.claim(len)?;
        while len > 0 {
            let step = self.ready()?.len().min(len);
            if step == 0 {
                return Err(Malformed::Truncated);
            }
            self.source.consume(step);
            len -= step;
        }
        Ok(())
    }

    /// False for null.
    fn skip_nullable(&mut self) -> Result<bool, Malformed> {
        match usize::try_from(self.varint()?) {
            Ok(len) => self.skip(len).map(|()| true),
            Err(_) => Ok(false),
        }
    }
}
