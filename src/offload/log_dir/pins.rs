//! Pins keep a segment's bytes after the broker deletes it. A pin is a hard link where that is
//! possible, and otherwise an open file, which lasts only as long as the process.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use metrics::counter;
use serde::{Deserialize, Serialize};

use crate::archive::PartitionId;
use crate::base::{Disk, Error, FileId, IfPresent, IoContext, ReadAt, Result, Stat, Timestamp};
use crate::format::names::Stage;
use crate::format::{Document, FileKind, Offset, document};
use crate::log::SegmentFile;
use crate::offload::committed::CommittedState;
use crate::offload::plan::FileKey;

const STATE_FILE: &str = "state.json";

/// What makes a pin usable after a restart, even if the partition's directory is gone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinState {
    pub partition: PartitionId,
    pub created_at: Timestamp,
    pub known: CommittedState,
}

impl Document for PinState {
    const KIND: FileKind = FileKind::PINS;
}

impl PinState {
    pub fn load(disk: &dyn Disk, dir: &Path) -> Result<Option<Self>> {
        let path = dir.join(STATE_FILE);
        let state = disk.read(&path)?.map(|(bytes, _)| document::decode(&bytes));
        state.transpose().map_err(|error| error.at(path.display()))
    }
}

/// Whether and how a file is pinned.
enum PinKind {
    None,
    Linked,
    Open(Arc<dyn ReadAt>),
    /// Given up to protect the disk.
    Dropped,
}

/// A segment that the broker lists, or that a pin keeps.
pub struct TrackedFile {
    /// An exclusive upper bound of the file's offsets. `Offset::MAX` for the active segment.
    pub end: Offset,
    /// Whether `end` is exactly the base of the next segment in the broker's log, and not just a
    /// bound.
    pub closed: bool,
    pub len: u64,
    pub allocated: u64,
    /// Whether the broker's directory has the file, if only as `.deleted`.
    listed: bool,
    /// The file's path, while it is part of the broker's log.
    pub live_path: Option<PathBuf>,
    pin: PinKind,
}

impl TrackedFile {
    pub fn is_pinned(&self) -> bool {
        matches!(self.pin, PinKind::Linked | PinKind::Open(_))
    }

    pub fn is_held_open(&self) -> bool {
        matches!(self.pin, PinKind::Open(_))
    }
}

/// A pin that was given up to protect the disk.
pub struct DroppedPin {
    pub base: Offset,
    pub bytes: u64,
}

/// One replica's segment files, and the directory of hard links that pins them.
pub struct Pins {
    disk: Arc<dyn Disk>,
    dir: PathBuf,
    pub files: BTreeMap<FileKey, TrackedFile>,
    /// The state as last written, and how many pins were then the only copy of their file.
    saved: Option<(PinState, usize)>,
    /// Whether `dir` may exist.
    dir_exists: bool,
    may_link: bool,
    /// Why links fail here, if they do.
    pub link_failure: Option<Error>,
}

impl Pins {
    /// Adopts the links that an earlier run left in `dir`.
    pub fn open(disk: Arc<dyn Disk>, dir: PathBuf, may_link: bool) -> Result<Self> {
        let names = disk.list(&dir).doing("list", &dir).if_present()?;
        let mut files = BTreeMap::new();
        for name in names.iter().flatten() {
            let Some((base, id)) = name.strip_suffix(".log").and_then(|n| n.split_once('-')) else {
                continue;
            };
            let Ok(base) = base.parse() else { continue };
            let Ok(id) = id.parse() else { continue };
            let Stat { len, allocated, .. } =
                disk.stat(&dir.join(name)).doing("read", &dir.join(name))?;
            let tracked = TrackedFile {
                end: Offset::MAX,
                closed: false,
                len,
                allocated,
                listed: false,
                live_path: None,
                pin: PinKind::Linked,
            };
            files.insert(FileKey { base: Offset(base), id: FileId(id) }, tracked);
        }
        Ok(Self {
            disk,
            dir,
            files,
            saved: None,
            dir_exists: names.is_some(),
            may_link,
            link_failure: None,
        })
    }

    fn path(&self, key: FileKey) -> PathBuf {
        self.dir.join(format!("{:020}-{}.log", key.base, key.id.0))
    }

    /// Called when the leader epoch changes. Offsets missing from the end of a deleted file can
    /// then no longer be put down to the cleaner, since the new leader's log may have records
    /// there.
    pub fn clear_closed_flags(&mut self) {
        self.files.values_mut().for_each(|file| file.closed = false);
    }

    /// Updates `files` from a listing of the partition's directory. A file that is no longer listed
    /// is kept only if it is pinned.
    pub fn track(&mut self, listed: &[SegmentFile]) {
        let key_of = |file: &SegmentFile| FileKey { base: file.base, id: file.stat.id };
        let bases: Vec<Offset> =
            listed.iter().filter(|file| file.stage != Stage::Deleted).map(|f| f.base).collect();
        let successor = |base| bases.get(bases.partition_point(|&other| other <= base)).copied();
        let mut before = std::mem::take(&mut self.files);
        for file in listed {
            let known = before.remove(&key_of(file));
            let live_path = (file.stage == Stage::Live).then(|| file.path.clone());
            let unchanged =
                known.as_ref().filter(|known| known.len == file.stat.len && live_path.is_none());
            let newly_closed = live_path.is_some() && successor(file.base).is_some();
            let end = unchanged.map_or(Offset::MAX, |known| known.end);
            let closed = unchanged.map_or(newly_closed, |known| known.closed);
            let pin = known.map_or(PinKind::None, |known| known.pin);
            let Stat { len, allocated, .. } = file.stat;
            self.files.insert(
                key_of(file),
                TrackedFile { end, closed, len, allocated, listed: true, live_path, pin },
            );
        }
        for (key, mut kept) in before.into_iter().filter(|(_, file)| file.is_pinned()) {
            kept.listed = false;
            if kept.live_path.take().is_some() {
                // The broker may have appended to the file or truncated it since the last listing.
                let stat = self.open_pin(key, &kept).ok().and_then(|file| file.stat().ok());
                kept.allocated = stat.map_or(kept.allocated, |stat| stat.allocated);
                if let Some(stat) = stat.filter(|stat| stat.len != kept.len) {
                    kept.len = stat.len;
                    kept.end = Offset::MAX;
                    kept.closed = false;
                }
            }
            self.files.insert(key, kept);
        }
        for (key, file) in &mut self.files {
            // Only truncation removes a file at or after the active segment's base, so such a file
            // is treated as empty.
            let truncated =
                file.live_path.is_none() && bases.last().is_some_and(|&active| key.base >= active);
            file.end = file.end.min(if truncated {
                key.base
            } else {
                successor(key.base).unwrap_or(Offset::MAX)
            });
        }
    }

    /// Pins the files whose offsets are `needed`, and releases the other pins. Returns false if a
    /// file moved after it was listed, so that the refresh must be repeated.
    pub fn pin_needed(
        &mut self,
        listed: &[SegmentFile],
        needed: impl Fn(Range<Offset>) -> bool,
    ) -> Result<bool> {
        let mut complete = true;
        for file in listed {
            let key = FileKey { base: file.base, id: file.stat.id };
            let needs_pin = self.files.get(&key).is_some_and(|tracked| {
                matches!(tracked.pin, PinKind::None)
                    && tracked.len > 0
                    && needed(key.base..tracked.end)
            });
            if needs_pin {
                let pin = self.pin(key, &file.path).if_present()?.flatten();
                complete &= pin.is_some();
                self.files.entry(key).and_modify(|file| file.pin = pin.unwrap_or(PinKind::None));
            }
        }
        let unneeded =
            self.files.iter().filter(|(key, f)| f.is_pinned() && !needed(key.base..f.end));
        for key in unneeded.map(|(&key, _)| key).collect::<Vec<_>>() {
            self.release(key, PinKind::None)?;
        }
        Ok(complete)
    }

    /// Links the file, or failing that keeps it open. `None` if `original` is no longer that file.
    fn pin(&mut self, key: FileKey, original: &Path) -> Result<Option<PinKind>> {
        let file = self.disk.open(original).doing("open", original)?;
        if file.stat().doing("read", original)?.id != key.id {
            return Ok(None);
        }
        if !self.may_link {
            return Ok(Some(PinKind::Open(file)));
        }
        let link = self.path(key);
        self.dir_exists = true;
        match self.disk.create_dir(&self.dir).and_then(|()| self.disk.link(original, &link)) {
            Ok(()) if self.disk.stat(&link).is_ok_and(|stat| stat.id == key.id) => {
                Ok(Some(PinKind::Linked))
            }
            Ok(()) => self.disk.remove(&link).doing("remove", &link).map(|()| None),
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(None),
            Err(cause) => {
                self.link_failure = Err::<(), _>(cause).doing("link into", &self.dir).err();
                Ok(Some(PinKind::Open(file)))
            }
        }
    }

    fn release(&mut self, key: FileKey, after: PinKind) -> Result<()> {
        let path = self.path(key);
        let Some(file) = self.files.get_mut(&key) else { return Ok(()) };
        if matches!(file.pin, PinKind::Linked) {
            self.disk.remove(&path).doing("remove", &path).if_present()?;
        }
        file.pin = after;
        Ok(())
    }

    /// The pins of files that have left the broker's log, oldest first.
    pub fn last_copies(&self) -> impl Iterator<Item = (FileKey, &TrackedFile)> {
        let files = self.files.iter().map(|(&key, file)| (key, file));
        files.filter(|(_, file)| file.is_pinned() && file.live_path.is_none())
    }

    /// Gives up the oldest pin whose removal frees space. A broker keeps its own link for a minute
    /// after a file has left its log.
    pub fn drop_oldest(&mut self) -> Result<Option<DroppedPin>> {
        let frees_space = |&(key, file): &(FileKey, &TrackedFile)| {
            !file.listed
                && (file.is_held_open() || self.disk.is_last_link(&self.path(key)).unwrap_or(true))
        };
        let oldest = self.last_copies().find(frees_space).map(|(key, file)| (key, file.allocated));
        let Some((key, bytes)) = oldest else { return Ok(None) };
        self.release(key, PinKind::Dropped)?;
        counter!("frostline_pins_dropped_bytes_total").increment(bytes);
        Ok(Some(DroppedPin { base: key.base, bytes }))
    }

    pub fn open_pinned(&self, key: FileKey) -> Result<Option<Arc<dyn ReadAt>>> {
        let pinned = self.files.get(&key).filter(|file| file.is_pinned());
        pinned.map(|file| self.open_pin(key, file)).transpose()
    }

    fn open_pin(&self, key: FileKey, file: &TrackedFile) -> Result<Arc<dyn ReadAt>> {
        match &file.pin {
            PinKind::Open(file) => Ok(file.clone()),
            _ => self.disk.open(&self.path(key)).doing("open", &self.path(key)),
        }
    }

    /// Forgets a pin whose link somebody else removed.
    pub fn forget_pin(&mut self, key: FileKey) {
        self.files.entry(key).and_modify(|file| file.pin = PinKind::None);
    }

    /// Writes the state while there are links, and removes the directory once there are none.
    pub fn save(&mut self, state: PinState) -> Result<()> {
        if !self.files.values().any(|file| matches!(file.pin, PinKind::Linked)) {
            if std::mem::take(&mut self.dir_exists) {
                self.saved = None;
                self.disk.remove(&self.dir).doing("remove", &self.dir).if_present()?;
            }
            return Ok(());
        }
        let last_copies = self.last_copies().count();
        if !self
            .saved
            .as_ref()
            .is_some_and(|(saved, count)| *saved == state && *count == last_copies)
        {
            // While the broker has every file, a lost state can be rebuilt, so it needs no sync.
            let sync = last_copies > 0;
            let path = self.dir.join(STATE_FILE);
            self.disk.replace(&path, &document::encode(&state)?, sync).doing("write", &path)?;
            self.saved = Some((state, last_copies));
        }
        Ok(())
    }
}
