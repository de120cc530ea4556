//! Moves bytes from one socket to another with `splice`, which passes pages and copies nothing.

use std::io;
use std::os::fd::OwnedFd;

use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::Interest;
use tokio::net::TcpStream;

/// The most that an ordinary user may ask for by default.
const CAPACITY: usize = 1 << 20;

pub struct Pipe {
    read_end: OwnedFd,
    write_end: OwnedFd,
}

/// Treats a `splice` that moved no bytes as the end of the stream.
fn nonzero(moved: rustix::io::Result<usize>) -> io::Result<usize> {
    Some(moved?).filter(|&len| len > 0).ok_or(io::ErrorKind::UnexpectedEof.into())
}

impl Pipe {
    pub fn new() -> io::Result<Self> {
        let (read_end, write_end) = pipe_with(PipeFlags::CLOEXEC)?;
        // If this fails, the smaller pipe only takes more calls.
        let _ = fcntl_setpipe_size(&write_end, CAPACITY);
        Ok(Self { read_end, write_end })
    }

    /// Moves up to `len` bytes into the pipe, and returns how many. The pipe must be empty, so that
    /// only the socket can make this wait.
    pub async fn fill(&self, from: &TcpStream, len: usize) -> io::Result<usize> {
        let step =
            || nonzero(splice(from, None, &self.write_end, None, len, SpliceFlags::NONBLOCK));
        from.async_io(Interest::READABLE, step).await
    }

    /// Moves up to `len` bytes out of the pipe, and returns how many.
    pub async fn drain(&self, to: &TcpStream, len: usize) -> io::Result<usize> {
        let step = || nonzero(splice(&self.read_end, None, to, None, len, SpliceFlags::NONBLOCK));
        to.async_io(Interest::WRITABLE, step).await
    }
}
