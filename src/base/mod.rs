//! What every other directory builds on: errors, time, disks, topic patterns and caches.

mod background;
mod disk;
mod error;
pub mod globs;
mod json_bytes;
mod loading_cache;
mod lru_map;
mod memory_budget;
mod number;
mod reloading;
mod threads;
mod throttle;
mod time;
mod topic_name;
pub mod words;

#[cfg(feature = "cli")]
pub use background::start_background_threads;
pub use background::{background, in_background};
pub use disk::{
    Disk, FileId, OsDisk, Position, ReadAt, Space, Stat, create_private_file, lock_dir,
    private_file, resolve_path, sync_dir, write_durably,
};
pub(crate) use error::keep_as_source;
pub use error::{Error, ErrorKind, IfPresent, IoContext, Reason, Result, catch_panic};
pub use json_bytes::JsonBytes;
pub use loading_cache::{Freshness, LoadCount, LoadingCache};
pub use lru_map::LruMap;
pub use memory_budget::{Lease, MemoryBudget};
pub(crate) use number::number;
pub use reloading::{FileSource, FileStamps, Reloading};
pub use threads::{blocking, lock};
pub use throttle::Throttle;
pub use time::{System, Timestamp, unpredictable, unpredictable_uuid};
pub use topic_name::{InvalidTopicName, TopicName};
