//! Time, chance and blocking work, in forms that a simulation can control.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use crate::format::Timestamp;

/// The wall clock and a source of chance. Intervals use tokio's clock, which tests can pause.
#[derive(Clone)]
pub struct Ambient {
    clock: Arc<dyn Fn() -> Timestamp + Send + Sync>,
    chance: Arc<Mutex<StdRng>>,
}

impl Ambient {
    pub fn system() -> Self {
        Self::new(|| SystemTime::now().into(), rand::random())
    }

    pub fn new(clock: impl Fn() -> Timestamp + Send + Sync + 'static, seed: [u8; 32]) -> Self {
        Self { clock: Arc::new(clock), chance: Arc::new(Mutex::new(StdRng::from_seed(seed))) }
    }

    pub fn now(&self) -> Timestamp {
        (self.clock)()
    }

    /// Sixteen random hex digits.
    pub fn token(&self) -> String {
        format!("{:016x}", lock(&self.chance).random::<u64>())
    }

    /// Between half of `wait` and all of it, so that peers do not act in step.
    pub fn jitter(&self, wait: Duration) -> Duration {
        wait.mul_f64(lock(&self.chance).random_range(0.5..=1.0))
    }

    /// The pause after `failures` failures in a row: doubles from 100 ms up to `limit`.
    pub fn backoff(&self, failures: u32, limit: Duration) -> Duration {
        self.jitter(limit.min(Duration::from_millis(50 << failures.min(20))))
    }
}

/// Spreads bytes over time at a fixed rate.
pub struct Throttle {
    bytes_per_second: u64,
    paid_until: Mutex<Instant>,
}

impl Throttle {
    pub fn new(bytes_per_second: u64) -> Self {
        Self { bytes_per_second: bytes_per_second.max(1), paid_until: Mutex::new(Instant::now()) }
    }

    /// When the bytes booked so far are paid for.
    pub fn free_at(&self) -> Instant {
        *lock(&self.paid_until)
    }

    /// Books `bytes`, and returns when they may go: once the bytes before them are paid for.
    pub fn book(&self, bytes: u64) -> Instant {
        let mut paid_until = lock(&self.paid_until);
        let turn = (*paid_until).max(Instant::now());
        *paid_until = turn + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64);
        turn
    }
}

/// Runs disk work without stalling other tasks. On a single-threaded runtime it runs in place,
/// which keeps a simulation deterministic.
pub fn blocking<T>(work: impl FnOnce() -> T) -> T {
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
        _ => work(),
    }
}

/// Locks a mutex without spreading another thread's panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number of bytes that tasks borrow from, in order of arrival.
#[derive(Clone)]
pub struct Budget {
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

impl Lease {
    /// The same bytes, which now hold this lease until the last copy of them is dropped.
    pub fn attach(self, bytes: Bytes) -> Bytes {
        struct Leased(Bytes, #[expect(dead_code, reason = "held for its drop")] Lease);
        impl AsRef<[u8]> for Leased {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        Bytes::from_owner(Leased(bytes, self))
    }
}

impl Budget {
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

    pub async fn lease(&self, bytes: u64) -> Lease {
        let _waiting = self.queue.0.clone();
        Lease { _permit: self.free.clone().acquire_many_owned(self.share(bytes)).await.ok() }
    }

    pub fn is_contended(&self) -> bool {
        Arc::strong_count(&self.queue.0) > 1
    }
}
