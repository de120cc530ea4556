//! Recovery: writes archived partitions back as log directories that a broker can load.

mod copy;
mod job;
mod partition;
mod progress;

pub use job::{RestoreJob, check_complete};
pub use partition::{Restore, Restored};

#[cfg(test)]
pub mod tests;
