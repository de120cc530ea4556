//! Kafka log dirs on a local disk: reading a broker's, and writing one that a broker can load.

mod dir;
mod metadata;
mod piece;
mod reader;
mod writer;

pub use dir::{LogDir, PartitionDir, PartitionIdentity, SegmentFile, Watermarks};
pub use metadata::MetadataLog;
pub use piece::{RecordBytes, SeekHints, SelectedBatches, WORTH_SENDING};
pub use reader::{BadBatch, BatchReader, ReadStep};
pub use writer::{PartitionWriter, Written};
