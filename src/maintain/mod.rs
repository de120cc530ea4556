//! Work on the bucket that needs no broker.

mod restore;
mod verify;

pub use restore::{Restore, Restored};
pub use verify::{Finding, Report, verify};

#[cfg(test)]
mod tests;
