//! A limit on bytes per second.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use super::lock;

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
