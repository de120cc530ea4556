//! What the names in a Kafka log dir mean.

use super::{Offset, PartitionIndex};
use crate::base::TopicName;

pub const HIGH_WATERMARKS: &str = "replication-offset-checkpoint";
pub const CLEANER_OFFSETS: &str = "cleaner-offset-checkpoint";
pub const LEADER_EPOCHS: &str = "leader-epoch-checkpoint";
pub const PARTITION_METADATA: &str = "partition.metadata";
pub const META_PROPERTIES: &str = "meta.properties";
/// The KRaft metadata log. A broker keeps its copy in its first log dir, unless `metadata.log.dir`
/// is set.
pub const METADATA_LOG: &str = "__cluster_metadata-0";
/// A running broker locks this file, and removes it when it stops cleanly.
pub const LOCK: &str = ".lock";
pub const CLEAN_SHUTDOWN: &str = ".kafka_cleanshutdown";
/// A broker with Kafka's own tiered storage keeps this in its first log dir.
pub const REMOTE_INDEX_CACHE: &str = "remote-log-index-cache";

/// The partition that a live replica's directory holds. Directories that end in `-delete`,
/// `-future` or `-stray` are not live, and the controller's own log is not a topic.
pub fn parse_partition_dir(name: &str) -> Option<(TopicName, PartitionIndex)> {
    let (topic, index) = name.rsplit_once('-')?;
    let parsed = PartitionIndex(index.parse().ok()?);
    let is_topic = parsed.to_string() == index && topic != "__cluster_metadata";
    Some((topic.parse().ok().filter(|_| is_topic)?, parsed))
}

/// What a `.log` file's suffix says about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Live,
    /// The cleaner's finished output, about to replace its sources.
    Swap,
    /// Removed by retention, cleaning or truncation, and soon to be unlinked.
    Deleted,
}

/// The base offset and stage in a `.log` file's name. `None` for any other file.
pub fn parse_segment_file(name: &str) -> Option<(Offset, Stage)> {
    let (digits, suffix) = name.split_at_checked(20)?;
    let stage = match suffix {
        ".log" => Stage::Live,
        ".log.swap" => Stage::Swap,
        ".log.deleted" => Stage::Deleted,
        _ => return None,
    };
    let base = digits.parse().ok().filter(|_| digits.bytes().all(|byte| byte.is_ascii_digit()))?;
    Some((Offset(base), stage))
}

/// The end offset (exclusive) in the file name of a snapshot of the metadata log.
pub fn parse_snapshot(name: &str) -> Option<Offset> {
    name.strip_suffix(".checkpoint")?.split_once('-')?.0.parse().ok().map(Offset)
}

pub fn segment_file(base: Offset, extension: &str) -> String {
    format!("{base:020}.{extension}")
}
