//! The bucket: its layout, manifests, commits and verified reads.

mod absence;
mod bucket;
mod cache;
mod change;
mod chunks;
mod cleaning;
mod copy;
mod divergence;
mod download;
mod draft;
mod gaps;
mod indexer;
mod loads;
mod manifest;
mod partition;
mod probe;
mod segment_index;

pub mod store;
pub mod topic;
mod topic_file;
mod tree;
mod unlisted;
mod unsent;
mod uploads;
mod writer;

pub use bucket::Archive;
pub use cache::{Cached, ChunkCache};
pub use change::{Change, Mirror, Replacement, Rewrite};
pub use chunks::Opened;
pub use cleaning::{BrokerCleaning, Cleaned, Cleaning, Scope};
pub use copy::Found;
pub use divergence::{Divergence, DivergenceId, SetAside};
pub use download::REQUEST_LEN;
pub use gaps::{Gap, GapCause};
pub use indexer::Indexer;
pub use loads::{Freshness, LoadCount, Loads};
pub use manifest::{Entry, Fence, Manifest, ObjectName, Page, Segment};
pub use partition::{Partition, PartitionId, Snapshot};
pub use segment_index::SegmentIndex;
pub use topic::{PARALLEL_TOPIC_READS, Topic, Topics};
pub use topic_file::{Incarnation, MAX_PARTITIONS, Shredding, Sighting, TopicFile};
use unlisted::PAGE_COPY;
pub use unlisted::{GARBAGE_NOTE, Objects};
pub use uploads::{UploadSettings, Uploads};
pub use writer::{MAX_TRANSACTION_ENTRIES, SegmentWriter, Staged};

#[cfg(test)]
mod tests;
