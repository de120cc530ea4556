//! Recovery from the archive, in three ways.
//!
//! - `RestoreJob` writes archived partitions as log directories that a broker can load.
//! - `adopt` does that for a new cluster's stopped brokers, but leaves the history in the bucket, and
//!   hands the archive to that cluster.
//! - `cluster` works over the protocol. It creates topics and ACLs, copies records, and moves groups.

pub mod adopt;
pub mod cluster;
mod job;
mod partition;
mod progress;
mod segments;
mod sources;

pub use job::{RestoreJob, check_complete};
pub use partition::{Restore, Restored};

#[cfg(test)]
pub mod tests;
