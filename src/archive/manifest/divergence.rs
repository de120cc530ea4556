//! Earlier histories: records that were set aside because a newer leader reused their offsets. Each
//! stays in its partition's manifest, and can be read as an earlier topic of the same name.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::editor::ManifestEditor;
use crate::archive::{Gap, Manifest, ManifestEntry, Partition, PartitionId};
use crate::base::{Result, Timestamp};
use crate::format::{LeaderEpoch, Offset, PartitionIndex, TopicId, crc32c};

/// A newer leader reused archived offsets. `entries` holds what was there before.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Divergence {
    pub offsets: Range<Offset>,
    pub leader_epoch: LeaderEpoch,
    pub found_at: Timestamp,
    pub entries: Vec<ManifestEntry>,
    /// The partition's archive has restarted since, so its offsets and trims do not apply to this
    /// history.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub detached: bool,
    /// This history's manifest, without its entries. If absent, it is rebuilt from `entries`. Since
    /// version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub manifest: Option<Box<Manifest>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DivergenceId(u32);

/// Identifies an earlier history: the partition whose manifest lists it, and the divergence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SetAsideHistory {
    pub topic_id: TopicId,
    pub index: PartitionIndex,
    pub divergence: DivergenceId,
}

impl SetAsideHistory {
    /// The topic id that the history is served under. The id encodes the partition and the
    /// divergence, so that a server finds the history without reading every manifest.
    pub fn served_id(&self) -> TopicId {
        let topic = crc_fast::crc64_nvme(self.topic_id.0.as_bytes());
        let partition_and_divergence =
            u64::from(self.index.0 as u32) << 32 | u64::from(self.divergence.0);
        TopicId(Uuid::from_u64_pair(topic, partition_and_divergence))
    }

    /// The inverse of `served_id`. `None` if `served_id` is not for a history of `topic_id`.
    pub fn parse(topic_id: TopicId, served_id: TopicId) -> Option<Self> {
        let (_, low_bits) = served_id.0.as_u64_pair();
        let index = PartitionIndex((low_bits >> 32) as i32);
        let found = Self { topic_id, index, divergence: DivergenceId(low_bits as u32) };
        (found.served_id() == served_id).then_some(found)
    }
}

impl Divergence {
    /// A divergence that sets all of `history` aside, because of the leader of `leader_epoch`.
    pub fn detaching(history: Manifest, leader_epoch: LeaderEpoch, found_at: Timestamp) -> Self {
        let mut divergence = Self {
            offsets: history.offsets(),
            leader_epoch,
            found_at,
            entries: Vec::new(),
            detached: true,
            manifest: None,
        };
        divergence.set_history(history);
        divergence
    }

    pub fn id(&self) -> DivergenceId {
        let Self { offsets, leader_epoch, found_at, .. } = self;
        let text = format!("{} {} {leader_epoch} {found_at}", offsets.start, offsets.end);
        DivergenceId(crc32c(text.as_bytes()))
    }

    pub fn bytes(&self) -> u64 {
        self.entries.iter().map(|entry| entry.extent().bytes).fold(0, u64::saturating_add)
    }

    /// Identifies this divergence's history, given the partition whose manifest lists it.
    pub fn place(&self, partition: &PartitionId) -> SetAsideHistory {
        SetAsideHistory {
            topic_id: partition.topic_id,
            index: partition.index,
            divergence: self.id(),
        }
    }

    /// The topic name under which clients and commands see the earlier history.
    pub fn public_name(&self, partition: &PartitionId) -> String {
        format!("{}.{}", partition.topic, self.place(partition).served_id())
    }

    pub(in crate::archive) fn set_history(&mut self, mut history: Manifest) {
        history.abandoned_transactions.merge(&std::mem::take(&mut history.open_transactions));
        history.divergences.clear();
        self.entries = std::mem::take(&mut history.entries);
        self.manifest = Some(Box::new(history));
    }
}

impl Partition {
    /// This partition, followed by each earlier history that `stored` lists.
    pub fn histories(&self, stored: &Manifest) -> Vec<Self> {
        let set_aside = stored.divergences.iter().map(|divergence| {
            let mut history = self.clone();
            history.id.set_aside = Some(divergence.place(&self.id));
            history
        });
        std::iter::once(self.clone()).chain(set_aside).collect()
    }

    /// The manifest of the earlier history `id` in `stored`. Empty if there is no such history.
    pub async fn set_aside_in(&self, stored: &Manifest, id: DivergenceId) -> Result<Manifest> {
        let divergence = stored.divergences.iter().find(|divergence| divergence.id() == id);
        let mut history = match divergence {
            None => Manifest::default(),
            Some(Divergence { manifest: Some(saved), entries, .. }) => {
                Manifest { entries: entries.clone(), ..Manifest::clone(saved) }
            }
            Some(divergence) => self.rebuild_manifest(divergence).await?,
        };
        history.revision = stored.revision;
        history.fence = stored.fence;
        history.leader_epoch = stored.leader_epoch;
        let mut editor = ManifestEditor::new(self, history);
        if divergence.is_some_and(|divergence| !divergence.detached) {
            editor.trim(stored.trimmed_to).await?;
        }
        Ok(editor.manifest)
    }

    /// Works out the manifest of a divergence that has only `entries`.
    async fn rebuild_manifest(&self, divergence: &Divergence) -> Result<Manifest> {
        let Divergence { offsets, entries, found_at, .. } = divergence;
        let segments = self.segments(entries).await?;
        // The first segment's records before the divergence belong to the current history too.
        let start = segments.first().map_or(offsets.end, |it| it.offsets.start).max(offsets.start);
        let mut history = Manifest {
            start_offset: start,
            next_offset: segments.last().map_or(start, |last| last.offsets.end).max(start),
            entries: entries.clone(),
            ..Manifest::default()
        };
        for (nth, segment) in segments.iter().enumerate() {
            let next = segments.get(nth + 1).map(|next| next.offsets.start);
            if next == Some(segment.offsets.end) {
                continue;
            }
            let since = segment.open_since.unwrap_or(segment.offsets.start);
            let open = self.open_after(entries, since..segment.offsets.end).await?;
            match next {
                Some(next) => history.gaps.push(Gap {
                    undecided: open,
                    ..Gap::new(segment.offsets.end..next, *found_at)
                }),
                None => history.abandoned_transactions = open,
            }
        }
        Ok(history)
    }
}
