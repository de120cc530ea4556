//! The progress file, which lets an interrupted restore resume. Every function here does file I/O,
//! so async code calls it inside `blocking`.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Restore, Restored};
use crate::archive::PartitionId;
use crate::base::{Disk, Error, IoContext, OsDisk, Result, write_durably};
use crate::format::{Document, FileKind, Offset, document};
use crate::log::{PartitionWriter, WriterProgress};

/// A broker ignores this file. It tells a later run that a restore wrote the directory.
const PROGRESS_FILE: &str = "frostline-restore.json";

/// The contents of the progress file.
#[derive(Serialize, Deserialize)]
pub(super) struct Progress {
    pub source: PartitionId,
    pub request: Restore,
    pub restored: Restored,
    /// Every offset below this is in a closed segment. A resumed restore starts here.
    pub copied_to: Offset,
    pub written: WriterProgress,
    /// The manifest's generation when the restore began.
    pub generation: u64,
    /// Whether the segments so far have moved producer ids, which 0.1.0 never did. Since version 2.
    #[serde(default)]
    pub moves_producer_ids: bool,
    /// Only the rename remains. Since version 2.
    #[serde(default)]
    pub finished: bool,
}

impl Document for Progress {
    const KIND: FileKind = FileKind::RESTORE;
}

impl Progress {
    /// Reads the progress file in `dir`, if there is one. Fails if it belongs to another restore.
    pub fn load(dir: &Path, source: &PartitionId, request: &Restore) -> Result<Option<Self>> {
        let Some(progress) = Self::find(dir)? else { return Ok(None) };
        if progress.source != *source || progress.request != *request {
            let error = Error::refused(
                "another restore was begun here; repeat its command, or remove the directory",
            );
            return Err(error.at(dir.display()));
        }
        Ok(Some(progress))
    }

    /// The progress file in `dir`, whichever restore it belongs to.
    pub fn find(dir: &Path) -> Result<Option<Self>> {
        let Some((bytes, _)) = OsDisk.read(&dir.join(PROGRESS_FILE))? else { return Ok(None) };
        document::decode(&bytes).map(Some).map_err(|error| error.at(dir.display()))
    }

    /// Creates `work_dir` and saves the progress there. Fails if the directory holds other files.
    pub fn create_work_dir(&self, work_dir: &Path) -> Result<()> {
        OsDisk.create_dir(work_dir).doing("create", work_dir)?;
        let names = OsDisk.list(work_dir).doing("list", work_dir)?;
        if names.iter().any(|name| !name.starts_with(PROGRESS_FILE)) {
            return Err(Error::refused("it holds files that no restore wrote; move it away")
                .at(work_dir.display()));
        }
        self.save(work_dir)
    }

    /// Closes the active segment, and saves that every offset below `copied_to` is done.
    pub fn checkpoint(
        &mut self,
        writer: &mut PartitionWriter,
        copied_to: Offset,
        work_dir: &Path,
    ) -> Result<()> {
        writer.roll()?;
        self.copied_to = copied_to;
        self.written = writer.written().clone();
        self.save(work_dir)
    }

    pub fn save(&self, work_dir: &Path) -> Result<()> {
        let path = work_dir.join(PROGRESS_FILE);
        write_durably(&path, &document::encode(self)?).doing("write", &path)
    }
}

/// Removes the segment files from `closed_to` on, which were written after the last checkpoint.
/// With `None`, removes them all.
pub(super) fn remove_unfinished_segments(work_dir: &Path, closed_to: Option<Offset>) -> Result<()> {
    for name in OsDisk.list(work_dir).doing("list", work_dir)? {
        let base = name.get(..20).and_then(|digits| digits.parse().ok()).map(Offset);
        if base.is_some() && base >= closed_to {
            let path: PathBuf = work_dir.join(name);
            fs::remove_file(&path).doing("remove", &path)?;
        }
    }
    Ok(())
}
