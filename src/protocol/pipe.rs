//! Moves bytes from one socket to another with `splice`, which passes pages and copies nothing.

use std::io;
use std::os::fd::OwnedFd;

use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::Interest;
use tokio::net::TcpStream;

/// The most that an ordinary user may ask for by default.
const CAPACITY: usize = 1 << 20;

pub struct Pipe {
    outlet: OwnedFd,
    inlet: OwnedFd,
}

fn some(moved: rustix::io::Result<usize>) -> io::Result<usize> {
    Some(moved?).filter(|&len| len > 0).ok_or(io::ErrorKind::UnexpectedEof.into())
}

impl Pipe {
    pub fn new() -> io::Result<Self> {
        let (outlet, inlet) = pipe_with(PipeFlags::CLOEXEC)?;
        // A smaller one only takes more calls.
        let _ = fcntl_setpipe_size(&inlet, CAPACITY);
        Ok(Self { outlet, inlet })
    }

    /// The pipe must be empty, so that only the socket can make this wait.
    pub async fn fill(&self, from: &TcpStream, len: usize) -> io::Result<usize> {
        let step = || some(splice(from, None, &self.inlet, None, len, SpliceFlags::NONBLOCK));
        from.async_io(Interest::READABLE, step).await
    }

    pub async fn drain(&self, to: &TcpStream, len: usize) -> io::Result<usize> {
        let step = || some(splice(&self.outlet, None, to, None, len, SpliceFlags::NONBLOCK));
        to.async_io(Interest::WRITABLE, step).await
    }
}
