//! The bucket: its layout, manifests, commits and verified reads.

mod bucket;
mod draft;
mod loads;
mod manifest;
mod partition;
mod segment_index;
pub mod store;
mod topic;
mod tree;
mod uploads;
mod writer;

pub use bucket::Archive;
pub use draft::Change;
pub use loads::{Freshness, Loads};
pub use manifest::{Entry, Manifest, Segment};
pub use partition::{Partition, PartitionId, Snapshot};
pub use segment_index::SegmentIndex;
pub use topic::{Sighting, Topic};
pub use uploads::{UploadSettings, Uploads};
pub use writer::{SegmentWriter, Staged};

#[cfg(test)]
mod tests;
