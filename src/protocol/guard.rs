//! Decodes untrusted messages. The protocol crate reserves memory for as many elements as a frame
//! has bytes, which can be a hundred times the frame's size.
//!
//! Each message is therefore decoded twice. The first pass is a dry run through a buffer that
//! lowers every large number which could be a count, and that fails after a fixed number of fields.
//! An array whose count was lowered runs out of bytes or of fields. So if the dry run succeeds, no
//! count was lowered, and the real pass meets the same counts.

use std::ops::Range;

use bytes::{Buf, Bytes, TryGetError};
use kafka_protocol::protocol::Decodable;
use kafka_protocol::protocol::buf::{ByteBuf, NotEnoughBytesError};

use crate::base::{Error, Result};

/// Who sent a message, which decides how many fields it may have.
#[derive(Clone, Copy)]
pub enum Peer {
    /// Enough for a fetch of 10,000 partitions.
    Client = 200_000,
    /// Enough for the metadata of several hundred thousand partitions.
    Broker = 8_000_000,
}

/// Decodes one message, and advances `bytes` past it.
pub fn decode<T: Decodable>(bytes: &mut Bytes, version: i16, sender: Peer) -> Result<T> {
    let malformed = |cause| Error::damaged(format_args!("a message is malformed: {cause:.200}"));
    let fields = sender as usize;
    let mut dry_run = DryRun { bytes: bytes.clone(), fields, varint: None, lowered: None };
    match T::decode(&mut dry_run, version).and_then(|_| Ok(dry_run.count_field()?)) {
        Err(_) if dry_run.fields == 0 => Err(malformed(format!("it has over {fields} fields"))),
        Err(cause) => Err(malformed(cause.to_string())),
        Ok(()) => T::decode(bytes, version).map_err(|cause| malformed(cause.to_string())),
    }
}

/// The buffer that the dry run decodes from.
struct DryRun {
    bytes: Bytes,
    /// How many more fields may be read.
    fields: usize,
    /// The part of a varint that is still to be handed out, and how many bytes that takes.
    varint: Option<(u32, usize)>,
    /// The last number, if it was lowered. It may yet turn out to be a length.
    lowered: Option<Lowered>,
}

/// A number that the decoder was given a lower value for.
struct Lowered {
    to: usize,
    by: usize,
    /// A varint is a count, a length or a tag. Only a length has reason to be this large.
    must_be_length: bool,
}

const REFUSED: TryGetError = TryGetError { requested: 1, available: 0 };

impl DryRun {
    /// Counts one field. Fails if there are too many, or the previous varint was left half read, or
    /// was lowered and then not used as a length.
    fn count_field(&mut self) -> Result<(), TryGetError> {
        self.fields = self.fields.saturating_sub(1);
        let length_unused = self.lowered.take().is_some_and(|lowered| lowered.must_be_length);
        if self.fields == 0 || length_unused || self.varint.is_some() {
            Err(REFUSED)
        } else {
            Ok(())
        }
    }

    /// Caps `number` just above the largest count that could be real. Small numbers are left alone,
    /// because tags among them steer the decoder.
    fn lower(&mut self, number: usize, must_be_length: bool) -> u32 {
        let to = (self.bytes.len().min(self.fields) + 2).max(127);
        self.lowered = (number > to).then(|| Lowered { to, by: number - to, must_be_length });
        number.min(to) as u32
    }
}

macro_rules! counted {
    ($($method:ident: $number:ty),*) => {$(
        fn $method(&mut self) -> Result<$number, TryGetError> {
            self.count_field()?;
            self.bytes.$method()
        }
    )*};
}

impl Buf for DryRun {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }

    counted!(try_get_i8: i8, try_get_i16: i16, try_get_u16: u16, try_get_i64: i64);

    fn try_copy_to_slice(&mut self, out: &mut [u8]) -> Result<(), TryGetError> {
        self.count_field()?;
        self.bytes.try_copy_to_slice(out)
    }

    fn try_get_i32(&mut self) -> Result<i32, TryGetError> {
        self.count_field()?;
        let number = self.bytes.try_get_i32()?;
        Ok(usize::try_from(number).map_or(number, |number| self.lower(number, false) as i32))
    }

    /// A byte of a varint, or a boolean. A boolean above 127 looks like the start of a varint.
    /// That is harmless: bytes that are not lowered are handed out as they came, and lowered
    /// ones fail unless all of them together are used as a length.
    fn try_get_u8(&mut self) -> Result<u8, TryGetError> {
        let (rest, len) = match self.varint.take() {
            Some(pending) => pending,
            None => {
                self.count_field()?;
                let len =
                    self.bytes.iter().take(5).position(|&byte| byte < 0x80).ok_or(REFUSED)? + 1;
                let digits = self.bytes.split_to(len);
                let number =
                    digits.iter().rev().fold(0, |n, byte| n << 7 | usize::from(byte & 0x7f));
                (self.lower(number, true), len)
            }
        };
        self.varint = (len > 1).then_some((rest >> 7, len - 1));
        Ok((rest & 0x7f) as u8 | u8::from(len > 1) << 7)
    }
}

impl ByteBuf for DryRun {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.bytes.slice(range)
    }

    fn get_bytes(&mut self, len: usize) -> Bytes {
        self.bytes.split_to(len)
    }

    fn try_get_bytes(&mut self, len: usize) -> Result<Bytes, NotEnoughBytesError> {
        match self.lowered.take() {
            None => self.bytes.try_get_bytes(len),
            // A compact length is one more than the number of bytes.
            Some(Lowered { to, by, .. }) if len + 1 >= to => self.bytes.try_get_bytes(len + by),
            Some(_) => Err(NotEnoughBytesError),
        }
    }
}
