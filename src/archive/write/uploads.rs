//! What all uploads in a process share: a memory budget, a rate limit, and a journal of multipart
//! uploads. Stores cannot list unfinished uploads, so without the journal a crash would leak their
//! parts.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;

use crate::archive::Archive;
use crate::base::{
    Disk, ErrorKind, IfPresent, IoContext, MemoryBudget, Result, Throttle, blocking, lock,
};
use crate::format::document;
use crate::store::{Condition, Part, Upload, len_of};

const ATTEMPTS: u32 = 3;

#[derive(Clone, Debug)]
pub struct UploadSettings {
    pub part_size: u64,
    /// The most bytes of parts that may be on their way to the store.
    pub memory: u64,
    pub bytes_per_second: Option<u64>,
}

impl Default for UploadSettings {
    fn default() -> Self {
        Self { part_size: 16 << 20, memory: 64 << 20, bytes_per_second: None }
    }
}

pub struct Uploads {
    archive: Archive,
    pub(in crate::archive) part_size: u64,
    pub(in crate::archive) memory: MemoryBudget,
    throttle: Option<Throttle>,
    /// A directory with a file for each open multipart upload.
    journal: Option<(Arc<dyn Disk>, PathBuf)>,
    /// Multipart uploads that will never complete, and have yet to be aborted.
    abandoned: Mutex<BTreeSet<Upload>>,
}

impl Uploads {
    /// Uploads that are in the `journal` directory were left by an earlier process, and count as
    /// abandoned. Does blocking file I/O.
    pub fn open(
        archive: Archive,
        settings: &UploadSettings,
        disk: Arc<dyn Disk>,
        journal: PathBuf,
    ) -> Result<Arc<Self>> {
        disk.create_dir(&journal).doing("create", &journal)?;
        let mut abandoned = BTreeSet::new();
        for name in disk.list(&journal).doing("list", &journal)? {
            let path = journal.join(name);
            match disk.read(&path)?.map(|(bytes, _)| document::decode(&bytes)) {
                Some(Ok(upload)) if path.extension().is_none() => drop(abandoned.insert(upload)),
                // The entry was never written in full, so no part was sent.
                _ => disk.remove(&path).doing("remove", &path)?,
            }
        }
        let journal = Some((disk, journal));
        Ok(Arc::new(Self {
            journal,
            abandoned: Mutex::new(abandoned),
            ..Self::new(archive, settings)
        }))
    }

    /// For a process without a disk. If it is killed, only a lifecycle rule aborts its uploads.
    pub fn without_journal(archive: Archive, settings: &UploadSettings) -> Arc<Self> {
        Arc::new(Self::new(archive, settings))
    }

    fn new(archive: Archive, settings: &UploadSettings) -> Self {
        Self {
            archive,
            part_size: settings.part_size,
            memory: MemoryBudget::new(settings.memory),
            throttle: settings.bytes_per_second.map(Throttle::new),
            journal: None,
            abandoned: Mutex::default(),
        }
    }

    fn journal_entry(&self, upload: &Upload) -> Option<(&dyn Disk, PathBuf)> {
        let (disk, dir) = self.journal.as_ref()?;
        Some((&**disk, dir.join(format!("{:016x}", crc_fast::crc64_nvme(upload.key.as_bytes())))))
    }

    pub(in crate::archive) async fn begin(self: &Arc<Self>, key: &str) -> Result<OpenUpload> {
        let upload = self.archive.store.begin_upload(key).await?;
        let entry = document::encode(&upload)?;
        let open = OpenUpload { uploads: self.clone(), upload, completed: false };
        // A full disk must not stop uploads, since uploading is what frees space.
        if let Some((disk, path)) = self.journal_entry(&open.upload)
            && let Err(error) = blocking(|| disk.replace(&path, &entry, true).doing("write", &path))
        {
            tracing::warn!(%error, "after a crash, only a lifecycle rule would abort this upload");
        }
        Ok(open)
    }

    fn remove_from_journal(&self, upload: &Upload) {
        // An entry that stays costs one needless abort after the next start.
        let _ = self.journal_entry(upload).map(|(disk, path)| blocking(|| disk.remove(&path)));
    }

    /// Aborts the uploads that failed or were interrupted.
    pub async fn abort_abandoned(&self) -> Result<()> {
        let abandoned = lock(&self.abandoned).clone();
        for upload in abandoned {
            self.archive.store.abort_upload(&upload).await.if_present()?;
            self.remove_from_journal(&upload);
            lock(&self.abandoned).remove(&upload);
        }
        Ok(())
    }

    pub(in crate::archive) async fn put(&self, key: &str, data: Vec<Bytes>) -> Result<()> {
        let put = || self.archive.store.put(key, data.clone(), Condition::Always);
        self.send_with_retries(len_of(&data), put).await.map(drop)
    }

    pub(in crate::archive) async fn put_part(&self, upload: &Upload, part: Part) -> Result<String> {
        self.send_with_retries(len_of(&part.data), || {
            self.archive.store.put_part(upload, part.clone())
        })
        .await
    }

    async fn send_with_retries<T, F>(&self, len: u64, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut failures = 0;
        loop {
            if let Some(throttle) = &self.throttle {
                tokio::time::sleep_until(throttle.book(len)).await;
            }
            match attempt().await {
                Err(error) if error.kind() == ErrorKind::Unavailable && failures + 1 < ATTEMPTS => {
                    failures += 1;
                    let pause = self.archive.system.backoff(failures, Duration::from_secs(1));
                    tokio::time::sleep(pause).await;
                }
                result => return result,
            }
        }
    }
}

/// A multipart upload that is abandoned if dropped before it completes.
pub(in crate::archive) struct OpenUpload {
    uploads: Arc<Uploads>,
    pub upload: Upload,
    completed: bool,
}

impl OpenUpload {
    pub async fn complete(mut self, receipts: Vec<String>) -> Result<()> {
        self.uploads.archive.store.complete_upload(&self.upload, receipts).await?;
        self.completed = true;
        self.uploads.remove_from_journal(&self.upload);
        Ok(())
    }
}

impl Drop for OpenUpload {
    fn drop(&mut self) {
        if !self.completed {
            lock(&self.uploads.abandoned).insert(self.upload.clone());
        }
    }
}
