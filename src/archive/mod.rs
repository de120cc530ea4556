//! The bucket: its layout, manifests, commits and verified reads.

mod absence;
mod bucket;
mod cache;
mod change;
mod chunks;
mod cleaning;
mod download;
mod draft;
mod gaps;
mod loads;
mod manifest;
mod partition;
mod segment_index;

pub mod store;
mod topic;
mod tree;
mod unsent;
mod uploads;
mod writer;

pub use bucket::Archive;
pub use cache::{Cached, ChunkCache};
pub use change::{Change, Mirror, Replacement, Rewrite};
pub use chunks::Opened;
pub use cleaning::{Cleaned, Cleaning};
pub use download::REQUEST_LEN;
pub use loads::{Freshness, LoadCount, Loads};
pub use manifest::{Entry, Gap, Manifest, ObjectName, Segment};
pub use partition::{Partition, PartitionId, Snapshot};
pub use segment_index::SegmentIndex;
pub use topic::{PARALLEL_TOPIC_READS, Shredding, Sighting, Topic};
pub use uploads::{UploadSettings, Uploads};
pub use writer::{MAX_TRANSACTION_ENTRIES, SegmentWriter, Staged};

#[cfg(test)]
mod tests;
