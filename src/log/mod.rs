//! Kafka log dirs on a local disk: reading a broker's, and writing one that a broker can load.

mod dir;
mod metadata;
mod reader;
mod record_bytes;
mod writer;

pub use dir::{LogDir, OffsetCheckpoint, PartitionDir, PartitionIdentity, SegmentFile};
pub use metadata::MetadataLog;
pub use reader::{BadBatch, BatchReader, ReadStep};
pub use record_bytes::{Blocks, MIN_SENDFILE_BYTES, RecordBytes, SeekHints, SelectedBatches};
pub use writer::{PartitionWriter, WriterProgress};
