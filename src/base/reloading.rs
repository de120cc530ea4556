//! Values that are read from files, and read again when those change.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::{Result, blocking, lock};

/// A file's inode, length and time of last change. `None` if it cannot be found.
type Stamp = Option<(u64, u64, i64, i64)>;

/// How some files were at one moment. Links are followed, since Kubernetes updates a secret by
/// swapping one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileStamps(Vec<(PathBuf, Stamp)>);

impl FileStamps {
    pub fn of(files: impl IntoIterator<Item = PathBuf>) -> Self {
        let stamped = files.into_iter().map(|path| {
            let found = path.metadata().ok();
            (path, found.map(|it| (it.ino(), it.len(), it.ctime(), it.ctime_nsec())))
        });
        Self(blocking(|| stamped.collect()))
    }

    pub fn are_current(&self) -> bool {
        *self == Self::of(self.0.iter().map(|(path, _)| path.clone()))
    }
}

/// How to load a value, and every file that it comes from.
pub struct FileSource<T> {
    files: Vec<PathBuf>,
    load: Box<dyn Fn() -> Result<T> + Send + Sync>,
}

impl<T> FileSource<T> {
    pub fn new<'a>(
        files: impl IntoIterator<Item = &'a PathBuf>,
        load: impl Fn() -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        Self { files: files.into_iter().cloned().collect(), load: Box::new(load) }
    }

    /// The stamps are taken first, so that a change during the load is noticed later.
    fn read(&self) -> Result<(FileStamps, Arc<T>)> {
        let stamps = FileStamps::of(self.files.clone());
        Ok((stamps, Arc::new(blocking(|| (self.load)())?)))
    }

    pub fn open(self) -> Result<Arc<Reloading<T>>> {
        let (stamps, value) = self.read()?;
        Ok(Arc::new(Reloading { value: value.into(), source: Mutex::new((self, Some(stamps))) }))
    }
}

/// The last value that loaded without an error.
pub struct Reloading<T> {
    value: Mutex<Arc<T>>,
    /// With its files as they were when the value was loaded, if it came from this source.
    source: Mutex<(FileSource<T>, Option<FileStamps>)>,
}

impl<T> Reloading<T> {
    pub fn get(&self) -> Arc<T> {
        lock(&self.value).clone()
    }

    /// Loads the value again if a file has changed, and returns whether it did.
    pub fn refresh(&self) -> Result<bool> {
        let (source, loaded) = &mut *lock(&self.source);
        if loaded.as_ref().is_some_and(FileStamps::are_current) {
            return Ok(false);
        }
        let (stamps, value) = source.read()?;
        *loaded = Some(stamps);
        *lock(&self.value) = value;
        Ok(true)
    }

    /// The next `refresh` loads from `source`.
    pub fn replace_source(&self, source: FileSource<T>) {
        *lock(&self.source) = (source, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::{Error, IoContext};

    #[test]
    fn a_swapped_link_reloads_and_a_bad_file_leaves_the_old_value() {
        let dir = tempfile::tempdir().unwrap();
        let link = dir.path().join("link");
        let swap = |text: &str| {
            std::fs::write(dir.path().join(text), text).unwrap();
            std::os::unix::fs::symlink(text, dir.path().join("new")).unwrap();
            std::fs::rename(dir.path().join("new"), &link).unwrap();
        };
        swap("1");
        let path = link.clone();
        let load = move || {
            let text = std::fs::read_to_string(&path).doing("read", &path)?;
            text.parse::<u8>().map_err(|_| Error::usage("not a number"))
        };
        let number = FileSource::new([&link], load).open().unwrap();
        let refreshed = || (number.refresh().ok(), *number.get());
        assert_eq!(refreshed(), (Some(false), 1));
        swap("x");
        assert_eq!([refreshed(), refreshed()], [(None, 1); 2]);
        swap("2");
        assert_eq!([refreshed(), refreshed()], [(Some(true), 2), (Some(false), 2)]);
    }
}
