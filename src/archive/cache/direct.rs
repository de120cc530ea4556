//! Writes a file past the page cache, with `O_DIRECT`.

use std::fs::File;
use std::io::{self, IoSlice, Write};

use bytes::{Buf, BufMut, BytesMut};
use rustix::fs::{OFlags, fcntl_setfl};

/// Such a write must start and end on a multiple of this, in memory and in the file.
const BLOCK: usize = 4096;

/// An empty buffer for a chunk, which `write` can use as it lies unless it is small.
pub fn chunk_buffer(len: usize) -> BytesMut {
    if len < 16 * BLOCK { BytesMut::with_capacity(len) } else { aligned_buffer(len) }
}

fn aligned_buffer(len: usize) -> BytesMut {
    let mut buffer = BytesMut::with_capacity(len + BLOCK);
    let skipped = buffer.as_ptr().addr().wrapping_neg() % BLOCK;
    buffer.put_bytes(0, skipped);
    buffer.advance(skipped);
    buffer
}

/// Fills an empty file, and may pad it with zeros. Where the filesystem or the buffer does not
/// allow a direct write, it makes an ordinary one.
pub fn write(mut file: &File, bytes: &[u8]) -> io::Result<()> {
    let (blocks, rest) = bytes.split_at(bytes.len() - bytes.len() % BLOCK);
    let mut last = aligned_buffer(BLOCK);
    last.put_slice(rest);
    last.resize(rest.len().next_multiple_of(BLOCK), 0);
    let mut written = 0;
    if fcntl_setfl(file, OFlags::DIRECT).is_ok() {
        // A real fault, such as a full disk, comes again below.
        written = file.write_vectored(&[IoSlice::new(blocks), IoSlice::new(&last)]).unwrap_or(0);
        fcntl_setfl(file, OFlags::empty())?;
    }
    file.write_all(bytes.get(written..).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Seek};

    use super::*;

    #[test]
    fn any_length_at_any_address_arrives_whole() {
        for (len, skew) in [(1, 0), (BLOCK, 0), (3 * BLOCK + 5, 0), (3 * BLOCK + 5, 1)] {
            let (mut file, mut buffer) = (tempfile::tempfile().unwrap(), aligned_buffer(len + 1));
            buffer.extend((0..len + skew).map(|at| (at % 251) as u8 + 1));
            assert_eq!(buffer.as_ptr().addr() % BLOCK, 0);
            write(&file, &buffer[skew..]).unwrap();
            let mut read = Vec::new();
            file.rewind().unwrap();
            file.read_to_end(&mut read).unwrap();
            assert!(read[..len] == buffer[skew..] && read.len() < len + BLOCK, "{len}, {skew}");
            // Only a direct write pads.
            let direct = skew == 0 && fcntl_setfl(&file, OFlags::DIRECT).is_ok();
            assert!(!direct || read.len() % BLOCK == 0, "{len} bytes went through the page cache");
        }
    }
}
