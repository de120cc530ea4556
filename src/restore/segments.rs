//! Copies a history's batches into the work directory of a restore.

use std::ops::Range;
use std::path::Path;

use super::progress::Progress;
use super::{Restore, Restored};
use crate::archive::Manifest;
use crate::base::{Error, ErrorKind, Result, blocking};
use crate::format::{Batch, LeaderEpoch, Offset};
use crate::log::PartitionWriter;
use crate::replay::{History, Isolation, ReadAhead, ReadAheadState};

const READ_BYTES: u64 = 16 << 20;

impl Restore {
    /// Adjusts the restore to `history`'s manifest, which may be newer than the one it began with.
    /// Compaction drops records in favour of later ones, so an unbounded restore of a compacted
    /// partition must continue to the new end.
    fn follow_manifest(
        &self,
        history: &History,
        progress: &mut Progress,
        work_dir: &Path,
    ) -> Result<()> {
        let manifest = &history.manifest;
        let Restored { offsets, gaps, .. } = &mut progress.restored;
        if manifest.cleaning.is_some() && manifest.generation != progress.generation {
            let error = Error::refused(
                "the archive's records were exchanged during this restore; remove the directory",
            );
            return Err(error.at(work_dir.display()));
        }
        if manifest.cleaning.is_some() && self.to_offset.is_none() && self.to_time.is_none() {
            let later = manifest.gaps.iter().filter(|gap| gap.offsets.end > offsets.end);
            gaps.extend(later.map(|gap| gap.offsets.start.max(offsets.end)..gap.offsets.end));
            offsets.end = manifest.next_offset.max(offsets.end);
        }
        Ok(())
    }

    /// Copies the batches from `progress.copied_to` to the end of the restore.
    pub(super) async fn copy(
        &self,
        history: &mut History,
        progress: &mut Progress,
        writer: &mut PartitionWriter,
        work_dir: &Path,
        on_progress: impl Fn(u64, u64),
    ) -> Result<()> {
        self.follow_manifest(history, progress, work_dir)?;
        let Range { start, mut end } = progress.restored.offsets;
        let mut offset = progress.copied_to;
        let read_ahead = ReadAhead::new(u64::MAX);
        let mut read_ahead_state = ReadAheadState::default();
        // Each batch is held back until it is known whether it is the last.
        let mut last: Option<Batch> = None;
        while offset < end {
            if offset < history.manifest.start_offset {
                let error = Error::refused(
                    "the archive was trimmed past this unfinished restore; remove the directory",
                );
                return Err(error.at(work_dir.display()));
            }
            let fetched = match history.fetch(offset, Isolation::Restore, READ_BYTES).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {
                    history.reload().await?;
                    self.follow_manifest(history, progress, work_dir)?;
                    end = progress.restored.offsets.end;
                    continue;
                }
                other => other?,
            };
            if fetched.next_offset <= offset {
                return Err(Error::refused(
                    "the archive now ends before this unfinished restore; remove the directory",
                )
                .at(work_dir.display()));
            }
            read_ahead.follow(
                &mut read_ahead_state,
                history,
                offset..fetched.next_offset,
                fetched.len(),
            );
            blocking(|| {
                for batch in
                    fetched.batches()?.iter().filter(|batch| batch.header.base_offset < end)
                {
                    // A broker would show the deleted records at the front of a first batch.
                    let kept = batch.within(history.manifest.start_offset..Offset::MAX);
                    let kept = kept.map_err(Error::damaged)?;
                    if kept.header.count > 0
                        && let Some(previous) = last.replace(kept)
                    {
                        self.append(&history.manifest, previous, writer, progress, work_dir)?;
                    }
                }
                Ok::<(), Error>(())
            })?;
            progress.restored.withheld += fetched.withheld;
            offset = fetched.next_offset;
            on_progress((offset.min(end) - start) as u64, (end - start) as u64);
        }
        blocking(|| {
            if let Some(last) = last {
                // Consumers reach the log's end only if a batch spans the offsets up to it.
                let extended = (last.header.next_offset() < end).then(|| last.extended_to(end));
                self.append(
                    &history.manifest,
                    extended.flatten().unwrap_or(last),
                    writer,
                    progress,
                    work_dir,
                )?;
            }
            progress.checkpoint(writer, end, work_dir)
        })
    }

    /// Writes one batch, with its producer id and epoch changed as the restore requires.
    fn append(
        &self,
        manifest: &Manifest,
        batch: Batch,
        writer: &mut PartitionWriter,
        progress: &mut Progress,
        work_dir: &Path,
    ) -> Result<()> {
        if writer.must_roll_before(&batch.header) {
            progress.checkpoint(writer, batch.header.base_offset, work_dir)?;
        }
        progress.restored.bytes += batch.bytes.len() as u64;
        let moves = self.producer_id_moves(manifest, batch.header.base_offset);
        let batch = batch.with_moved_producer_id(moves).map_err(Error::damaged)?;
        writer.append(&if self.keep_epochs {
            batch
        } else {
            batch.with_leader_epoch(LeaderEpoch(0))
        })
    }
}
