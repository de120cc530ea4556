//! The two objects that each hold all of an archive's data keys, wrapped by the master key.
//!
//! A key is used only once both objects have it, so that losing either loses nothing. Any process
//! that has the master key and writes segments restores a lost one.

use super::data_keys::DataKeys;
use super::master::MasterKeys;
use crate::archive::bucket::MAX_METADATA_LEN;
use crate::archive::{Archive, ObjectState};
use crate::base::{Error, ErrorKind, IfPresent, Result};

/// They share no directory, so that one careless delete cannot take both.
pub const KEY_FILES: [&str; 2] = ["=data-keys", "=keys/data-keys-copy"];
/// Both files are wrapped under one name, so that a backup of either can replace the other.
const WRAPPED_AS: &str = "data-keys";
const ATTEMPTS: usize = 16;

struct KeyFile {
    keys: DataKeys,
    /// Which of the master keys it is wrapped by.
    master_index: usize,
}

/// Both files, as they were read.
pub struct KeyFiles([ObjectState<KeyFile>; 2]);

impl KeyFiles {
    /// The keys that either file has.
    pub fn keys(&self) -> DataKeys {
        let mut keys = DataKeys::default();
        self.0.iter().filter_map(ObjectState::sound).for_each(|file| keys.merge(&file.keys));
        keys
    }

    pub fn are_absent(&self) -> bool {
        self.0.iter().all(|file| matches!(file, ObjectState::Absent))
    }

    /// The names of the files that are lost or damaged, or lack one of `keys`.
    pub fn lacking(&self, keys: &DataKeys) -> Vec<&'static str> {
        let lacks = |file: &ObjectState<KeyFile>| file.sound().is_none_or(|it| it.keys != *keys);
        KEY_FILES.into_iter().zip(&self.0).filter(|(_, file)| lacks(file)).map(|it| it.0).collect()
    }
}

/// What `store_data_keys` does besides making both files whole.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeyChange {
    None,
    /// Adds a key, and wraps the files under the current master key.
    Rotate,
}

impl Archive {
    pub(super) async fn read_key_files(&self, masters: &MasterKeys) -> Result<KeyFiles> {
        let [first, second] = KEY_FILES.map(|name| self.read_key_file(name, masters));
        match tokio::join!(first, second) {
            // Either may be the newer, so neither is written again from the other.
            (Err(error), Ok(ObjectState::Sound(..))) | (Ok(ObjectState::Sound(..)), Err(error))
                if error.kind() == ErrorKind::Refused =>
            {
                Err(error.remedy(
                    "the other key file opens, so a rotation is half done or this is an older \
                     backup: give both master keys, and run `frostline rotate-key`",
                ))
            }
            (first, second) => Ok(KeyFiles([first?, second?])),
        }
    }

    async fn read_key_file(
        &self,
        name: &str,
        masters: &MasterKeys,
    ) -> Result<ObjectState<KeyFile>> {
        let decode = |bytes: &[u8]| {
            let (contents, master_index) = masters.unwrap(WRAPPED_AS, bytes)?;
            Ok(KeyFile { keys: DataKeys::decode(&contents)?, master_index })
        };
        self.examine_with(name, decode).await
    }

    /// Whether either file exists, in any state.
    pub(in crate::archive) async fn has_key_files(&self) -> Result<bool> {
        let [first, second] = KEY_FILES.map(|name| self.store.get(name, MAX_METADATA_LEN));
        let (first, second) = tokio::join!(first, second);
        Ok(first.if_present()?.is_some() || second.if_present()?.is_some())
    }

    /// Makes both files hold every key that either has, and the `known` ones. Creates the first key
    /// if the archive has never had one. Returns the keys, and the names of the files it wrote.
    pub(super) async fn store_data_keys(
        &self,
        masters: &MasterKeys,
        known: &DataKeys,
        change: KeyChange,
    ) -> Result<(DataKeys, Vec<&'static str>)> {
        // The format file is marked after the keys are written, so it is read before them.
        if known.newest().is_none() {
            self.exists().await?;
        }
        let was_encrypted = self.seen.is_encrypted();
        for _ in 0..ATTEMPTS {
            let files = self.read_key_files(masters).await?;
            let mut keys = files.keys();
            keys.merge(known);
            if keys.newest().is_none() && (was_encrypted || !files.are_absent()) {
                return Err(self.data_keys_lost());
            }
            if keys.newest().is_none() || change == KeyChange::Rotate {
                keys.add_new()?;
            }
            match self.write_key_files(masters, &files, &keys, change).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                written => return written.map(|()| (keys.clone(), files.lacking(&keys))),
            }
        }
        let error = Error::new(ErrorKind::Conflict, "other writers keep changing it");
        Err(self.error_at(KEY_FILES[0], error))
    }

    async fn write_key_files(
        &self,
        masters: &MasterKeys,
        files: &KeyFiles,
        keys: &DataKeys,
        change: KeyChange,
    ) -> Result<()> {
        // Until `rotate-key` is run, other processes may not have the current master key.
        let in_use = files.0.iter().filter_map(ObjectState::sound).map(|it| it.master_index).max();
        let master_index = in_use.filter(|_| change != KeyChange::Rotate).unwrap_or(0);
        let lacking = files.lacking(keys);
        for (name, file) in KEY_FILES.into_iter().zip(&files.0) {
            if lacking.contains(&name) {
                let wrapped = masters.wrap(master_index, WRAPPED_AS, keys.encode())?;
                self.store.put(name, vec![wrapped], file.condition()).await?;
            }
        }
        Ok(())
    }

    /// Not `Damaged`, or `repair` would take the segments for lost.
    pub(super) fn data_keys_lost(&self) -> Error {
        let message =
            format_args!("it and {} are lost or damaged, and the segments need them", KEY_FILES[1]);
        Error::refused(message)
            .at(self.store.url_of(KEY_FILES[0]))
            .remedy("put either back from a backup, and run `frostline repair`")
    }
}
