//! Writes an archived partition back as a Kafka log directory.
//!
//! Work happens in `<topic>-<n>.restoring`, which takes its real name only when complete.
//! Progress is saved at each segment, so an interrupted restore carries on from there.

use std::fs;
use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::progress::{Progress, remove_unfinished_segments};
use crate::archive::{Manifest, PartitionId};
use crate::base::{Error, IoContext, Result, Timestamp, blocking, sync_dir};
use crate::format::{
    BatchHeader, LeaderEpoch, MarkerType, Offset, ProducerId, TopicId, marker_batch,
};
use crate::log::{PartitionWriter, WriterProgress};
use crate::replay::{History, Isolation};

/// What to restore. Bounds are rounded outwards to whole batches.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restore {
    pub from_offset: Option<Offset>,
    pub to_offset: Option<Offset>,
    pub from_time: Option<Timestamp>,
    pub to_time: Option<Timestamp>,
    /// The id that the new cluster knows the topic by. By default, the archived one.
    pub topic_id: Option<TopicId>,
    /// Keeps the batches' leader epochs. Otherwise all become 0, because a new controller counts
    /// from 0, and clients distrust records whose epoch is above the leader's.
    pub keep_epochs: bool,
    pub segment_bytes: u64,
}

/// What a restore has written.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restored {
    pub offsets: Range<Offset>,
    pub bytes: u64,
    /// The number of records left out because their transaction's outcome was lost.
    pub withheld: u64,
    /// The number of transactions that were open at the end, and got a marker after it.
    pub closed_transactions: u64,
    pub gaps: Vec<Range<Offset>>,
}

impl Restore {
    /// Whether producer ids are moved to a range of their own, which a restore for a new cluster
    /// needs. That cluster would hand out the archived ids again, and then drop a new producer's
    /// records as duplicates. The original cluster never reuses them.
    pub(super) fn moves_producer_ids(&self) -> bool {
        !self.keep_epochs || self.topic_id.is_some()
    }

    /// How many steps the producer id at `offset` moves. Each cluster that wrote to an adopted
    /// archive has a range of its own, and the last one knows its own ids.
    pub(super) fn producer_id_moves(&self, manifest: &Manifest, offset: Offset) -> i64 {
        let is_for_owner = self.topic_id.is_some_and(|id| manifest.is_adopted_by(id));
        manifest.adoptions_after(offset) + i64::from(self.moves_producer_ids() && !is_for_owner)
    }

    /// Restores `history` as a directory under `into`, or resumes doing so. `on_progress` is called
    /// with the number of offsets done and the total.
    pub async fn run(
        &self,
        history: &History,
        into: &Path,
        on_progress: impl Fn(u64, u64),
    ) -> Result<Restored> {
        let id = &history.partition.id;
        let target = into.join(dir_name(id));
        if blocking(|| target.exists()) {
            return match blocking(|| Progress::load(&target, id, self)) {
                Ok(Some(done)) => Ok(done.restored),
                _ => Err(Error::refused("it exists, and restore never overwrites")
                    .remedy(
                        "move it away, or add --adopt if a new cluster is to continue the archive",
                    )
                    .at(target.display())),
            };
        }
        let restored = self.fill_work_dir(history, into, on_progress).await?;
        blocking(|| publish(into, id)).map(|()| restored)
    }

    /// Does all of a restore but `publish`.
    pub(super) async fn fill_work_dir(
        &self,
        history: &History,
        into: &Path,
        on_progress: impl Fn(u64, u64),
    ) -> Result<Restored> {
        let id = &history.partition.id;
        let work_dir = into.join(work_dir_name(id));
        let mut progress = match blocking(|| Progress::load(&work_dir, id, self))? {
            Some(progress) if progress.moves_producer_ids == self.moves_producer_ids() => progress,
            Some(_) => {
                // The segments so far have the wrong producer ids, so start again.
                blocking(|| remove_unfinished_segments(&work_dir, None))?;
                self.begin(history, &work_dir).await?
            }
            None => self.begin(history, &work_dir).await?,
        };
        if progress.finished {
            return Ok(progress.restored);
        }
        blocking(|| remove_unfinished_segments(&work_dir, progress.written.next_offset))?;
        let mut writer =
            PartitionWriter::new(work_dir.clone(), self.segment_bytes, progress.written.clone());
        let history = &mut history.clone();
        self.copy(history, &mut progress, &mut writer, &work_dir, on_progress).await?;

        let mut end =
            progress.restored.offsets.end.max(writer.written().next_offset.unwrap_or_default());
        // The bounds were rounded to whole batches.
        progress.restored.offsets = writer.written().first_offset.unwrap_or(end)..end;
        for (producer_id, first) in writer.written().open.0.clone() {
            let archived_id = producer_id.moved(-self.producer_id_moves(&history.manifest, first));
            let (header, outcome) = closing_marker(history, archived_id, first).await?;
            let leader_epoch =
                if self.keep_epochs { history.manifest.leader_epoch } else { LeaderEpoch(0) };
            blocking(|| {
                writer.append(&marker_batch(
                    BatchHeader { base_offset: end, leader_epoch, producer_id, ..header },
                    outcome,
                ))
            })?;
            end = end + 1;
            progress.restored.closed_transactions += 1;
        }
        blocking(|| {
            writer.finish(end, self.topic_id.unwrap_or(id.topic_id))?;
            progress.finished = true;
            progress.save(&work_dir)
        })?;
        Ok(progress.restored)
    }

    /// Resolves the bounds to offsets, and creates the work directory with its progress file.
    async fn begin(&self, history: &History, work_dir: &Path) -> Result<Progress> {
        let Range { start, end } = history.manifest.offsets();
        let seek = async |time: Option<Timestamp>| match time {
            Some(time) => Ok(Some(
                history.seek(time, Isolation::Restore).await?.map_or(end, |found| found.offset),
            )),
            None => Ok::<_, Error>(None),
        };
        let from =
            self.from_offset.max(seek(self.from_time).await?).unwrap_or(start).clamp(start, end);
        let to = [self.to_offset, seek(self.to_time).await?]
            .into_iter()
            .flatten()
            .fold(end, Offset::min)
            .max(from);
        let gaps = history
            .manifest
            .gaps
            .iter()
            .map(|gap| gap.offsets.start.max(from)..gap.offsets.end.min(to));
        let gaps = gaps.filter(|gap| !gap.is_empty()).collect();
        let progress = Progress {
            source: history.partition.id.clone(),
            request: self.clone(),
            restored: Restored { offsets: from..to, gaps, ..Restored::default() },
            copied_to: from,
            written: WriterProgress::default(),
            generation: history.manifest.generation,
            moves_producer_ids: self.moves_producer_ids(),
            finished: false,
        };
        blocking(|| progress.create_work_dir(work_dir))?;
        Ok(progress)
    }
}

/// Gives a finished work directory its real name. Fails if a directory with anything in it has that.
pub(super) fn publish(into: &Path, id: &PartitionId) -> Result<()> {
    let target = into.join(dir_name(id));
    let renamed = fs::rename(into.join(work_dir_name(id)), &target);
    renamed.and_then(|()| sync_dir(into)).doing("create", &target)
}

/// An earlier history is written under its topic's own name.
fn dir_name(id: &PartitionId) -> String {
    format!("{}-{}", id.topic, id.index)
}

/// `<topic>-<n>.restoring`. A broker refuses to start while a directory has such a name, which is
/// better than serving half a log. A topic's name can be too long for it, and is then cut short.
pub(super) fn work_dir_name(id: &PartitionId) -> String {
    const MAX_FILE_NAME: usize = 255;
    Some(format!("{}.restoring", dir_name(id)))
        .filter(|name| name.len() <= MAX_FILE_NAME)
        .unwrap_or_else(|| format!("{:.200}.{}-{}.restoring", id.topic, id.topic_id, id.index))
}

/// Returns the header and type of the marker for a transaction that the restore leaves open, which
/// would otherwise stop `read_committed` for ever. It commits only if the archive shows that it
/// did.
async fn closing_marker(
    history: &History,
    producer: ProducerId,
    first: Offset,
) -> Result<(BatchHeader, MarkerType)> {
    let fetched =
        history.fetch(first.max(history.manifest.start_offset), Isolation::Restore, 1).await?;
    let batch = fetched.batches()?.into_iter().next();
    let header = batch.map(|batch| batch.header).filter(|header| header.producer_id == producer);
    let header = header
        .ok_or_else(|| Error::refused("the archive changed during the restore; start it again"))?;
    let aborts = history
        .manifest
        .open_transactions
        .covers(producer, first.max(history.manifest.start_offset))
        || fetched.aborted.iter().any(|&(aborted, _)| aborted == producer);
    Ok((header, if aborts { MarkerType::Abort } else { MarkerType::Commit }))
}
