//! Pins keep a segment's bytes after the broker deletes it. A pin is a hard link where that is
//! possible, and otherwise an open file, which lasts only as long as the process.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use metrics::counter;
use serde::{Deserialize, Serialize};

use super::high_watermark::CommittedState;
use crate::archive::PartitionId;
use crate::base::{Disk, Error, FileId, IfPresent, IoContext, ReadAt, Result, Stat, Timestamp};
use crate::format::names::Stage;
use crate::format::{Document, FileKind, Offset, document};
use crate::log::SegmentFile;

const STATE: &str = "state.json";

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
        let path = dir.join(STATE);
        let state = disk.read(&path)?.map(|(bytes, _)| document::decode(&bytes));
        state.transpose().map_err(|error| error.at(path.display()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileKey {
    pub base: Offset,
    pub id: FileId,
}

enum Hold {
    None,
    Linked,
    Open(Arc<dyn ReadAt>),
    /// Given up to protect the disk.
    Dropped,
}

/// A segment that the broker lists, or that a pin keeps.
pub struct Tracked {
    /// No record in it reaches this. `Offset::MAX` for the active segment.
    pub end: Offset,
    /// Whether `end` is the base of its successor in the broker's log, and no mere bound.
    pub closed: bool,
    pub len: u64,
    pub allocated: u64,
    /// Whether the broker's directory has it, if only as `.deleted`.
    listed: bool,
    /// Where it is, while it is part of the broker's log.
    pub live: Option<PathBuf>,
    hold: Hold,
}

impl Tracked {
    pub fn is_pinned(&self) -> bool {
        matches!(self.hold, Hold::Linked | Hold::Open(_))
    }

    pub fn is_held_open(&self) -> bool {
        matches!(self.hold, Hold::Open(_))
    }
}

pub struct Pins {
    disk: Arc<dyn Disk>,
    dir: PathBuf,
    pub files: BTreeMap<FileKey, Tracked>,
    /// What is on disk, and how many pins were the last copy when it was synced.
    saved: Option<(PinState, usize)>,
    exists: bool,
    may_link: bool,
    /// Why links fail here, if they do.
    pub link_failure: Option<Error>,
}

impl Pins {
    pub fn open(disk: Arc<dyn Disk>, dir: PathBuf, may_link: bool) -> Result<Self> {
        let names = disk.list(&dir).doing("list", &dir).if_present()?;
        let mut files = BTreeMap::new();
        for name in names.iter().flatten() {
            let Some((base, id)) = name.strip_suffix(".log").and_then(|n| n.split_once('-')) else {
                continue;
            };
            let (Ok(base), Ok(id)) = (base.parse(), id.parse()) else { continue };
            let Stat { len, allocated, .. } =
                disk.stat(&dir.join(name)).doing("read", &dir.join(name))?;
            let tracked = Tracked {
                end: Offset::MAX,
                closed: false,
                len,
                allocated,
                listed: false,
                live: None,
                hold: Hold::Linked,
            };
            files.insert(FileKey { base: Offset(base), id: FileId(id) }, tracked);
        }
        Ok(Self {
            disk,
            dir,
            files,
            saved: None,
            exists: names.is_some(),
            may_link,
            link_failure: None,
        })
    }

    fn path(&self, key: FileKey) -> PathBuf {
        self.dir.join(format!("{:020}-{}.log", key.base, key.id.0))
    }

    /// After an election, the cleaned tail of a deleted file may be a hole in another history.
    pub fn forget_closings(&mut self) {
        self.files.values_mut().for_each(|file| file.closed = false);
    }

    /// Takes in a listing of the partition's directory.
    pub fn track(&mut self, listed: &[SegmentFile]) {
        let key_of = |file: &SegmentFile| FileKey { base: file.base, id: file.stat.id };
        let bases: Vec<Offset> =
            listed.iter().filter(|file| file.stage != Stage::Deleted).map(|f| f.base).collect();
        let successor = |base| bases.get(bases.partition_point(|&other| other <= base)).copied();
        let mut before = std::mem::take(&mut self.files);
        for file in listed {
            let known = before.remove(&key_of(file));
            let live = (file.stage == Stage::Live).then(|| file.path.clone());
            let unchanged = known.as_ref().filter(|k| k.len == file.stat.len && live.is_none());
            let newly_closed = live.is_some() && successor(file.base).is_some();
            let (end, closed) =
                unchanged.map_or((Offset::MAX, newly_closed), |k| (k.end, k.closed));
            let hold = known.map_or(Hold::None, |known| known.hold);
            let Stat { len, allocated, .. } = file.stat;
            self.files.insert(
                key_of(file),
                Tracked { end, closed, len, allocated, listed: true, live, hold },
            );
        }
        for (key, mut kept) in before.into_iter().filter(|(_, file)| file.is_pinned()) {
            kept.listed = false;
            if kept.live.take().is_some() {
                // It may have changed after we last saw it.
                let stat = self.open_held(key, &kept).ok().and_then(|file| file.stat().ok());
                kept.allocated = stat.map_or(kept.allocated, |stat| stat.allocated);
                if let Some(stat) = stat.filter(|stat| stat.len != kept.len) {
                    (kept.len, kept.end, kept.closed) = (stat.len, Offset::MAX, false);
                }
            }
            self.files.insert(key, kept);
        }
        for (key, file) in &mut self.files {
            // Only truncation removes a file at or after the active one. Nothing in it counts.
            let truncated =
                file.live.is_none() && bases.last().is_some_and(|&active| key.base >= active);
            file.end = file.end.min(if truncated {
                key.base
            } else {
                successor(key.base).unwrap_or(Offset::MAX)
            });
        }
    }

    /// Pins the files whose offsets `needed` picks and releases the rest. Returns false if a file
    /// moved after it was listed, so that another look is due.
    pub fn hold(
        &mut self,
        listed: &[SegmentFile],
        needed: impl Fn(Range<Offset>) -> bool,
    ) -> Result<bool> {
        let mut complete = true;
        for file in listed {
            let key = FileKey { base: file.base, id: file.stat.id };
            let lacking = self.files.get(&key).is_some_and(|tracked| {
                matches!(tracked.hold, Hold::None)
                    && tracked.len > 0
                    && needed(key.base..tracked.end)
            });
            if lacking {
                let hold = self.pin(key, &file.path).if_present()?.flatten();
                complete &= hold.is_some();
                self.files.entry(key).and_modify(|file| file.hold = hold.unwrap_or(Hold::None));
            }
        }
        let spent = self.files.iter().filter(|(key, f)| f.is_pinned() && !needed(key.base..f.end));
        for key in spent.map(|(&key, _)| key).collect::<Vec<_>>() {
            self.release(key, Hold::None)?;
        }
        Ok(complete)
    }

    fn pin(&mut self, key: FileKey, original: &Path) -> Result<Option<Hold>> {
        let file = self.disk.open(original).doing("open", original)?;
        if file.stat().doing("read", original)?.id != key.id {
            return Ok(None);
        }
        if !self.may_link {
            return Ok(Some(Hold::Open(file)));
        }
        let link = self.path(key);
        self.exists = true;
        match self.disk.create_dir(&self.dir).and_then(|()| self.disk.link(original, &link)) {
            Ok(()) if self.disk.stat(&link).is_ok_and(|stat| stat.id == key.id) => {
                Ok(Some(Hold::Linked))
            }
            Ok(()) => self.disk.remove(&link).doing("remove", &link).map(|()| None),
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(None),
            Err(cause) => {
                self.link_failure = Err::<(), _>(cause).doing("link into", &self.dir).err();
                Ok(Some(Hold::Open(file)))
            }
        }
    }

    fn release(&mut self, key: FileKey, after: Hold) -> Result<()> {
        let path = self.path(key);
        let Some(file) = self.files.get_mut(&key) else { return Ok(()) };
        if matches!(file.hold, Hold::Linked) {
            self.disk.remove(&path).doing("remove", &path).if_present()?;
        }
        file.hold = after;
        Ok(())
    }

    /// The pins of files that the broker has let go of, oldest first.
    pub fn last_copies(&self) -> impl Iterator<Item = (FileKey, &Tracked)> {
        let files = self.files.iter().map(|(&key, file)| (key, file));
        files.filter(|(_, file)| file.is_pinned() && file.live.is_none())
    }

    /// Gives up the oldest pin that frees space, and returns its offsets and size. A broker keeps its
    /// own link for a minute after it has let go of a file.
    pub fn drop_oldest(&mut self) -> Result<Option<(Range<Offset>, u64)>> {
        let frees_space = |&(key, file): &(FileKey, &Tracked)| {
            !file.listed
                && (file.is_held_open() || self.disk.is_last_link(&self.path(key)).unwrap_or(true))
        };
        let oldest =
            self.last_copies().find(frees_space).map(|(key, file)| (key, file.end, file.allocated));
        let Some((key, end, len)) = oldest else { return Ok(None) };
        self.release(key, Hold::Dropped)?;
        counter!("frostline_pins_dropped_bytes_total").increment(len);
        Ok(Some((key.base..end, len)))
    }

    pub fn open_pinned(&self, key: FileKey) -> Result<Option<Arc<dyn ReadAt>>> {
        let pinned = self.files.get(&key).filter(|file| file.is_pinned());
        pinned.map(|file| self.open_held(key, file)).transpose()
    }

    fn open_held(&self, key: FileKey, file: &Tracked) -> Result<Arc<dyn ReadAt>> {
        match &file.hold {
            Hold::Open(file) => Ok(file.clone()),
            _ => self.disk.open(&self.path(key)).doing("open", &self.path(key)),
        }
    }

    /// Forgets a pin whose link somebody else removed.
    pub fn lose(&mut self, key: FileKey) {
        self.files.entry(key).and_modify(|file| file.hold = Hold::None);
    }

    /// Writes the state while there are links, and removes the directory once there are none.
    pub fn save(&mut self, state: PinState) -> Result<()> {
        if !self.files.values().any(|file| matches!(file.hold, Hold::Linked)) {
            if std::mem::take(&mut self.exists) {
                self.saved = None;
                self.disk.remove(&self.dir).doing("remove", &self.dir).if_present()?;
            }
            return Ok(());
        }
        let now = (state, self.last_copies().count());
        if self.saved.as_ref() != Some(&now) {
            // While the broker has every file, a lost state can be learned again without a sync.
            let path = self.dir.join(STATE);
            self.disk
                .replace(&path, &document::encode(&now.0)?, now.1 > 0)
                .doing("write", &path)?;
            self.saved = Some(now);
        }
        Ok(())
    }
}
