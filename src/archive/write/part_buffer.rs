//! Buffers a segment's bytes until they fill a chunk, or one part of a multipart upload.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

/// Shorter slices are copied together, so that a part does not consist of thousands of them.
const MIN_SHARED_LEN: usize = 16 << 10;
const GATHER_LEN: usize = 1 << 20;

#[derive(Default)]
pub struct PartBuffer {
    slices: VecDeque<Bytes>,
    /// Copied bytes, which come after all of `slices`.
    gathered: BytesMut,
    pub len: u64,
}

impl From<Bytes> for PartBuffer {
    fn from(bytes: Bytes) -> Self {
        Self { len: bytes.len() as u64, slices: [bytes].into(), gathered: BytesMut::new() }
    }
}

impl PartBuffer {
    pub fn copy(&mut self, bytes: &[u8]) {
        if self.gathered.capacity() - self.gathered.len() < bytes.len() {
            self.finish_gathering();
            self.gathered =
                BytesMut::with_capacity(bytes.len().max(GATHER_LEN.min(self.len as usize)));
        }
        self.gathered.extend_from_slice(bytes);
        self.len += bytes.len() as u64;
    }

    /// Appends without a copy. This keeps the whole allocation behind `bytes` alive, so it suits a
    /// caller that sends all of that allocation.
    pub fn share(&mut self, bytes: &Bytes) {
        if bytes.len() < MIN_SHARED_LEN {
            return self.copy(bytes);
        }
        self.finish_gathering();
        self.slices.push_back(bytes.clone());
        self.len += bytes.len() as u64;
    }

    fn finish_gathering(&mut self) {
        self.slices.extend((!self.gathered.is_empty()).then(|| self.gathered.split().freeze()));
    }

    /// Returns `len` bytes from `start` on. They are copied only if they span several slices.
    pub fn read(&mut self, mut start: usize, len: usize) -> Bytes {
        self.finish_gathering();
        let mut copied = Vec::new();
        for slice in &self.slices {
            let skipped = start.min(slice.len());
            start -= skipped;
            let wanted = skipped..slice.len().min(skipped + len - copied.len());
            if wanted.len() == len {
                return slice.slice(wanted);
            }
            copied.reserve_exact(len - copied.len());
            copied.extend_from_slice(&slice[wanted]);
        }
        copied.into()
    }

    /// Removes and returns the first `len` bytes, or all if there are fewer.
    pub fn take(&mut self, len: u64) -> Vec<Bytes> {
        self.finish_gathering();
        let mut taken = Vec::new();
        let remaining = self.len.saturating_sub(len);
        while self.len > remaining
            && let Some(first) = self.slices.front_mut()
        {
            let slice = first.split_to(first.len().min((self.len - remaining) as usize));
            self.len -= slice.len() as u64;
            taken.push(slice);
            self.slices.pop_front_if(|first| first.is_empty());
        }
        taken
    }
}
