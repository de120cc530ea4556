//! A directory as a store. A write is synced and then renamed into place, and a conditional one
//! holds a file lock from its check to its rename, so it is safe across processes.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use bytes::Bytes;

use super::{Backend, Condition, Listing, Object, Part, Upload, Version, too_long};
use crate::base::{
    Error, ErrorKind, IfPresent, IoContext, Position, ReadAt, Result, sync_dir, unpredictable_uuid,
};

/// Starts the names of staging and lock files, which listings hide. No topic name can contain it.
const INTERNAL_PREFIX: char = '~';

#[derive(Clone)]
pub struct Directory {
    root: PathBuf,
}

impl Directory {
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    /// Runs `work` with the object's path on a blocking thread, so that a hung mount cannot make
    /// the call miss its deadline.
    async fn spawn_on_path<T: Send + 'static>(
        &self,
        key: &str,
        work: impl FnOnce(&Path) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let path = self.root.join(key);
        tokio::task::spawn_blocking(move || work(&path)).await?
    }
}

#[async_trait]
impl Backend for Directory {
    async fn get(&self, key: &str, limit: u64) -> Result<(Bytes, Version)> {
        self.spawn_on_path(key, move |path| {
            let file = File::open(path).doing("open", path)?;
            if file.stat().doing("read", path)?.len > limit {
                return Err(too_long(limit));
            }
            let bytes = ReadAt::read_at(&file, Position(0), limit as usize).doing("read", path)?;
            let version = version_of(std::slice::from_ref(&bytes));
            Ok((bytes, version))
        })
        .await
    }

    async fn get_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        self.spawn_on_path(key, move |path| {
            let file = File::open(path).doing("open", path)?;
            let len = range.end - range.start;
            ReadAt::read_at(&file, Position(range.start), len as usize).doing("read", path)
        })
        .await
    }

    async fn put(&self, key: &str, data: Vec<Bytes>, condition: Condition) -> Result<Version> {
        self.spawn_on_path(key, move |path| {
            let (staging, _lock) = match condition {
                Condition::Always => (staging_path(path, &create_staging(path)?), None),
                _ => create_staging_if(path, &condition)
                    .map(|(staging, lock)| (staging, Some(lock)))?,
            };
            write_at(&staging, Position(0), &data)
                .and_then(|()| publish(&staging, path))
                .inspect_err(|_| drop(fs::remove_file(&staging)))?;
            Ok(version_of(&data))
        })
        .await
    }

    async fn list(&self, prefix: &str) -> Result<Listing> {
        self.spawn_on_path(prefix, |path| {
            Ok(list(path).doing("list", path).if_present()?.unwrap_or_default())
        })
        .await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.spawn_on_path(key, remove).await
    }

    async fn begin_upload(&self, key: &str) -> Result<String> {
        self.spawn_on_path(key, create_staging).await
    }

    async fn put_part(&self, upload: &Upload, part: Part) -> Result<String> {
        let id = upload.id.clone();
        let write =
            move |path: &Path| write_at(&staging_path(path, &id), part.position, &part.data);
        self.spawn_on_path(&upload.key, write).await.map(|()| String::new())
    }

    async fn complete_upload(&self, upload: &Upload, _receipts: Vec<String>) -> Result<()> {
        let id = upload.id.clone();
        let finish = move |path: &Path| publish(&staging_path(path, &id), path);
        self.spawn_on_path(&upload.key, finish).await
    }

    async fn abort_upload(&self, upload: &Upload) -> Result<()> {
        let id = upload.id.clone();
        self.spawn_on_path(&upload.key, move |path| remove(&staging_path(path, &id))).await
    }
}

/// Whether `dir` is on a filesystem that cannot hang as a network mount does: ext4, XFS, Btrfs,
/// ZFS, F2FS, tmpfs or overlayfs.
///
/// A server reads such a directory in place, which is several times faster than copying it into the
/// cache. Those reads have no deadline, so they are unsafe on a mount that can hang.
pub fn is_local(dir: &Path) -> bool {
    const LOCAL: [u32; 7] =
        [0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1, 0xf2f5_2010, 0x0102_1994, 0x794c_7630];
    let found = dir.ancestors().find_map(|existing| rustix::fs::statfs(existing).ok());
    found.is_some_and(|filesystem| LOCAL.contains(&(filesystem.f_type as u32)))
}

/// A hash of the contents, like an S3 ETag. Equal contents get equal versions, which is why each
/// manifest holds a revision.
fn version_of(data: &[Bytes]) -> Version {
    let mut digest = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc64Nvme);
    data.iter().for_each(|bytes| digest.update(bytes));
    Version { e_tag: Some(format!("{:016x}", digest.finalize())), generation: None }
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn staging_path(path: &Path, id: &str) -> PathBuf {
    parent(path).join(format!("{INTERNAL_PREFIX}{id}"))
}

/// The permissions that a new entry of `dir` may have. The group gets access only if `dir` is
/// setgid, which is how an operator says that several users share it.
fn permitted_mode(dir: &Path) -> io::Result<u32> {
    Ok(if fs::metadata(dir)?.mode() & 0o2000 == 0 { 0o700 } else { 0o770 })
}

fn create_file(path: &Path) -> io::Result<File> {
    let mode = permitted_mode(parent(path))? & 0o666;
    File::options().write(true).create(true).truncate(true).mode(mode).open(path)
}

fn create_dirs(dir: &Path) -> io::Result<()> {
    if dir.is_dir() {
        return Ok(());
    }
    create_dirs(parent(dir))?;
    match fs::DirBuilder::new().mode(permitted_mode(parent(dir))?).create(dir) {
        Err(cause) if !dir.is_dir() => Err(cause),
        _ => sync_dir(parent(dir)),
    }
}

/// Creates an empty staging file beside `path`, and returns its random id.
fn create_staging(path: &Path) -> Result<String> {
    create_dirs(parent(path)).doing("create", parent(path))?;
    let id = unpredictable_uuid().simple().to_string();
    create_file(&staging_path(path, &id)).doing("write in", parent(path))?;
    Ok(id)
}

fn write_at(staging: &Path, mut position: Position, data: &[Bytes]) -> Result<()> {
    let file = OpenOptions::new().write(true).open(staging).doing("open", staging)?;
    for bytes in data {
        file.write_all_at(bytes, position.0).doing("write", staging)?;
        position = position + bytes.len() as u64;
    }
    // Sync through the descriptor that wrote, because only that one is sure to report a write
    // error.
    file.sync_all().doing("sync", staging)
}

fn publish(staging: &Path, path: &Path) -> Result<()> {
    fs::rename(staging, path).and_then(|()| sync_dir(parent(path))).doing("write", path)
}

/// Locks the directory and checks `condition`. Returns an empty staging file's path, and the lock.
/// The staging file is named after the object, so that the next write replaces whatever a killed
/// writer left behind, which may hold a subject's key that must be erased.
fn create_staging_if(path: &Path, condition: &Condition) -> Result<(PathBuf, File)> {
    create_dirs(parent(path)).doing("create", parent(path))?;
    let lock_path = staging_path(path, "lock");
    let lock = create_file(&lock_path).doing("create", &lock_path)?;
    lock.lock().doing("lock", &lock_path)?;
    let current = match fs::read(path).doing("read", path).if_present()? {
        Some(contents) => Condition::Unchanged(version_of(&[contents.into()])),
        None => Condition::Absent,
    };
    if current != *condition {
        return Err(Error::new(ErrorKind::Conflict, "another writer changed it first"));
    }
    let name = path.file_name().unwrap_or_default().display();
    let staging = staging_path(path, &format!("{name}.next"));
    create_file(&staging).doing("create", &staging)?;
    Ok((staging, lock))
}

/// Writes a file as `put` does, but stages it in `staging_dir`, where it replaces whatever a killed
/// writer left. For a directory that other programs list. It blocks.
#[cfg(feature = "parquet")]
pub fn write_through(staging_dir: &Path, path: &Path, data: &[Bytes]) -> Result<()> {
    let (staging, _lock) = create_staging_if(&staging_dir.join("file"), &Condition::Absent)?;
    write_at(&staging, Position(0), data)?;
    create_dirs(parent(path)).doing("create", parent(path))?;
    publish(&staging, path)
}

fn remove(path: &Path) -> Result<()> {
    let removed = fs::remove_file(path).and_then(|()| sync_dir(parent(path)));
    removed.doing("remove", path).if_present().map(drop)
}

fn list(dir: &Path) -> io::Result<Listing> {
    let mut listing = Listing::default();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        match fs::metadata(entry.path()) {
            _ if name.starts_with(INTERNAL_PREFIX) => {}
            Ok(found) if found.is_dir() => listing.directories.push(name),
            Ok(found) => {
                let modified = found.modified()?.into();
                listing.objects.push(Object { name, len: found.len(), modified });
            }
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => return Err(cause),
        }
    }
    listing.directories.sort();
    listing.objects.sort_by(|left, right| left.name.cmp(&right.name));
    Ok(listing)
}
