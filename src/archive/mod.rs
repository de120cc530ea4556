//! What Frostline keeps in a bucket, and how that is written and read.
//!
//! An `Archive` is one prefix of a store. It holds topics, and each `Partition` of a topic has a
//! manifest that lists its segments. `manifest/` says what a manifest holds and how it may change,
//! `write/` uploads segments, `read/` downloads their chunks, and `cache/` keeps those.
//! Both go through `codec/`, which compresses, and uses the keys in `encryption/`.

mod absence;
mod bucket;
mod cache;
mod chunk;
pub mod cluster_metadata;
mod codec;
mod encryption;
mod liveness;
mod manifest;
mod object_state;
mod offloaders;
mod owner;
mod partition;
mod placement;
mod probe;
mod read;
mod segment_index;
pub mod topic;
mod topic_file;
mod unlisted;
mod write;

pub use bucket::Archive;
pub use cache::{CachedChunk, ChunkCache};
pub use chunk::TimeSpan;
#[cfg(any(test, fuzzing))]
pub use codec::PIECE_HEADER_LEN;
pub use codec::{ChunkRecovery, Compression, Recovered};
pub use encryption::{Key, MasterKeys, SegmentKeys};
pub use liveness::LIVENESS_INTERVAL;
pub use manifest::adoption::{Adoption, epoch_of};
pub use manifest::change::{Change, Mirror, Replacement, Rewrite};
pub use manifest::cleaning::{BrokerCleaning, Cleaning, CleaningPass, CompactionScope};
pub use manifest::copy::MAX_UNCOPIED_APPENDS;
pub use manifest::divergence::{Divergence, DivergenceId, SetAsideHistory};
pub use manifest::gaps::{Gap, GapCause};
pub use manifest::{
    Extent, Fence, Manifest, ManifestEntry, ObjectName, Page, Segment, StoredSegment,
};
pub use object_state::ObjectState;
pub use offloaders::{Offloaders, Presence, reads_cluster};
pub use owner::{Owner, other_cluster};
pub use partition::{Partition, PartitionId, VersionedManifest};
pub use placement::PlacedTopic;
pub use read::download::{REQUEST_LEN, SalvagedChunk};
pub use read::index::{FoundIndex, INDEXES};
pub use read::object::StoredObject;
pub use read::open_segment::OpenSegment;
pub use segment_index::SegmentIndex;
pub use topic::{PARALLEL_TOPIC_READS, Topic, Topics, for_each_topic, no_such_topic};
pub use topic_file::{
    Adoptions, Incarnation, MAX_PARTITIONS, Shredding, TopicFile, TopicRegistration,
};
use unlisted::PAGE_COPY;
pub use unlisted::{GARBAGE_NOTE, PartitionObjects};
pub use write::indexer::Indexer;
pub use write::object_upload::Completion;
pub use write::segment_writer::{MAX_TRANSACTION_ENTRIES, SegmentWriter, UploadedSegment};
pub use write::uploads::{UploadSettings, Uploads};

#[cfg(test)]
mod tests;
