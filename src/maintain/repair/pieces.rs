//! Tells the batches that can be trusted from the rest, in bytes that no index vouches for.
//!
//! A batch's own CRC leaves out its base offset and its leader epoch. So its neighbours, or the
//! manifest, must confirm both.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::base::{Position, ReadAt};
use crate::format::{Batch, BatchHeader, EpochRuns, HEADER_LEN, Offset};
use crate::log::{BatchReader, ReadStep};

pub enum Piece {
    Sound(Batch),
    Lost(Range<Offset>),
}

/// What is known of the bytes from elsewhere.
pub struct Expected {
    pub len: u64,
    pub start: Offset,
    /// Where they may end, in order: the manifest's word, or else where other objects begin.
    pub ends: Vec<Offset>,
    pub epochs: EpochRuns,
}

struct Found {
    position: Position,
    /// The offset at which the batch before it ends.
    after: Offset,
    batch: Batch,
}

pub struct Pieces {
    expected: Expected,
    reader: BatchReader,
    ahead: Option<Found>,
    /// Sound, and waiting behind a `Lost`.
    held: Option<Batch>,
    previous: Option<BatchHeader>,
    reached: Position,
    shows_cleaning: bool,
}

impl Pieces {
    pub fn new(file: Arc<dyn ReadAt>, expected: Expected) -> io::Result<Self> {
        // At a trim, a first batch can begin before its segment.
        let first = BatchHeader::parse(&file.read_at(Position(0), HEADER_LEN)?).ok();
        let early = first.filter(|first| first.offsets().contains(&expected.start));
        let from = early.map_or(expected.start, |first| first.base_offset);
        let mut pieces = Self {
            reader: BatchReader::new(file, Position(0), from).closed(true),
            expected,
            ahead: None,
            held: None,
            previous: None,
            reached: Position(0),
            shows_cleaning: false,
        };
        pieces.ahead = pieces.read()?;
        Ok(pieces)
    }

    pub fn next(&mut self) -> io::Result<Option<Piece>> {
        if let Some(batch) = self.held.take() {
            return Ok(Some(Piece::Sound(batch)));
        }
        let next_offset = self.previous.map_or(self.expected.start, |it| it.next_offset());
        while let Some(found) = self.ahead.take() {
            self.ahead = self.read()?;
            if !self.has_right_offsets(&found) || !self.has_right_epoch(&found.batch.header) {
                continue;
            }
            let Found { position, after, batch } = found;
            let follows_damage = position != self.reached;
            self.shows_cleaning |= after < batch.header.base_offset || is_thinned(&batch.header);
            self.previous = Some(batch.header);
            self.reached = position + batch.header.len as u64;
            if !follows_damage {
                return Ok(Some(Piece::Sound(batch)));
            }
            let lost = next_offset..batch.header.base_offset;
            self.held = Some(batch);
            return Ok(Some(Piece::Lost(lost)));
        }
        let is_short = self.reached.0 < self.expected.len;
        self.reached = Position(self.expected.len);
        let end = self.expected.ends.iter().copied().find(|&end| end >= next_offset);
        Ok(is_short.then(|| Piece::Lost(next_offset..end.unwrap_or(next_offset + 1))))
    }

    fn read(&mut self) -> io::Result<Option<Found>> {
        loop {
            let (position, after) = self.reader.place();
            match self.reader.step()? {
                ReadStep::Good(batch) => {
                    return Ok(Some(Found {
                        position,
                        after: after.max(self.expected.start),
                        batch,
                    }));
                }
                ReadStep::Bad(_) => {}
                ReadStep::End => return Ok(None),
            }
        }
    }

    fn has_right_offsets(&self, Found { after, batch, .. }: &Found) -> bool {
        let header = &batch.header;
        let following = self.ahead.as_ref().map(|it| it.batch.header.base_offset);
        let end = self.expected.ends.iter().copied().find(|end| end > after);
        match header.base_offset.cmp(after) {
            std::cmp::Ordering::Equal => true,
            std::cmp::Ordering::Less => {
                following.or(end).is_none_or(|it| it == header.next_offset())
            }
            // Only a cleaner leaves offsets out. Otherwise the batch would run into what follows.
            std::cmp::Ordering::Greater => match following.or(end) {
                Some(limit) => header.next_offset() <= limit,
                None => self.shows_cleaning || is_thinned(header),
            },
        }
    }

    fn has_right_epoch(&self, header: &BatchHeader) -> bool {
        let epoch = header.leader_epoch;
        if let Some(known) = self.expected.epochs.epoch_at(header.last_offset()) {
            return known == epoch;
        }
        let previous = self.previous.map(|it| it.leader_epoch);
        let following = self.ahead.as_ref().map(|it| it.batch.header.leader_epoch);
        // A following epoch below the previous one is itself the wrong one.
        previous <= Some(epoch) && following.is_none_or(|it| epoch <= it || Some(it) < previous)
    }
}

fn is_thinned(header: &BatchHeader) -> bool {
    i64::from(header.count) < header.next_offset() - header.base_offset
}
