//! Length-prefixed frames on one socket. A peer that stalls cannot keep memory from the others.

use std::io::IoSlice;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::time::{Instant, timeout};

use crate::error::{Error, Result};
use crate::runtime::{Budget, Lease};

/// Frames up to this size need no lease, and no authentication.
pub const SMALL_FRAME: usize = 64 << 10;
/// How long a peer may stall on borrowed memory that someone else is waiting for.
const STALL_UNDER_PRESSURE: Duration = Duration::from_secs(1);

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub struct Frame {
    pub bytes: Bytes,
    pub lease: Option<Lease>,
}

pub struct Connection {
    stream: BufReader<Box<dyn Stream>>,
    stall_timeout: Duration,
}

fn broken(cause: std::io::Error) -> Error {
    Error::unavailable(format_args!("the connection broke: {cause}"))
}

impl Connection {
    pub fn new(stream: Box<dyn Stream>, stall_timeout: Duration) -> Self {
        Self { stream: BufReader::new(stream), stall_timeout }
    }

    /// Waits for a frame to begin. False if the peer has closed. Safe to cancel.
    pub async fn has_more(&mut self) -> bool {
        self.stream.fill_buf().await.is_ok_and(|bytes| !bytes.is_empty())
    }

    pub async fn read_length(&mut self) -> Result<usize> {
        match paced(self.stream.read_u32(), self.stall_timeout, None).await? {
            len if len >> 16 == 0x1603 => {
                Err(Error::refused("the peer speaks TLS, and this port does not"))
            }
            len => Ok(len as usize),
        }
    }

    pub async fn read_body(&mut self, len: usize, limit: usize, budget: &Budget) -> Result<Frame> {
        if len > limit {
            return Err(Error::refused(format_args!(
                "a frame of {len} bytes is over the limit of {limit}"
            )));
        }
        // Memory is borrowed only once the peer has shown that it is really sending.
        let mut bytes = BytesMut::with_capacity(len.min(SMALL_FRAME));
        let mut lease = None;
        while bytes.len() < len {
            if bytes.len() == SMALL_FRAME {
                lease = Some(budget.lease(len as u64).await);
                bytes.reserve(len - SMALL_FRAME);
            }
            let step = SMALL_FRAME.min(len - bytes.len());
            let mut room = (&mut bytes).limit(step);
            let fill = async {
                while room.has_remaining_mut() {
                    if self.stream.read_buf(&mut room).await? == 0 {
                        return Err(std::io::ErrorKind::UnexpectedEof.into());
                    }
                }
                Ok(())
            };
            paced(fill, self.stall_timeout, lease.as_ref().map(|_| budget)).await?;
        }
        Ok(Frame { bytes: bytes.freeze(), lease })
    }

    /// `borrowed` is the budget that the pieces are leased from, if any.
    pub async fn write(&mut self, pieces: &[Bytes], borrowed: Option<&Budget>) -> Result<()> {
        let length = u32::try_from(pieces.iter().map(Bytes::len).sum::<usize>());
        let length = length.map_err(Error::refused)?.to_be_bytes();
        let all = std::iter::once(&length[..]).chain(pieces.iter().map(|piece| &piece[..]));
        let mut slices: Vec<IoSlice> =
            all.filter(|piece| !piece.is_empty()).map(IoSlice::new).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            match paced(self.stream.write_vectored(rest), self.stall_timeout, borrowed).await? {
                0 => return Err(broken(std::io::ErrorKind::WriteZero.into())),
                written => IoSlice::advance_slices(&mut rest, written),
            }
        }
        paced(self.stream.flush(), self.stall_timeout, borrowed).await
    }
}

async fn paced<T>(
    step: impl Future<Output = std::io::Result<T>>,
    limit: Duration,
    borrowed: Option<&Budget>,
) -> Result<T> {
    let (started, mut step) = (Instant::now(), std::pin::pin!(step));
    loop {
        if let Ok(result) = timeout(STALL_UNDER_PRESSURE.min(limit), &mut step).await {
            return result.map_err(broken);
        }
        if started.elapsed() >= limit || borrowed.is_some_and(Budget::is_contended) {
            return Err(Error::refused("the peer stalled in the middle of a frame"));
        }
    }
}
