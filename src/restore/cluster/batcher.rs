//! Packs archived records into the batches that the new topic gets. No I/O.
//!
//! A batch's sequence number is its distance from the copy's first offset. So a broker accepts each
//! batch only at its own place, whichever run sends it.

use std::collections::VecDeque;

use super::progress::{CopyProgress, LeftOut, Mark};
use super::records::Run;
use crate::base::{Error, Result, blocking};
use crate::client::ProduceLimits;
use crate::format::{Batch, BatchHeader, Codec, HEADER_LEN, Offset, Record};

const MAX_BATCH_BYTES: u64 = 1 << 20;
const MAX_BATCH_RECORDS: usize = 16 << 10;

/// A batch to send, and the progress once it is written.
pub(super) struct Outgoing {
    pub batch: Batch,
    pub reached: Mark,
    /// For each group position that it passes.
    pub marks: Vec<Mark>,
    pub left_out: LeftOut,
}

pub(super) struct Batcher {
    header: BatchHeader,
    first: Offset,
    limits: ProduceLimits,
    /// Before compression.
    max_bytes: u64,
    /// The archived offsets of groups that have not been passed yet, in order.
    positions: VecDeque<Offset>,
    records: Vec<Record>,
    bytes: u64,
    /// With `records`.
    reached: Mark,
    marks: Vec<Mark>,
    pub left_out: LeftOut,
}

/// At least the size of a record in a batch that is not compressed.
pub(super) fn size_of_record(record: &Record) -> u64 {
    let len = |field: &Option<bytes::Bytes>| field.as_ref().map_or(0, |it| it.len());
    let headers = record.headers.iter().map(|(name, value)| name.len() + len(value) + 10);
    (len(&record.key) + len(&record.value) + headers.sum::<usize>() + 34) as u64
}

/// How many bytes of records always fit, with room for a codec that makes them larger.
pub(super) fn room_in_batch(limits: &ProduceLimits) -> u64 {
    let limit = limits.max_batch_bytes.min(MAX_BATCH_BYTES);
    limit.saturating_sub(limit / 64 + 2 * HEADER_LEN as u64)
}

/// `records` as one batch from offset 0, under `header`'s producer.
pub(super) fn build(
    header: BatchHeader,
    limits: &ProduceLimits,
    mut records: Vec<Record>,
) -> Result<Batch> {
    records.iter_mut().zip(0..).for_each(|(record, nth)| record.offset = Offset(nth));
    let header = BatchHeader { last_offset_delta: records.len() as i32 - 1, ..header };
    let fill = |header: BatchHeader| blocking(|| header.fill(&records)).map_err(Error::damaged);
    if limits.decompresses || header.codec() == Ok(Codec::None) {
        return fill(header.with_codec(Codec::None));
    }
    let batch = fill(header)?;
    match batch.bytes.len() as u64 > limits.max_batch_bytes {
        // Its producer may have compressed it harder, which another codec can make up for.
        true => fill(header.with_codec(Codec::Zstd)),
        false => Ok(batch),
    }
}

impl Batcher {
    /// `positions` are in order. `max_bytes` can make batches smaller than `limits` allow.
    pub fn new(
        progress: &CopyProgress,
        limits: ProduceLimits,
        max_bytes: u64,
        positions: &[Offset],
    ) -> Self {
        let reached = progress.reached;
        Self {
            header: BatchHeader {
                producer_id: progress.producer.id,
                producer_epoch: progress.producer.epoch,
                ..BatchHeader::blank(Offset::ZERO)
            },
            first: progress.start.target,
            limits,
            max_bytes: room_in_batch(&limits).min(max_bytes),
            positions: positions.iter().copied().filter(|&it| it >= reached.source).collect(),
            records: Vec::new(),
            bytes: 0,
            reached,
            marks: Vec::new(),
            left_out: progress.left_out,
        }
    }

    /// Returns the batches that have become full.
    pub fn add(&mut self, run: Run) -> Result<Vec<Outgoing>> {
        let mut full = Vec::new();
        for record in run.records {
            let size = size_of_record(&record);
            if self.bytes + size > self.max_bytes || self.records.len() == MAX_BATCH_RECORDS {
                full.extend(self.flush()?);
            }
            if self.records.is_empty() {
                self.header = self.header.with_codec(run.codec);
            }
            while let Some(source) = self.positions.pop_front_if(|it| *it <= record.offset) {
                self.marks.push(Mark { source, target: self.reached.target });
            }
            self.reached = Mark { source: record.offset + 1, target: self.reached.target + 1 };
            self.bytes += size;
            self.records.push(record);
        }
        self.left_out.without_key += run.left_out.without_key;
        self.left_out.of_unknown_outcome += run.left_out.of_unknown_outcome;
        Ok(full)
    }

    pub fn flush(&mut self) -> Result<Option<Outgoing>> {
        if self.records.is_empty() {
            return Ok(None);
        }
        let written_before = self.reached.target - self.first - self.records.len() as i64;
        let header = BatchHeader {
            base_sequence: (written_before & i64::from(i32::MAX)) as i32,
            ..self.header
        };
        self.bytes = 0;
        Ok(Some(Outgoing {
            batch: build(header, &self.limits, std::mem::take(&mut self.records))?,
            reached: self.reached,
            marks: std::mem::take(&mut self.marks),
            left_out: self.left_out,
        }))
    }
}
