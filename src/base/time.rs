//! The wall clock and random numbers, in a form that the simulation can replace.

use std::ops::{Add, Sub};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rand::distr::{Distribution, StandardUniform};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{lock, number};

number! {
    /// Milliseconds since 1970.
    Timestamp(i64)
}

impl Timestamp {
    /// Kafka's value for a record without a timestamp.
    pub const NONE: Self = Self(-1);

    /// How long after `earlier` this is, or zero if it is before.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(u64::try_from(self.0.saturating_sub(earlier.0)).unwrap_or(0))
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;
    fn add(self, later: Duration) -> Self {
        Self(self.0.saturating_add(i64::try_from(later.as_millis()).unwrap_or(i64::MAX)))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;
    fn sub(self, earlier: Duration) -> Self {
        Self(self.0.saturating_sub(i64::try_from(earlier.as_millis()).unwrap_or(i64::MAX)))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let millis = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        Self(i64::try_from(millis).unwrap_or(i64::MAX))
    }
}

/// The wall clock and a random number generator. Intervals use tokio's clock, which tests can pause.
#[derive(Clone)]
pub struct System {
    clock: Arc<dyn Fn() -> Timestamp + Send + Sync>,
    rng: Arc<Mutex<StdRng>>,
}

impl System {
    #[expect(clippy::disallowed_methods, reason = "the one place that reads the real clock")]
    pub fn real() -> Self {
        Self::new(|| SystemTime::now().into(), unpredictable())
    }

    pub fn new(clock: impl Fn() -> Timestamp + Send + Sync + 'static, seed: [u8; 32]) -> Self {
        Self { clock: Arc::new(clock), rng: Arc::new(Mutex::new(StdRng::from_seed(seed))) }
    }

    pub fn now(&self) -> Timestamp {
        (self.clock)()
    }

    /// Sixteen random hex digits.
    pub fn token(&self) -> String {
        format!("{:016x}", lock(&self.rng).random::<u64>())
    }

    /// Between half of `wait` and all of it, so that peers do not act in step.
    pub fn jitter(&self, wait: Duration) -> Duration {
        wait.mul_f64(lock(&self.rng).random_range(0.5..=1.0))
    }

    /// The pause after `failures` failures in a row: doubles from 100 ms up to `limit`.
    pub fn backoff(&self, failures: u32, limit: Duration) -> Duration {
        self.jitter(limit.min(Duration::from_millis(50 << failures.min(20))))
    }
}

/// A random value that no seed controls. It is for secrets, and for code that the simulation does not
/// run. Anything that can change what the store sees, or when, must come from a `System`.
#[expect(clippy::disallowed_methods, reason = "the one source of real randomness")]
pub fn unpredictable<T>() -> T
where
    StandardUniform: Distribution<T>,
{
    rand::random()
}

/// A random UUID, under the same rule as `unpredictable`.
pub fn unpredictable_uuid() -> uuid::Uuid {
    uuid::Builder::from_random_bytes(unpredictable()).into_uuid()
}
