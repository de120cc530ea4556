//! A limit on the memory that tasks hold for requests, replies and downloads.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A number of bytes that tasks borrow from, in order of arrival.
#[derive(Clone)]
pub struct MemoryBudget {
    kibibytes: u32,
    free: Arc<Semaphore>,
    /// Cloned by each task that waits, so that its count tells whether any does.
    queue: Arc<Queue>,
}

#[derive(Default)]
struct Queue(Arc<()>);

/// Borrowed bytes, given back when dropped.
pub struct Lease {
    _permit: Option<OwnedSemaphorePermit>,
}

struct Leased {
    bytes: Bytes,
    _lease: Lease,
}

impl AsRef<[u8]> for Leased {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Lease {
    /// The same bytes, which give the lease back when their last slice is dropped.
    pub fn attach(self, bytes: Bytes) -> Bytes {
        Bytes::from_owner(Leased { bytes, _lease: self })
    }
}

impl MemoryBudget {
    pub fn new(bytes: u64) -> Self {
        let kibibytes = u32::try_from(bytes >> 10).unwrap_or(u32::MAX).max(1);
        Self {
            kibibytes,
            free: Arc::new(Semaphore::new(kibibytes as usize)),
            queue: Arc::default(),
        }
    }

    /// Asking for more than there is takes all of it, so that an oversized job runs alone.
    fn share(&self, bytes: u64) -> u32 {
        bytes.div_ceil(1024).min(self.kibibytes.into()) as u32
    }

    /// A part of this budget. Its waiters count as waiting for the whole.
    pub fn part(&self, bytes: u64) -> Self {
        Self { queue: self.queue.clone(), ..Self::new(bytes) }
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.kibibytes) << 10
    }

    /// How much one reply may take now. A slow client holds it for long, so each takes a fraction
    /// of what is left, and there is always some for the next.
    pub fn reply_share(&self) -> u64 {
        ((self.free.available_permits() as u64) << 10) / 8
    }

    pub async fn lease(&self, bytes: u64) -> Lease {
        let _waiting = self.queue.0.clone();
        Lease { _permit: self.free.clone().acquire_many_owned(self.share(bytes)).await.ok() }
    }

    pub fn is_contended(&self) -> bool {
        Arc::strong_count(&self.queue.0) > 1
    }
}
