//! Recovery: writes archived partitions back as log directories that a broker can load.

mod job;
mod partition;

pub use job::{RestoreJob, check_complete};
pub use partition::{Restore, Restored};

#[cfg(test)]
pub mod tests;
