//! Length-prefixed frames on one socket. A peer that stalls cannot keep memory from the others.

use std::any::Any;
use std::io::IoSlice;
use std::ops::Range;
use std::task::Poll;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use tokio::io::{
    AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, Interest,
};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::pipe::Pipe;
use crate::base::{Error, Lease, MemoryBudget, Result};
use crate::log::RecordBytes;

/// Frames up to this size need no lease, and no authentication.
pub const SMALL_FRAME: usize = 64 << 10;
/// How long a peer may stall while it holds leased memory that another connection is waiting for.
const STALL_UNDER_PRESSURE: Duration = Duration::from_secs(1);

/// How much of a file is in memory at a time, where it has to pass through TLS.
const COPY_LEN: u64 = 256 << 10;

/// Pieces in memory go out in runs of about this length, and each run is freed once it is sent.
const RUN_LEN: usize = 256 << 10;

/// A socket, with or without TLS, or an in-memory pipe in tests.
pub trait ByteStream: Any + AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: Any + AsyncRead + AsyncWrite + Send + Unpin> ByteStream for T {}

/// One message's bytes. A frame above `SMALL_FRAME` has a lease on its memory.
pub struct Frame {
    pub bytes: Bytes,
    pub lease: Option<Lease>,
}

impl Frame {
    /// Returns the bytes, which keep the lease for as long as any slice of them lives.
    pub fn into_bytes(self) -> Bytes {
        match self.lease {
            Some(lease) => lease.attach(self.bytes),
            None => self.bytes,
        }
    }
}

/// Reads and writes frames, and fails if the peer stalls in the middle of one.
pub struct Connection {
    stream: BufReader<Box<dyn ByteStream>>,
    stall_timeout: Duration,
}

fn broken(cause: std::io::Error) -> Error {
    Error::unavailable(format_args!("the connection broke: {cause}")).caused_by(cause)
}

impl Connection {
    pub fn new(stream: Box<dyn ByteStream>, stall_timeout: Duration) -> Self {
        Self { stream: BufReader::new(stream), stall_timeout }
    }

    /// Waits for a frame to begin. False if the peer has closed. Safe to cancel.
    pub async fn has_more(&mut self) -> bool {
        self.stream.fill_buf().await.is_ok_and(|bytes| !bytes.is_empty())
    }

    pub async fn read_length(&mut self) -> Result<usize> {
        match unless_stalled(self.stream.read_u32(), self.stall_timeout, None).await? {
            // A TLS handshake begins with these two bytes.
            len if len >> 16 == 0x1603 => {
                Err(Error::refused("the peer speaks TLS, and this port does not"))
            }
            len => Ok(len as usize),
        }
    }

    /// Reads the `len` bytes that follow `read_length`.
    pub async fn read_body(
        &mut self,
        len: usize,
        limit: usize,
        budget: &MemoryBudget,
    ) -> Result<Frame> {
        if len > limit {
            return Err(Error::refused(format_args!(
                "a frame of {len} bytes is over the limit of {limit}"
            )));
        }
        // Memory is leased only once the peer has really sent the first `SMALL_FRAME` bytes.
        // A frame that is a little longer is common, and growing its buffer would copy most of it.
        let mut bytes =
            BytesMut::with_capacity(if len <= 2 * SMALL_FRAME { len } else { SMALL_FRAME });
        let mut lease = None;
        while bytes.len() < len {
            if bytes.len() == SMALL_FRAME {
                lease = Some(budget.lease(len as u64).await);
                bytes.reserve(len - SMALL_FRAME);
            }
            // Each `SMALL_FRAME` bytes must arrive within the stall timeout. A read also takes
            // whatever else has arrived.
            let allowed = if lease.is_some() { len } else { len.min(SMALL_FRAME) } - bytes.len();
            let mut space = (&mut bytes).limit(allowed);
            let fill = async {
                while space.remaining_mut() > allowed.saturating_sub(SMALL_FRAME) {
                    if self.stream.read_buf(&mut space).await? == 0 {
                        return Err(std::io::ErrorKind::UnexpectedEof.into());
                    }
                }
                Ok(())
            };
            unless_stalled(fill, self.stall_timeout, lease.as_ref().map(|_| budget)).await?;
        }
        Ok(Frame { bytes: bytes.freeze(), lease })
    }

    /// Sends `pieces` as one frame. `leased_from` is the budget that they are leased from, if any.
    pub async fn write(
        &mut self,
        pieces: Vec<RecordBytes>,
        leased_from: Option<&MemoryBudget>,
    ) -> Result<()> {
        let length = u32::try_from(pieces.iter().map(RecordBytes::len).sum::<u64>());
        let mut run = vec![Bytes::copy_from_slice(&length.map_err(Error::refused)?.to_be_bytes())];
        let mut run_len = 0;
        for piece in pieces {
            if run_len >= RUN_LEN || matches!(piece, RecordBytes::File(..)) {
                self.write_run(std::mem::take(&mut run), leased_from).await?;
                run_len = 0;
            }
            match piece {
                RecordBytes::Memory(bytes) => {
                    run_len += bytes.len();
                    run.push(bytes);
                }
                RecordBytes::File(..) => self.send_file(&piece, leased_from).await?,
            }
        }
        self.write_run(run, leased_from).await?;
        unless_stalled(self.stream.flush(), self.stall_timeout, leased_from).await
    }

    async fn write_run(
        &mut self,
        run: Vec<Bytes>,
        leased_from: Option<&MemoryBudget>,
    ) -> Result<()> {
        let parts: Vec<&[u8]> = run.iter().map(|bytes| &bytes[..]).collect();
        self.write_all(&parts, leased_from).await
    }

    pub async fn read_exact(&mut self, into: &mut [u8]) -> Result<()> {
        unless_stalled(self.stream.read_exact(into), self.stall_timeout, None).await.map(drop)
    }

    pub async fn flush(&mut self) -> Result<()> {
        unless_stalled(self.stream.flush(), self.stall_timeout, None).await
    }

    /// Tells the peer that nothing more will come. The connection can still be read.
    pub async fn finish_writing(&mut self) -> Result<()> {
        unless_stalled(self.stream.shutdown(), self.stall_timeout, None).await
    }

    /// Hands the next `len` bytes to another connection: within the kernel if both are plain, and
    /// otherwise through a small buffer.
    pub async fn pass(&mut self, to: &mut Self, mut len: usize) -> Result<()> {
        let mut buffer = Vec::new();
        let stall_timeout = self.stall_timeout.max(to.stall_timeout);
        while len > 0 {
            let buffered = self.stream.buffer().len();
            if let (0, Some(source), Some(sink)) =
                (buffered, self.plain_socket(), to.plain_socket())
                && let Ok(pipe) = Pipe::new()
            {
                while len > 0 {
                    let mut in_pipe =
                        unless_stalled(pipe.fill(source, len), stall_timeout, None).await?;
                    len -= in_pipe;
                    while in_pipe > 0 {
                        in_pipe -=
                            unless_stalled(pipe.drain(sink, in_pipe), stall_timeout, None).await?;
                    }
                }
                break;
            }
            buffer.resize(len.min(if buffered > 0 { buffered } else { COPY_LEN as usize }), 0);
            self.read_exact(&mut buffer).await?;
            to.write_all(&[&buffer], None).await?;
            len -= buffer.len();
        }
        Ok(())
    }

    /// The socket itself, unless there is TLS on it.
    fn plain_socket(&mut self) -> Option<&TcpStream> {
        (&**self.stream.get_ref() as &dyn Any).downcast_ref()
    }

    async fn send_file(
        &mut self,
        piece: &RecordBytes,
        leased_from: Option<&MemoryBudget>,
    ) -> Result<()> {
        let stall_timeout = self.stall_timeout;
        let (Some(socket), RecordBytes::File(bytes)) = (self.plain_socket(), piece) else {
            for start in (0..piece.len()).step_by(COPY_LEN as usize) {
                let bytes = piece.slice(start..start + COPY_LEN).load().map_err(broken)?;
                self.write_all(&[&bytes], leased_from).await?;
            }
            return Ok(());
        };
        for Range { start: mut position, end } in bytes.extents() {
            while position < end {
                let len = (end - position) as usize;
                let send =
                    || Ok(rustix::fs::sendfile(socket, &bytes.file, Some(&mut position), len)?);
                let sent = socket.async_io(Interest::WRITABLE, send);
                if unless_stalled(sent, stall_timeout, leased_from).await? == 0 {
                    return Err(broken(std::io::ErrorKind::UnexpectedEof.into()));
                }
            }
        }
        Ok(())
    }

    pub async fn write_all(
        &mut self,
        parts: &[&[u8]],
        leased_from: Option<&MemoryBudget>,
    ) -> Result<()> {
        let mut slices: Vec<IoSlice> =
            parts.iter().filter(|part| !part.is_empty()).map(|part| IoSlice::new(part)).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            match unless_stalled(self.stream.write_vectored(rest), self.stall_timeout, leased_from)
                .await?
            {
                0 => return Err(broken(std::io::ErrorKind::WriteZero.into())),
                written => IoSlice::advance_slices(&mut rest, written),
            }
        }
        Ok(())
    }
}

/// Awaits one I/O step. Fails after `limit`, or sooner if others are waiting for the `leased_from`
/// budget.
async fn unless_stalled<T>(
    step: impl Future<Output = std::io::Result<T>>,
    limit: Duration,
    leased_from: Option<&MemoryBudget>,
) -> Result<T> {
    let mut step = std::pin::pin!(step);
    if let Poll::Ready(result) = futures::poll!(&mut step) {
        return result.map_err(broken);
    }
    let started = Instant::now();
    loop {
        if let Ok(result) = timeout(STALL_UNDER_PRESSURE.min(limit), &mut step).await {
            return result.map_err(broken);
        }
        if started.elapsed() >= limit || leased_from.is_some_and(MemoryBudget::is_contended) {
            return Err(Error::refused("the peer stalled in the middle of a frame"));
        }
    }
}
