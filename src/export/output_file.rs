//! Where an export of one file goes. A file or object appears only once it is whole.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::base::{IoContext, Position, ReadAt, Result, blocking, resolve_path, sync_dir};
use crate::store::{Condition, Part, Store, Upload};

const MIN_PART_LEN: u64 = 16 << 20;
const MAX_PARTS: u64 = 10_000;

pub struct OutputFile {
    file: File,
    /// For messages.
    name: PathBuf,
    destination: Destination,
}

enum Destination {
    /// A pipe, terminal or device, which `file` writes to directly.
    Stream,
    Path(tempfile::TempPath),
    Object(Store, String),
}

impl OutputFile {
    pub fn standard_output() -> Result<Self> {
        let name = PathBuf::from("the output");
        let file = std::io::stdout().as_fd().try_clone_to_owned().doing("write", &name)?.into();
        Ok(Self { file, name, destination: Destination::Stream })
    }

    /// Does blocking file I/O.
    pub fn at_path(path: &Path) -> Result<Self> {
        // These lead to what the shell has opened, which a rename would replace.
        let is_descriptor = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"]
            .iter()
            .any(|it| path.starts_with(it));
        if is_descriptor || path.metadata().is_ok_and(|found| !found.is_file()) {
            let file = File::options().append(true).open(path).doing("open", path)?;
            return Ok(Self { file, name: path.to_owned(), destination: Destination::Stream });
        }
        let name = resolve_path(path);
        let dir = name.parent().unwrap_or(&name);
        let (file, temporary) = NamedTempFile::with_prefix_in(".frostline-export-", dir)
            .doing("write in", dir)?
            .into_parts();
        Ok(Self { file, name, destination: Destination::Path(temporary) })
    }

    /// The object is first written to a temporary file. Does blocking file I/O.
    pub fn in_store(store: Store, key: String) -> Result<Self> {
        let name = std::env::temp_dir();
        let file = tempfile::tempfile().doing("write in", &name)?;
        Ok(Self { file, name, destination: Destination::Object(store, key) })
    }

    pub(super) fn name(&self) -> &Path {
        &self.name
    }

    pub(super) fn writer(&self) -> Result<File> {
        self.file.try_clone().doing("write", &self.name)
    }

    /// Puts the file in its place. Without this call it vanishes.
    pub async fn finish(self) -> Result<()> {
        let Self { file, name, destination } = self;
        match destination {
            Destination::Stream => Ok(()),
            Destination::Path(temporary) => blocking(|| {
                file.sync_all()?;
                temporary.persist(&name)?;
                name.parent().map_or(Ok(()), sync_dir)
            })
            .doing("write", &name),
            Destination::Object(store, key) => upload(&file, &name, &store, &key).await,
        }
    }
}

async fn upload(file: &File, name: &Path, store: &Store, key: &str) -> Result<()> {
    let len = file.stat().doing("read", name)?.len;
    let part_len = MIN_PART_LEN.max(len.div_ceil(MAX_PARTS));
    let read = |position| {
        blocking(|| file.read_at(position, part_len as usize))
            .doing("read", name)
            .map(|it| vec![it])
    };
    if len <= part_len {
        return store.put(key, read(Position(0))?, Condition::Always).await.map(drop);
    }
    let send = async |upload: &Upload| {
        let mut receipts = Vec::new();
        for (index, position) in (0..len).step_by(part_len as usize).map(Position).enumerate() {
            let part = Part { index, position, data: read(position)? };
            receipts.push(store.put_part(upload, part).await?);
        }
        store.complete_upload(upload, receipts).await
    };
    let upload = store.begin_upload(key).await?;
    let sent = send(&upload).await;
    if sent.is_err()
        && let Err(error) = store.abort_upload(&upload).await
    {
        tracing::warn!(%error, "only a lifecycle rule will remove the parts that were sent");
    }
    sent
}
