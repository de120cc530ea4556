//! Work on the bucket. All but `cluster` needs no broker. Every step is one conditional commit, which applies
//! only if the state that it was planned on still holds. So any number of maintainers may run
//! beside sidecars and readers.

mod accept_gaps;
mod action;
pub mod cluster;
mod collect;
mod compact;
mod merge;
mod partition;
mod remove;
mod repair;
mod round;
mod trim;
mod verify;
mod verify_topics;

pub use accept_gaps::GapAcceptance;
pub use action::Action;
pub use remove::Removal;
#[cfg(test)]
pub use remove::remove;
pub use repair::{ConfiguredShredding, Repair, RepairStep};
pub use round::{Maintainer, PartitionReport, Settings};
pub use trim::{trim, trim_for_broker};
pub use verify::Finding;
#[cfg(test)]
pub use verify::verify;
pub use verify_topics::{VerifyRow, verify_topics};

#[cfg(test)]
pub mod tests;
