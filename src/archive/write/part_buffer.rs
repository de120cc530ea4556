//! The bytes of a segment that wait to fill a part.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

/// Smaller runs are gathered, so that a part is not written in thousands of pieces.
const WORTH_SHARING: usize = 16 << 10;
const GATHER_LEN: usize = 1 << 20;

#[derive(Default)]
pub struct Unsent {
    pieces: VecDeque<Bytes>,
    gathered: BytesMut,
    pub len: u64,
}

impl Unsent {
    pub fn copy(&mut self, bytes: &[u8]) {
        if self.gathered.capacity() - self.gathered.len() < bytes.len() {
            self.close();
            self.gathered =
                BytesMut::with_capacity(bytes.len().max(GATHER_LEN.min(self.len as usize)));
        }
        self.gathered.extend_from_slice(bytes);
        self.len += bytes.len() as u64;
    }

    /// Keeps the buffer that `bytes` lie in, so it suits a caller that sends all of that buffer.
    pub fn share(&mut self, bytes: &Bytes) {
        if bytes.len() < WORTH_SHARING {
            return self.copy(bytes);
        }
        self.close();
        self.pieces.push_back(bytes.clone());
        self.len += bytes.len() as u64;
    }

    fn close(&mut self) {
        self.pieces.extend((!self.gathered.is_empty()).then(|| self.gathered.split().freeze()));
    }

    /// The first `len` bytes, or all.
    pub fn take(&mut self, len: u64) -> Vec<Bytes> {
        self.close();
        let (mut taken, rest) = (Vec::new(), self.len.saturating_sub(len));
        while self.len > rest
            && let Some(first) = self.pieces.front_mut()
        {
            let piece = first.split_to(first.len().min((self.len - rest) as usize));
            self.len -= piece.len() as u64;
            taken.push(piece);
            self.pieces.pop_front_if(|first| first.is_empty());
        }
        taken
    }
}
