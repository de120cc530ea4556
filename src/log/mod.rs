//! Local segments: reading any Kafka log dir, and writing partitions that a broker can load.

mod dir;
mod disk;
mod reader;
mod writer;

pub use dir::{Identity, LogDir, PartitionDir, SegmentFile};
pub use disk::{Disk, FileId, OsDisk, ReadAt, Stat, lock_dir, sync_dir, write_durably};
pub use reader::{BadBatch, BatchReader, Step};
pub use writer::{PartitionWriter, Written};
