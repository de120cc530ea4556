//! Local segments: reading any Kafka log dir, writing one for a broker, and the embedded engine.

mod dir;
mod disk;
mod engine;
mod metadata;
mod piece;
mod reader;
mod writer;

pub use dir::{Identity, LogDir, PartitionDir, SegmentFile, Watermarks};
pub use disk::{
    Disk, FileId, OsDisk, ReadAt, Space, Stat, create_private_file, lock_dir, private_file,
    sync_dir, write_durably,
};
pub use engine::{Log, LogConfig, Refusal};
pub use metadata::MetadataLog;
pub use piece::{Cut, Hints, Piece, WORTH_SENDING};
pub use reader::{BadBatch, BatchReader, Step};
pub use writer::{PartitionWriter, Written};
