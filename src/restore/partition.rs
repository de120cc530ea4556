//! Writes an archived partition back as a Kafka log directory.
//!
//! Work happens in `<topic>-<n>.restoring`, which takes its real name only when complete.
//! Progress is saved at each segment, so an interrupted restore carries on from there.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::archive::PartitionId;
use crate::base::{
    Disk, Error, ErrorKind, IoContext, OsDisk, Result, Timestamp, blocking, sync_dir, write_durably,
};
use crate::format::{
    Batch, BatchHeader, Document, FileKind, LeaderEpoch, MarkerType, Offset, ProducerId, TopicId,
    document, marker_batch,
};
use crate::log::{PartitionWriter, Written};
use crate::replay::{History, Isolation, ReadAhead, ReadAheadState};

const READ_BYTES: u64 = 16 << 20;
/// A broker ignores it, and it tells a later run that the directory is its own work.
const PROGRESS: &str = "frostline-restore.json";

/// What to restore. Bounds are rounded outwards to whole batches.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restore {
    pub from_offset: Option<Offset>,
    pub to_offset: Option<Offset>,
    pub from_time: Option<Timestamp>,
    pub to_time: Option<Timestamp>,
    /// The id that the new cluster knows the topic by. By default, the archived one.
    pub topic_id: Option<TopicId>,
    /// A new controller counts from epoch 0, and clients distrust records from its future.
    pub keep_epochs: bool,
    pub segment_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restored {
    pub offsets: Range<Offset>,
    pub bytes: u64,
    /// Records left out because their transaction's outcome was lost.
    pub withheld: u64,
    /// Transactions that were open at the end, and got a marker after it.
    pub closed_transactions: u64,
    pub gaps: Vec<Range<Offset>>,
}

#[derive(Serialize, Deserialize)]
struct Progress {
    source: PartitionId,
    request: Restore,
    restored: Restored,
    /// Everything below this is in closed segments.
    copied_to: Offset,
    written: Written,
    generation: u64,
    /// 0.1.0 kept them as they were. Since version 2.
    #[serde(default)]
    moves_producer_ids: bool,
    /// Only the rename remains. Since version 2.
    #[serde(default)]
    finished: bool,
}

impl Document for Progress {
    const KIND: FileKind = FileKind::RESTORE;
}

impl Restore {
    /// A new cluster hands out the ids that the archived batches carry, and would then drop a new
    /// producer's records as repeats. The cluster that wrote them never hands them out again.
    fn moves_producer_ids(&self) -> bool {
        !self.keep_epochs || self.topic_id.is_some()
    }

    /// `advance` is told how many offsets are done, of how many.
    pub async fn run(
        &self,
        history: &History,
        into: &Path,
        advance: impl Fn(u64, u64),
    ) -> Result<Restored> {
        let id = &history.partition.id;
        // An earlier history is written under its topic's own name.
        let written_as = PartitionId { set_aside: None, ..id.clone() };
        let target = into.join(written_as.to_string());
        if target.exists() {
            return match self.saved(&target, id) {
                Ok(Some(done)) => Ok(done.restored),
                _ => Err(Error::refused("it exists, and restore never overwrites; move it away")
                    .at(target.display())),
            };
        }
        // A broker refuses to start over this name, which is better than serving half a log.
        let work = into.join(work_dir_name(&written_as));
        let mut progress = match self.saved(&work, id)? {
            Some(progress) if progress.moves_producer_ids == self.moves_producer_ids() => progress,
            Some(_) => {
                remove_unfinished(&work, None)?;
                self.begin(history, &work).await?
            }
            None => self.begin(history, &work).await?,
        };
        // Fails if a directory with anything in it has taken the name meanwhile.
        let publish =
            || fs::rename(&work, &target).and_then(|()| sync_dir(into)).doing("create", &target);
        if progress.finished {
            return publish().map(|()| progress.restored);
        }
        remove_unfinished(&work, progress.written.next_offset)?;
        let mut writer =
            PartitionWriter::new(work.clone(), self.segment_bytes, progress.written.clone());
        let history = &mut history.clone();
        self.copy(history, &mut progress, &mut writer, &work, advance).await?;

        let mut end =
            progress.restored.offsets.end.max(writer.written().next_offset.unwrap_or_default());
        // The bounds were rounded to whole batches.
        progress.restored.offsets = writer.written().first_offset.unwrap_or(end)..end;
        for (producer_id, first) in writer.written().open.0.clone() {
            let archived_id =
                if self.moves_producer_ids() { producer_id.before_restore() } else { producer_id };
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
            save(&work, &progress).and_then(|()| publish())
        })?;
        Ok(progress.restored)
    }

    fn saved(&self, dir: &Path, source: &PartitionId) -> Result<Option<Progress>> {
        let Some((bytes, _)) = OsDisk.read(&dir.join(PROGRESS))? else { return Ok(None) };
        let progress: Progress =
            document::decode(&bytes).map_err(|error| error.at(dir.display()))?;
        if (&progress.source, &progress.request) != (source, self) {
            let error = Error::refused(
                "another restore was begun here; repeat its command, or remove the directory",
            );
            return Err(error.at(dir.display()));
        }
        Ok(Some(progress))
    }

    async fn begin(&self, history: &History, work: &Path) -> Result<Progress> {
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
            written: Written::default(),
            generation: history.manifest.generation,
            moves_producer_ids: self.moves_producer_ids(),
            finished: false,
        };
        OsDisk.create_dir(work).doing("create", work)?;
        if OsDisk.list(work).doing("list", work)?.iter().any(|name| !name.starts_with(PROGRESS)) {
            return Err(Error::refused("it holds files that no restore wrote; move it away")
                .at(work.display()));
        }
        save(work, &progress).map(|()| progress)
    }

    /// Compaction drops records in favour of later ones, so a restore that goes on under a newer
    /// manifest must go on to that one's end.
    fn keep_up(&self, history: &History, progress: &mut Progress, work: &Path) -> Result<()> {
        let (manifest, Restored { offsets, gaps, .. }) =
            (&history.manifest, &mut progress.restored);
        if manifest.cleaning.is_some() && manifest.generation != progress.generation {
            let error = Error::refused(
                "the archive's records were exchanged during this restore; remove the directory",
            );
            return Err(error.at(work.display()));
        }
        if manifest.cleaning.is_some() && self.to_offset.is_none() && self.to_time.is_none() {
            let later = manifest.gaps.iter().filter(|gap| gap.offsets.end > offsets.end);
            gaps.extend(later.map(|gap| gap.offsets.start.max(offsets.end)..gap.offsets.end));
            offsets.end = manifest.next_offset.max(offsets.end);
        }
        Ok(())
    }

    async fn copy(
        &self,
        history: &mut History,
        progress: &mut Progress,
        writer: &mut PartitionWriter,
        work: &Path,
        advance: impl Fn(u64, u64),
    ) -> Result<()> {
        self.keep_up(history, progress, work)?;
        let Range { start, mut end } = progress.restored.offsets;
        let (mut offset, ahead, mut streams) =
            (progress.copied_to, ReadAhead::new(u64::MAX), ReadAheadState::default());
        // Each batch is held back until it is known whether it is the last.
        let mut last: Option<Batch> = None;
        while offset < end {
            if offset < history.manifest.start_offset {
                let error = Error::refused(
                    "the archive was trimmed past this unfinished restore; remove the directory",
                );
                return Err(error.at(work.display()));
            }
            let fetched = match history.fetch(offset, Isolation::Restore, READ_BYTES).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {
                    history.reload().await?;
                    self.keep_up(history, progress, work)?;
                    end = progress.restored.offsets.end;
                    continue;
                }
                other => other?,
            };
            if fetched.next_offset <= offset {
                return Err(Error::refused(
                    "the archive now ends before this unfinished restore; remove the directory",
                )
                .at(work.display()));
            }
            ahead.follow(&mut streams, history, offset..fetched.next_offset, fetched.len());
            blocking(|| {
                for batch in
                    fetched.batches()?.iter().filter(|batch| batch.header.base_offset < end)
                {
                    // A broker would show the deleted records at the front of a first batch.
                    let kept = batch.within(history.manifest.start_offset..Offset::MAX);
                    let kept = Some(kept.map_err(Error::damaged)?).filter(|it| it.header.count > 0);
                    if let Some(previous) = kept.and_then(|kept| last.replace(kept)) {
                        self.append(previous, writer, progress, work)?;
                    }
                }
                Ok::<(), Error>(())
            })?;
            progress.restored.withheld += fetched.withheld;
            offset = fetched.next_offset;
            advance((offset.min(end) - start) as u64, (end - start) as u64);
        }
        blocking(|| {
            if let Some(last) = last {
                // Consumers reach the log's end only if a batch spans the offsets up to it.
                let extended = (last.header.next_offset() < end).then(|| last.extended_to(end));
                self.append(extended.flatten().unwrap_or(last), writer, progress, work)?;
            }
            checkpoint(writer, progress, end, work)
        })
    }

    fn append(
        &self,
        batch: Batch,
        writer: &mut PartitionWriter,
        progress: &mut Progress,
        work: &Path,
    ) -> Result<()> {
        if writer.must_roll_before(&batch.header) {
            checkpoint(writer, progress, batch.header.base_offset, work)?;
        }
        progress.restored.bytes += batch.bytes.len() as u64;
        let producer_id = batch.header.producer_id.restored();
        let batch = match self.moves_producer_ids() && producer_id != batch.header.producer_id {
            true => batch
                .check_crc()
                .map(|()| batch.with_producer_id(producer_id))
                .map_err(Error::damaged)?,
            false => batch,
        };
        writer.append(&if self.keep_epochs {
            batch
        } else {
            batch.with_leader_epoch(LeaderEpoch(0))
        })
    }
}

/// `<topic>-<n>.restoring`. A topic's name can be too long for that, and is then cut short.
fn work_dir_name(id: &PartitionId) -> String {
    const MAX_FILE_NAME: usize = 255;
    Some(format!("{id}.restoring"))
        .filter(|name| name.len() <= MAX_FILE_NAME)
        .unwrap_or_else(|| format!("{:.200}.{}-{}.restoring", id.topic, id.topic_id, id.index))
}

/// An open transaction would stop `read_committed` for ever. It commits only if the archive
/// shows that it did.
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

fn checkpoint(
    writer: &mut PartitionWriter,
    progress: &mut Progress,
    copied_to: Offset,
    work: &Path,
) -> Result<()> {
    writer.roll()?;
    (progress.copied_to, progress.written) = (copied_to, writer.written().clone());
    save(work, progress)
}

fn save(work: &Path, progress: &Progress) -> Result<()> {
    let path = work.join(PROGRESS);
    write_durably(&path, &document::encode(progress)?).doing("write", &path)
}

/// Removes the segment files that were written after the last checkpoint.
fn remove_unfinished(work: &Path, closed_to: Option<Offset>) -> Result<()> {
    for name in OsDisk.list(work).doing("list", work)? {
        let base = name.get(..20).and_then(|digits| digits.parse().ok()).map(Offset);
        if base.is_some() && base >= closed_to {
            let path: PathBuf = work.join(name);
            fs::remove_file(&path).doing("remove", &path)?;
        }
    }
    Ok(())
}
