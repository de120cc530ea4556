//! A limit on bytes per second.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use super::lock;

/// Spreads bytes over time at a fixed rate.
pub struct Throttle {
    bytes_per_second: u64,
    busy_until: Mutex<Instant>,
}

impl Throttle {
    pub fn new(bytes_per_second: u64) -> Self {
        Self { bytes_per_second: bytes_per_second.max(1), busy_until: Mutex::new(Instant::now()) }
    }

    /// When all the bytes booked so far will have been sent, at this rate.
    pub fn free_at(&self) -> Instant {
        *lock(&self.busy_until)
    }

    /// Reserves time for `bytes`, and returns when they may be sent: after all bytes booked
    /// earlier.
    pub fn book(&self, bytes: u64) -> Instant {
        let mut busy_until = lock(&self.busy_until);
        let send_at = (*busy_until).max(Instant::now());
        *busy_until =
            send_at + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64);
        send_at
    }
}
