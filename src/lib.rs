//! Tiered storage for a stock Apache Kafka cluster. See the README for the commands.
//!
//! The library has the sidecar as [`Offloader`], and [`Reader`] to read what it archived:
//!
//! ```no_run
//! # async fn example() -> frostline::Result<()> {
//! let config = frostline::Config::parse("store = 's3://bucket/prefix'")?;
//! let reader = frostline::Reader::open(&config).await?;
//! let offsets = reader.offsets("orders", 0).await?;
//! let mut records = reader.records("orders", 0, offsets).await?;
//! while let Some(record) = futures::TryStreamExt::try_next(&mut records).await? {
//!     println!("{} {:?}", record.offset, record.value);
//! }
//! # Ok(()) }
//! ```
//!
//! It also has the local log engine, which keeps one partition in Kafka's on-disk format:
//!
//! ```
//! use frostline::{Log, LogConfig, Offset, Record, Timestamp};
//!
//! # let dir = tempfile::tempdir().unwrap();
//! let log = Log::open(dir.path(), LogConfig::parse([("cleanup.policy", "compact")])?)?;
//! let now = Timestamp::from(std::time::SystemTime::now());
//! let (key, value) = (Some("user-1".into()), Some("Ada".into()));
//! let record = Record { offset: Offset::ZERO, timestamp: now, key, value, headers: Vec::new() };
//! let offsets = log.append(&[record.clone()], now)?;
//! log.flush()?;
//! assert_eq!(log.read(offsets.start, 1 << 20)?, [record]);
//! log.maintain(now)?; // now and then: rolls, applies retention and compacts
//! # Ok::<(), frostline::Error>(())
//! ```

#![cfg_attr(test, allow(clippy::disallowed_methods, reason = "tests wait for real servers"))]
// Without the command, the parts that only it uses are left unused.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

// Each of these imports only those before it, which tests/layout.rs checks.
mod base;

mod format;

mod cleanup;

mod log;

mod store;

mod protocol;

mod client;

mod archive;

mod shred;

mod replay;

mod offload;

mod maintain;

mod restore;

#[cfg(feature = "cli")]
mod export;

mod embedded;

mod serve;

mod admin;

mod config;

mod app;

mod api;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

pub use api::{
    Config, OffloadMonitor, OffloadStatus, OffloadSummary, Offloader, PartitionStatus, Reader,
    Records, UpTo,
};
pub use base::{Error, ErrorKind, Result, Timestamp};
pub use embedded::{Log, LogConfig};
pub use format::{Offset, Record};

#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod fuzz;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod testing;

/// Compiles the examples in the manual.
#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct Manual;
