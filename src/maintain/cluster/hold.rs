//! Why records that are past their local retention stay on the brokers.

use std::fmt;
use std::ops::Range;

use crate::format::{LeaderEpoch, Offset, describe_offsets};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hold {
    /// The topic's `cleanup.policy` includes `compact`.
    Compacted,
    /// The archive has nothing of this topic id in this cluster.
    NoArchive,
    /// The archive ends, or has yet to begin, at this offset.
    NotArchived(Offset),
    /// The transaction that begins here has ended, and the archive does not have its marker yet.
    MarkerNotArchived(Offset),
    /// The transaction that begins here has not ended.
    OpenTransaction(Offset),
    /// The archive withholds the transaction that begins here, because it has lost its marker.
    UndecidedTransaction(Offset),
    Gap(Range<Offset>),
    /// The bucket's copy was damaged, so the brokers have the only one, even if the gap was accepted.
    DamagedInBucket(Range<Offset>),
    /// A gap whose records Kafka's own tiered storage may hold, even if the gap was accepted.
    KafkaTieredStorage(Range<Offset>),
    MissedTombstones,
    /// The leader's log differs from the archive in this epoch.
    Diverged(LeaderEpoch),
    /// No sidecar has recorded any leader epoch to compare.
    NoEpochs,
}

impl Hold {
    /// Whether a running sidecar's next upload ends it.
    pub fn awaits_upload(&self) -> bool {
        matches!(
            self,
            Self::NoArchive | Self::NotArchived(_) | Self::MarkerNotArchived(_) | Self::NoEpochs
        )
    }
}

impl fmt::Display for Hold {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Compacted => {
                write!(out, "its cleanup.policy includes compact, so it is never evicted")
            }
            Self::NoArchive => write!(out, "no sidecar has archived this topic of this cluster"),
            Self::NotArchived(offset) => write!(out, "offset {offset} is not archived yet"),
            Self::MarkerNotArchived(offset) => {
                write!(out, "the end of the transaction at offset {offset} is not archived yet")
            }
            Self::OpenTransaction(offset) => write!(
                out,
                "the transaction at offset {offset} is still open; if it hangs, see \
                 `kafka-transactions.sh find-hanging`"
            ),
            Self::UndecidedTransaction(offset) => write!(
                out,
                "the archive has lost the outcome of the transaction at offset {offset}; see \
                 `frostline verify`"
            ),
            Self::Gap(offsets) => write!(
                out,
                "{} are a gap in the archive; let a sidecar fill it, or run `frostline accept-gap`",
                describe_offsets(offsets)
            ),
            Self::DamagedInBucket(offsets) => write!(
                out,
                "{} were damaged in the bucket, and the brokers still have them; run `frostline \
                 repair --yes` with a replica's --log-dir, or its sidecar's --admin",
                describe_offsets(offsets)
            ),
            Self::KafkaTieredStorage(offsets) => write!(
                out,
                "the archive lacks {}, which Kafka's own tiered storage may hold",
                describe_offsets(offsets)
            ),
            Self::MissedTombstones => {
                write!(out, "the archive may have missed a tombstone; see `frostline verify`")
            }
            Self::Diverged(epoch) => write!(
                out,
                "the leader's log differs from the archive in leader epoch {epoch}, as after an \
                 unclean election; the leader's sidecar must archive the new records first"
            ),
            Self::NoEpochs => {
                write!(
                    out,
                    "no sidecar has recorded its leader epochs, so its log cannot be compared"
                )
            }
        }
    }
}
