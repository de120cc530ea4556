//! Reads a document in order to replace it, whatever state it is in.

use std::time::Duration;

use super::Archive;
use super::bucket::MAX_METADATA_LEN;
use crate::base::{ErrorKind, IfPresent, Result};
use crate::format::{Document, document};
use crate::store::{Condition, Version};

/// Enough for every broker of a large cluster to write one document at the same moment.
const MAX_CONFLICTS: u32 = 60;

/// What the store has under a key, for a caller that may replace it.
#[derive(Clone, Debug)]
pub enum ObjectState<T> {
    Absent,
    Damaged(Version),
    Sound(T, Version),
}

impl<T> ObjectState<T> {
    /// The contents, if the object exists and is undamaged.
    pub fn sound(&self) -> Option<&T> {
        if let Self::Sound(contents, _) = self { Some(contents) } else { None }
    }

    /// The condition for a write that succeeds only if the object is still in this state.
    pub fn condition(&self) -> Condition {
        match self {
            Self::Absent => Condition::Absent,
            Self::Damaged(version) | Self::Sound(_, version) => {
                Condition::Unchanged(version.clone())
            }
        }
    }
}

impl Archive {
    /// Like `read`, but a damaged object is a result and not an error.
    pub async fn examine<T: Document>(&self, key: &str) -> Result<ObjectState<T>> {
        self.examine_with(key, document::decode).await
    }

    /// Like `examine`, for an object in any encoding.
    pub(super) async fn examine_with<T>(
        &self,
        key: &str,
        decode: impl FnOnce(&[u8]) -> Result<T>,
    ) -> Result<ObjectState<T>> {
        let Some((bytes, version)) = self.store.get(key, MAX_METADATA_LEN).await.if_present()?
        else {
            return Ok(ObjectState::Absent);
        };
        match decode(&bytes) {
            Ok(contents) => Ok(ObjectState::Sound(contents, version)),
            Err(error) if error.kind() == ErrorKind::Damaged => Ok(ObjectState::Damaged(version)),
            Err(error) => Err(self.error_at(key, error)),
        }
    }

    /// Replaces the document at `key` with what `edit` makes of it, and returns that. A damaged one
    /// counts as absent.
    pub(super) async fn update<T: Document + Clone + PartialEq>(
        &self,
        key: &str,
        edit: impl Fn(Option<T>) -> Result<T>,
    ) -> Result<T> {
        let mut failures = 0;
        loop {
            let stored = self.examine::<T>(key).await?;
            let edited = edit(stored.sound().cloned())?;
            if stored.sound() == Some(&edited) {
                return Ok(edited);
            }
            match self.write(key, &edited, stored.condition()).await {
                Err(error) if error.kind() == ErrorKind::Conflict && failures < MAX_CONFLICTS => {}
                written => return written.map(|_| edited),
            }
            failures += 1;
            tokio::time::sleep(self.system.backoff(failures, Duration::from_secs(1))).await;
        }
    }
}
