//! Work on the bucket that needs no broker. Every step is one conditional commit that checks what
//! it was based on, so any number of maintainers may run beside uploaders and readers.

mod action;
mod collect;
mod compact;
mod merge;
mod repair;
mod restore;
mod round;
mod verify;
mod visit;

pub use action::Action;
pub use collect::remove;
pub use repair::{Configured, Repair, Step};
pub use restore::{Restore, Restored};
pub use round::{Maintainer, Outcome, Settings};
pub use verify::{Finding, Report, verify};

#[cfg(test)]
mod tests;
