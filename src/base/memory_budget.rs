//! A limit on the memory that tasks hold for requests, replies and downloads.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A number of bytes that tasks borrow from, in order of arrival.
#[derive(Clone)]
pub struct MemoryBudget {
    kibibytes: u32,
    /// One permit for each kibibyte.
    free: Arc<Semaphore>,
    /// Shared with the budgets that `part` makes.
    waiters: Arc<Waiters>,
}

/// Each waiting task holds a clone of the `Arc`, so its reference count shows whether any task
/// waits.
#[derive(Default)]
struct Waiters(Arc<()>);

/// Borrowed bytes, given back when dropped.
pub struct Lease {
    _permit: Option<OwnedSemaphorePermit>,
}

struct LeasedBytes {
    bytes: Bytes,
    _lease: Lease,
}

impl AsRef<[u8]> for LeasedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Lease {
    /// Ties the lease to `bytes`, so that it ends when the last slice of them is dropped.
    pub fn attach(self, bytes: Bytes) -> Bytes {
        Bytes::from_owner(LeasedBytes { bytes, _lease: self })
    }
}

impl MemoryBudget {
    pub fn new(bytes: u64) -> Self {
        let kibibytes = u32::try_from(bytes >> 10).unwrap_or(u32::MAX).max(1);
        Self {
            kibibytes,
            free: Arc::new(Semaphore::new(kibibytes as usize)),
            waiters: Arc::default(),
        }
    }

    /// A request that exceeds the budget takes the whole budget, so that an oversized job runs
    /// alone.
    fn permits_for(&self, bytes: u64) -> u32 {
        bytes.div_ceil(1024).min(self.kibibytes.into()) as u32
    }

    /// A smaller budget for one kind of work. Its bytes are counted separately, but a task that
    /// waits for either budget makes both `is_contended`.
    pub fn part(&self, bytes: u64) -> Self {
        Self { waiters: self.waiters.clone(), ..Self::new(bytes) }
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.kibibytes) << 10
    }

    /// How many bytes one reply may take now. A slow client holds its reply for a long time, so
    /// each reply gets only a fraction of what is free, which leaves some for the next.
    pub fn reply_share(&self) -> u64 {
        ((self.free.available_permits() as u64) << 10) / 8
    }

    pub async fn lease(&self, bytes: u64) -> Lease {
        let _waiting = self.waiters.0.clone();
        Lease { _permit: self.free.clone().acquire_many_owned(self.permits_for(bytes)).await.ok() }
    }

    /// Whether any task is waiting for a lease.
    pub fn is_contended(&self) -> bool {
        Arc::strong_count(&self.waiters.0) > 1
    }
}
