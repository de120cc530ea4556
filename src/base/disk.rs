//! The file operations that the sidecar needs, behind a trait so that tests can model a disk.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::{Add, Sub};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use rustix::process::{Flock, FlockType};

use super::{Error, IfPresent, IoContext, Result, Timestamp, blocking, number};

/// The most that `Disk::read` accepts. No checkpoint or state file comes near this size.
const MAX_SMALL_FILE: u64 = 64 << 20;

number! {
    /// A byte's place in a segment.
    Position(u64)
}

impl Add<u64> for Position {
    type Output = Self;
    fn add(self, bytes: u64) -> Self {
        Self(self.0.saturating_add(bytes))
    }
}

impl Sub for Position {
    type Output = u64;
    fn sub(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

/// A file's inode number, which stays the same across renames and hard links.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stat {
    pub id: FileId,
    pub len: u64,
    /// The bytes that the file occupies on disk. With `log.preallocate`, far fewer than `len`.
    pub allocated: u64,
    pub modified: Timestamp,
}

/// A filesystem's free and total bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    pub free: u64,
    pub total: u64,
}

/// An open file that can be read at any position.
pub trait ReadAt: Send + Sync {
    /// Up to `len` bytes. Fewer means that the file ends there.
    fn read_at(&self, position: Position, len: usize) -> io::Result<Bytes>;
    fn stat(&self) -> io::Result<Stat>;
}

/// A filesystem: `OsDisk`, or a model in tests. Every method blocks.
pub trait Disk: Send + Sync {
    /// The names in a directory, sorted.
    fn list(&self, dir: &Path) -> io::Result<Vec<String>>;
    fn stat(&self, path: &Path) -> io::Result<Stat>;
    fn open(&self, path: &Path) -> io::Result<Arc<dyn ReadAt>>;
    /// Whether another process holds a POSIX lock on the file. Never takes the lock.
    fn is_locked(&self, path: &Path) -> io::Result<bool>;
    /// Whether removing this name would free the file's space.
    fn is_last_link(&self, path: &Path) -> io::Result<bool>;
    fn space(&self, dir: &Path) -> io::Result<Space>;
    /// Creates a directory of Frostline's own, or makes an existing one private.
    fn create_dir(&self, dir: &Path) -> io::Result<()>;
    fn link(&self, original: &Path, link: &Path) -> io::Result<()>;
    /// Replaces a file atomically. If `durable`, syncs the file and its directory before returning.
    fn replace(&self, path: &Path, contents: &[u8], durable: bool) -> io::Result<()>;
    /// Removes a file, or a directory with all that it holds.
    fn remove(&self, path: &Path) -> io::Result<()>;

    /// A small file's contents, or `None` if it does not exist.
    fn read(&self, path: &Path) -> Result<Option<(Bytes, Stat)>> {
        let Some(file) = self.open(path).doing("open", path).if_present()? else {
            return Ok(None);
        };
        let stat = file.stat().doing("read", path)?;
        if stat.len > MAX_SMALL_FILE {
            return Err(Error::damaged("it is far too large for its kind").at(path.display()));
        }
        Ok(Some((file.read_at(Position(0), stat.len as usize).doing("read", path)?, stat)))
    }
}

/// The absolute path, with symlinks resolved in the part of it that exists.
pub fn resolve_path(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or(path.to_owned());
    let real = blocking(|| {
        path.ancestors()
            .find_map(|part| Some((part.canonicalize().ok()?, path.strip_prefix(part).ok()?)))
    });
    real.map_or(path.clone(), |(real, rest)| real.components().chain(rest.components()).collect())
}

pub struct OsDisk;

fn stat_of(metadata: &fs::Metadata) -> io::Result<Stat> {
    let modified = metadata.modified()?.into();
    Ok(Stat {
        id: FileId(metadata.ino()),
        len: metadata.len(),
        allocated: metadata.blocks() * 512,
        modified,
    })
}

impl ReadAt for Bytes {
    fn read_at(&self, position: Position, len: usize) -> io::Result<Bytes> {
        let start = self.len().min(position.0 as usize);
        Ok(self.slice(start..self.len().min(start.saturating_add(len))))
    }

    fn stat(&self) -> io::Result<Stat> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl ReadAt for File {
    fn read_at(&self, position: Position, len: usize) -> io::Result<Bytes> {
        let len = len.min((Position(self.metadata()?.len()) - position) as usize);
        // Read into spare capacity, which saves zeroing it first.
        let mut buffer = Vec::with_capacity(len);
        while buffer.len() < len {
            let at = position.0 + buffer.len() as u64;
            match rustix::io::pread(self, rustix::buffer::spare_capacity(&mut buffer), at) {
                Ok(0) => break,
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(cause) => return Err(cause.into()),
            }
        }
        buffer.truncate(len);
        Ok(buffer.into())
    }

    fn stat(&self) -> io::Result<Stat> {
        stat_of(&self.metadata()?)
    }
}

impl Disk for OsDisk {
    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(dir)? {
            names.extend(entry?.file_name().into_string().ok());
        }
        names.sort_unstable();
        Ok(names)
    }

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        stat_of(&fs::metadata(path)?)
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn ReadAt>> {
        Ok(Arc::new(File::open(path)?))
    }

    fn is_locked(&self, path: &Path) -> io::Result<bool> {
        let wanted = Flock::from(FlockType::WriteLock);
        Ok(rustix::process::fcntl_getlk(File::open(path)?, &wanted)?.is_some())
    }

    fn is_last_link(&self, path: &Path) -> io::Result<bool> {
        Ok(fs::metadata(path)?.nlink() == 1)
    }

    /// As `df` counts: without the blocks that are reserved for root.
    fn space(&self, dir: &Path) -> io::Result<Space> {
        let disk = rustix::fs::statvfs(dir)?;
        let used = disk.f_blocks.saturating_sub(disk.f_bfree).saturating_mul(disk.f_frsize);
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        Ok(Space { free, total: used.saturating_add(free) })
    }

    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        create_private_dirs(dir)?;
        if fs::metadata(dir)?.mode() & 0o077 != 0 {
            fs::set_permissions(dir, fs::Permissions::from_mode(0o700))?;
        }
        Ok(())
    }

    fn link(&self, original: &Path, link: &Path) -> io::Result<()> {
        fs::hard_link(original, link)
    }

    fn replace(&self, path: &Path, contents: &[u8], durable: bool) -> io::Result<()> {
        if durable {
            return write_durably(path, contents);
        }
        let temporary = path.with_added_extension("tmp");
        create_private_file(&temporary)?.write_all(contents)?;
        fs::rename(&temporary, path)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        if fs::symlink_metadata(path)?.is_dir() {
            fs::remove_dir_all(path)
        } else {
            fs::remove_file(path)
        }
    }
}

/// Creates directories that only their owner can enter, whatever the umask, because they will hold
/// records. Existing directories stay as they are.
fn create_private_dirs(dir: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

/// Options to open a file for reading and writing. Only its owner can access a file that they
/// create.
pub fn private_file() -> fs::OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options
}

pub fn create_private_file(path: &Path) -> io::Result<File> {
    private_file().create(true).truncate(true).open(path)
}

/// Replaces a file so that a power cut leaves either the old contents or the new.
pub fn write_durably(path: &Path, contents: &[u8]) -> io::Result<()> {
    let temporary = path.with_added_extension("tmp");
    let mut file = create_private_file(&temporary)?;
    file.write_all(contents)?;
    file.sync_all()?;
    fs::rename(&temporary, path)?;
    path.parent().map_or(Ok(()), sync_dir)
}

pub fn sync_dir(dir: &Path) -> io::Result<()> {
    File::open(dir)?.sync_all()
}

/// Creates `dir` and claims it for this process until the returned file is dropped.
pub fn lock_dir(dir: &Path) -> Result<File> {
    create_private_dirs(dir).doing("create", dir)?;
    let path = dir.join(".frostline-lock");
    let file = create_private_file(&path).doing("create", &path)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(fs::TryLockError::Error(cause)) => Err(cause).doing("lock", &path),
        Err(fs::TryLockError::WouldBlock) => Err(Error::refused(format_args!(
            "another Frostline process is using {}; stop it, or give this one its own directory",
            dir.display()
        ))),
    }
}
