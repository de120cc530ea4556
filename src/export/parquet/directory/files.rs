//! The files of one topic's directory, on a disk or in a store.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};

use super::state::partition_of;
use crate::base::{Error, ErrorKind, IfPresent, Result, blocking};
use crate::format::{Document, PartitionIndex, document};
use crate::store::{Condition, Store, Version, write_through};

/// Query engines skip names that begin with an underscore.
const STATE_DIR: &str = "_frostline";
const PARALLEL_LISTS: usize = 16;

/// Where an export by topic and date goes.
#[derive(Clone)]
pub struct OutputDirectory {
    pub store: Store,
    /// Set if the store is a directory.
    pub path: Option<PathBuf>,
}

#[derive(Clone)]
pub struct TopicDirectory {
    pub output: OutputDirectory,
    pub name: String,
}

/// The paths of each partition's files.
pub type FoundFiles = BTreeMap<PartitionIndex, BTreeSet<String>>;

impl TopicDirectory {
    fn key(&self, path: &str) -> String {
        format!("{}/{path}", self.name)
    }

    pub fn url(&self) -> String {
        self.output.store.url_of(&self.name)
    }

    /// Whether it has anything but Frostline's own state.
    pub async fn has_contents(&self) -> Result<bool> {
        let listing = self.output.store.list(&self.name).await?;
        Ok(!listing.objects.is_empty() || listing.directories.iter().any(|it| it != STATE_DIR))
    }

    pub async fn list(&self) -> Result<FoundFiles> {
        let store = &self.output.store;
        let mut dates = store.list(&self.name).await?.directories;
        dates.retain(|name| name.starts_with("date="));
        let list =
            |date: String| async move { store.list(&self.key(&date)).await.map(|it| (date, it)) };
        let mut listings = futures::stream::iter(dates).map(list).buffer_unordered(PARALLEL_LISTS);
        let mut found = FoundFiles::new();
        while let Some((date, listing)) = listings.try_next().await? {
            for object in listing.objects {
                if let Some(index) = partition_of(&object.name) {
                    found.entry(index).or_default().insert(format!("{date}/{}", object.name));
                }
            }
        }
        Ok(found)
    }

    pub async fn load<T: Document>(&self, name: &str) -> Result<Option<(T, Version)>> {
        let key = self.key(&format!("{STATE_DIR}/{name}.json.zst"));
        let found = self.output.store.get(&key, document::MAX_LEN).await.if_present()?;
        let decode =
            |(bytes, version): (Bytes, _)| Ok((document::decode_compressed(&bytes)?, version));
        found.map(decode).transpose().map_err(|error: Error| match error.kind() {
            ErrorKind::Damaged => (error.at(self.output.store.url_of(&key)))
                .remedy(format_args!("delete {}, and export again", self.url())),
            _ => Error::refused("a newer release has written it; upgrade Frostline").at(self.url()),
        })
    }

    /// Fails with `Conflict` unless the stored document is still at version `read`.
    pub async fn save(
        &self,
        name: &str,
        body: &impl Document,
        read: Option<Version>,
    ) -> Result<Version> {
        let key = self.key(&format!("{STATE_DIR}/{name}.json.zst"));
        let bytes = blocking(|| document::encode_compressed(body))?;
        let condition = read.map_or(Condition::Absent, Condition::Unchanged);
        self.output.store.put(&key, vec![bytes], condition).await.map_err(|error| {
            match error.kind() {
                ErrorKind::Conflict => self.in_use(),
                _ => error,
            }
        })
    }

    pub fn in_use(&self) -> Error {
        Error::new(ErrorKind::Conflict, "another export is writing to it; run this one again later")
            .at(self.url())
    }

    /// On a disk, an unfinished file lies where no query finds it, and the partition's next write
    /// replaces it.
    pub async fn put(&self, index: PartitionIndex, path: &str, bytes: Vec<Bytes>) -> Result<()> {
        let OutputDirectory { store, path: root } = &self.output;
        match root.as_ref().map(|root| root.join(&self.name)) {
            Some(dir) => {
                let staging_dir = dir.join(STATE_DIR).join(index.to_string());
                blocking(|| write_through(&staging_dir, &dir.join(path), &bytes))
            }
            None => store.put(&self.key(path), bytes, Condition::Always).await.map(drop),
        }
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        self.output.store.delete(&self.key(path)).await.if_present().map(drop)
    }
}
