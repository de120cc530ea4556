//! A filesystem in memory, with inodes, so that links and truncation behave as on a real one.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::Bytes;

use crate::base::{Disk, FileId, Position, ReadAt, Space, Stat, Timestamp, lock};

/// Where the model broker keeps its log dirs. A write there through `Disk` fails the test.
pub const BROKER_ROOT: &str = "/kafka";

pub const DISK_SIZE: u64 = 100 << 30;

pub struct Inode {
    id: FileId,
    created: Timestamp,
    pub bytes: Mutex<Vec<u8>>,
    /// Up to this length, zeros that take no space follow the bytes.
    pub preallocated: Mutex<u64>,
}

/// The contents of a [`MemoryDisk`], which a test may change directly.
#[derive(Default)]
pub struct Filesystem {
    /// By directory, then name. `None` is a subdirectory.
    dirs: BTreeMap<String, BTreeMap<String, Option<Arc<Inode>>>>,
    dir_times: BTreeMap<String, Timestamp>,
    last_inode: u64,
    /// The time that new files and changed directories get.
    pub clock: Timestamp,
    /// Lets a directory change twice with the same modification time, as a real one can.
    pub coarse_dir_times: bool,
    /// The directories that have been listed.
    pub listed: BTreeSet<PathBuf>,
    /// The files that some process has locked.
    pub locks: BTreeSet<PathBuf>,
    /// Makes hard links fail, as they do across filesystems.
    pub links_fail: bool,
    pub free_space: Option<u64>,
}

fn split(path: &Path) -> (&str, &str) {
    path.to_str().unwrap().rsplit_once('/').unwrap()
}

impl Filesystem {
    pub fn get(&self, path: &Path) -> io::Result<Arc<Inode>> {
        let (dir, name) = split(path);
        self.dirs.get(dir).and_then(|dir| dir.get(name)?.clone()).ok_or(ErrorKind::NotFound.into())
    }

    fn insert(&mut self, path: &Path, inode: Option<Arc<Inode>>) {
        let (dir, name) = split(path);
        if !dir.is_empty() && !self.dirs.contains_key(dir) {
            self.insert(Path::new(dir), None);
        }
        if inode.is_none() {
            self.dirs.entry(path.to_str().unwrap().to_owned()).or_default();
            self.touch(path.to_str().unwrap());
        }
        self.dirs.entry(dir.to_owned()).or_default().insert(name.to_owned(), inode);
        self.touch(dir);
    }

    fn touch(&mut self, dir: &str) {
        let time = self.dir_times.entry(dir.to_owned()).or_default();
        *time = self.clock.max(Timestamp(time.0 + i64::from(!self.coarse_dir_times)));
    }

    pub fn write(&mut self, path: &Path, contents: &[u8]) {
        self.last_inode += 1;
        let bytes = Mutex::new(contents.to_vec());
        self.insert(
            path,
            Some(Arc::new(Inode {
                id: FileId(self.last_inode),
                created: self.clock,
                bytes,
                preallocated: Mutex::default(),
            })),
        );
    }

    pub fn remove(&mut self, path: &Path) -> io::Result<()> {
        let (dir, name) = split(path);
        self.touch(dir);
        self.dirs.retain(|other, _| !Path::new(other).starts_with(path));
        self.dirs
            .get_mut(dir)
            .and_then(|dir| dir.remove(name))
            .map(drop)
            .ok_or(ErrorKind::NotFound.into())
    }

    /// Moves a file, or a directory of files.
    pub fn rename(&mut self, from: &Path, to: &Path) {
        let inode = self.get(from).ok();
        let contents = self.dirs.get(from.to_str().unwrap()).cloned();
        self.remove(from).unwrap();
        self.insert(to, inode);
        self.dirs.extend(contents.map(|contents| (to.to_str().unwrap().to_owned(), contents)));
    }

    /// Every path that starts with `under` and ends in `suffix`.
    pub fn paths(&self, under: &str, suffix: &str) -> Vec<PathBuf> {
        let dirs = self.dirs.iter().filter(|(dir, _)| dir.starts_with(under));
        let all =
            dirs.flat_map(|(dir, names)| names.keys().map(move |name| format!("{dir}/{name}")));
        all.filter(|path| path.ends_with(suffix)).map(PathBuf::from).collect()
    }
}

#[derive(Default)]
pub struct MemoryDisk(Mutex<Filesystem>);

impl MemoryDisk {
    pub fn files(&self) -> MutexGuard<'_, Filesystem> {
        lock(&self.0)
    }

    fn files_to_change(&self, path: &Path) -> MutexGuard<'_, Filesystem> {
        assert!(!path.starts_with(BROKER_ROOT), "the sidecar wrote to {}", path.display());
        self.files()
    }
}

impl ReadAt for Inode {
    fn read_at(&self, position: Position, len: usize) -> io::Result<Bytes> {
        let bytes = lock(&self.bytes);
        let rest = bytes.get(position.0 as usize..).unwrap_or_default();
        let mut read = rest[..len.min(rest.len())].to_vec();
        let padded_len = (Position(*lock(&self.preallocated)) - position).min(len as u64);
        read.resize(read.len().max(padded_len as usize), 0);
        Ok(read.into())
    }

    fn stat(&self) -> io::Result<Stat> {
        let allocated = lock(&self.bytes).len() as u64;
        let len = allocated.max(*lock(&self.preallocated));
        Ok(Stat { id: self.id, len, allocated, modified: self.created })
    }
}

impl Disk for MemoryDisk {
    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let mut files = self.files();
        files.listed.insert(dir.to_owned());
        Ok(files
            .dirs
            .get(dir.to_str().unwrap())
            .ok_or(ErrorKind::NotFound)?
            .keys()
            .cloned()
            .collect())
    }

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        let files = self.files();
        let name = path.to_str().unwrap();
        match files.dir_times.get(name).filter(|_| files.dirs.contains_key(name)) {
            Some(&modified) => Ok(Stat { id: FileId(0), len: 0, allocated: 0, modified }),
            None => files.get(path)?.stat(),
        }
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn ReadAt>> {
        Ok(self.files().get(path)?)
    }

    fn is_locked(&self, path: &Path) -> io::Result<bool> {
        Ok(self.files().locks.contains(path))
    }

    fn is_last_link(&self, path: &Path) -> io::Result<bool> {
        let files = self.files();
        let id = files.get(path)?.id;
        let inodes = files.dirs.values().flat_map(|dir| dir.values().flatten());
        Ok(inodes.filter(|inode| inode.id == id).count() == 1)
    }

    fn space(&self, _: &Path) -> io::Result<Space> {
        Ok(Space { free: self.files().free_space.unwrap_or(DISK_SIZE), total: DISK_SIZE })
    }

    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        self.files_to_change(dir).insert(dir, None);
        Ok(())
    }

    fn link(&self, original: &Path, link: &Path) -> io::Result<()> {
        let mut files = self.files_to_change(link);
        let inode = files.get(original)?;
        if files.links_fail {
            return Err(ErrorKind::CrossesDevices.into());
        }
        files.insert(link, Some(inode));
        Ok(())
    }

    fn replace(&self, path: &Path, contents: &[u8], _: bool) -> io::Result<()> {
        self.files_to_change(path).write(path, contents);
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.files_to_change(path).remove(path)
    }
}
