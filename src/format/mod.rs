//! Kafka's bytes and what they imply. Nothing here does I/O or trusts a length unchecked.

mod batch;
mod budget;
mod builder;
pub mod checkpoint;
mod codec;
mod decoder;
pub mod document;
mod encoder;
mod epochs;
pub mod index;
mod metadata;
pub mod names;
mod record;
mod scan;
mod segment_format;
mod transactions;
mod types;
mod version;

pub use batch::{
    Batch, BatchHeader, HEADER_LEN, MAX_BATCH_LEN, batches, filler_batch, marker_batch,
    old_message, old_message_passes_crc,
};
pub use budget::{BlockingBudget, BlockingLease, CODEC_MEMORY, ORDINARY_JOB_BYTES};
pub use builder::BatchBuilder;
pub use codec::Codec;
pub use decoder::Decoder;
pub use document::Document;
pub use encoder::Compression;
pub use epochs::{CommittedByEpoch, EpochHistory, EpochRuns};
pub use metadata::MetadataRecord;
pub use record::{Record, Records};
pub use scan::RecordSummary;
pub use segment_format::{SegmentFormat, is_segment};
pub use transactions::{Aborted, MarkerType, OpenTransactions, TransactionSummary};
pub use types::{LeaderEpoch, Offset, PartitionIndex, ProducerId, TopicId, describe_offsets};
pub use version::FileKind;

/// Why some bytes are not what Kafka writes. The caller adds the place.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("it is cut short")]
    Truncated,
    #[error(
        "it has magic {0}, a message format from before Kafka 0.11 that Frostline does not read"
    )]
    LegacyMagic(u8),
    #[error("it fails its checksum")]
    Checksum,
    #[error("it expands past the limit of {} MiB", codec::MAX_DECOMPRESSED_LEN >> 20)]
    TooLarge,
    #[error("{0}")]
    Invalid(String),
}

crate::base::keep_as_source!(Malformed);

impl Malformed {
    pub fn invalid(reason: impl std::fmt::Display) -> Self {
        Self::Invalid(reason.to_string())
    }
}

impl From<bytes::TryGetError> for Malformed {
    fn from(_: bytes::TryGetError) -> Self {
        Self::Truncated
    }
}

pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

#[cfg(test)]
mod tests;
