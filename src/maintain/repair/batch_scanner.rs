//! Separates sound batches from damage, in bytes that no index checksum covers.
//!
//! A batch's own CRC leaves out its base offset and its leader epoch. So its neighbours, or the
//! manifest, must confirm both.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::archive::epoch_of;
use crate::base::{Position, ReadAt};
use crate::format::{Batch, BatchHeader, EpochRuns, HEADER_LEN, Offset};
use crate::log::{BatchReader, ReadStep};

pub enum ScanItem {
    Sound(Batch),
    /// Offsets whose batches are damaged or missing.
    Lost(Range<Offset>),
}

/// What the manifest, the index or the names of objects say about the bytes to scan.
pub struct ExpectedContents {
    /// The length of the batches, or `u64::MAX` if nothing tells.
    pub len: u64,
    pub start: Offset,
    /// The offsets at which the batches may end, in order: the one that the manifest or index
    /// gives, or else the first offsets of later objects.
    pub ends: Vec<Offset>,
    pub epochs: EpochRuns,
    /// Below this offset, the stored epochs mean nothing.
    pub adopted_at: Offset,
}

impl ExpectedContents {
    /// The offsets that are lost, if the last batches are and `next_offset` was the first of theirs.
    pub fn tail_from(&self, next_offset: Offset) -> Range<Offset> {
        let end = self.ends.iter().copied().find(|&end| end >= next_offset);
        next_offset..end.unwrap_or(next_offset + 1)
    }
}

/// A batch that has passed its CRC, and whose offsets and epoch are not confirmed yet.
struct UnconfirmedBatch {
    position: Position,
    /// The offset at which the previous batch ends.
    previous_end: Offset,
    batch: Batch,
}

pub struct BatchScanner {
    expected: ExpectedContents,
    reader: BatchReader,
    /// The next batch, read early so that it can confirm the one before it.
    lookahead: Option<UnconfirmedBatch>,
    /// A sound batch to return next, after the `Lost` that precedes it.
    queued: Option<Batch>,
    /// The last sound batch.
    previous: Option<BatchHeader>,
    /// Where the last sound batch ends in the file.
    sound_to: Position,
    /// Whether an earlier batch showed that the log cleaner has removed records.
    shows_cleaning: bool,
}

impl BatchScanner {
    pub fn new(file: Arc<dyn ReadAt>, expected: ExpectedContents) -> io::Result<Self> {
        // After a trim, the first batch can begin before its segment does.
        let first = BatchHeader::parse(&file.read_at(Position(0), HEADER_LEN)?).ok();
        let straddling = first.filter(|first| first.offsets().contains(&expected.start));
        let from = straddling.map_or(expected.start, |first| first.base_offset);
        let mut scanner = Self {
            reader: BatchReader::new(file, Position(0), from).closed(true),
            expected,
            lookahead: None,
            queued: None,
            previous: None,
            sound_to: Position(0),
            shows_cleaning: false,
        };
        scanner.lookahead = scanner.read_batch()?;
        Ok(scanner)
    }

    pub fn next(&mut self) -> io::Result<Option<ScanItem>> {
        if let Some(batch) = self.queued.take() {
            return Ok(Some(ScanItem::Sound(batch)));
        }
        let next_offset = self.previous.map_or(self.expected.start, |it| it.next_offset());
        while let Some(found) = self.lookahead.take() {
            self.lookahead = self.read_batch()?;
            if !self.has_right_offsets(&found) || !self.has_right_epoch(&found.batch.header) {
                continue;
            }
            let UnconfirmedBatch { position, previous_end, batch } = found;
            let follows_damage = position != self.sound_to;
            self.shows_cleaning |=
                previous_end < batch.header.base_offset || is_compacted(&batch.header);
            self.previous = Some(batch.header);
            self.sound_to = position + batch.header.len as u64;
            if !follows_damage {
                return Ok(Some(ScanItem::Sound(batch)));
            }
            let lost = next_offset..batch.header.base_offset;
            self.queued = Some(batch);
            return Ok(Some(ScanItem::Lost(lost)));
        }
        let has_damaged_tail = self.sound_to.0 < self.expected.len;
        self.sound_to = Position(self.expected.len);
        Ok(has_damaged_tail.then(|| ScanItem::Lost(self.expected.tail_from(next_offset))))
    }

    fn read_batch(&mut self) -> io::Result<Option<UnconfirmedBatch>> {
        loop {
            let (position, previous_end) = self.reader.cursor();
            match self.reader.step()? {
                ReadStep::Good(batch) => {
                    return Ok(Some(UnconfirmedBatch {
                        position,
                        previous_end: previous_end.max(self.expected.start),
                        batch,
                    }));
                }
                ReadStep::Bad(_) => {}
                ReadStep::End => return Ok(None),
            }
        }
    }

    fn has_right_offsets(
        &self,
        UnconfirmedBatch { previous_end, batch, .. }: &UnconfirmedBatch,
    ) -> bool {
        let header = &batch.header;
        let following = self.lookahead.as_ref().map(|it| it.batch.header.base_offset);
        let end = self.expected.ends.iter().copied().find(|end| end > previous_end);
        match header.base_offset.cmp(previous_end) {
            std::cmp::Ordering::Equal => true,
            std::cmp::Ordering::Less => {
                following.or(end).is_none_or(|it| it == header.next_offset())
            }
            // Offsets were skipped. Either a cleaner removed them, or the base offset is damaged,
            // and then the batch runs into whatever follows.
            std::cmp::Ordering::Greater => match following.or(end) {
                Some(limit) => header.next_offset() <= limit,
                None => self.shows_cleaning || is_compacted(header),
            },
        }
    }

    fn has_right_epoch(&self, header: &BatchHeader) -> bool {
        let epoch = header.leader_epoch;
        if header.base_offset < self.expected.adopted_at {
            return true;
        }
        if let Some(known) = self.expected.epochs.epoch_at(header.last_offset()) {
            return known == epoch;
        }
        let previous = self.previous.map(|it| epoch_of(&it, self.expected.adopted_at));
        let following = self.lookahead.as_ref().map(|it| it.batch.header.leader_epoch);
        // Epochs never fall. If the following epoch is below the previous one, the following batch
        // is the damaged one.
        previous <= Some(epoch) && following.is_none_or(|it| epoch <= it || Some(it) < previous)
    }
}

/// Whether the batch has fewer records than offsets, as after compaction.
fn is_compacted(header: &BatchHeader) -> bool {
    i64::from(header.count) < header.next_offset() - header.base_offset
}
