//! Setting up a key store, erasing a subject, and moving to another master key.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures::{StreamExt, TryStreamExt};

use super::keys::{KeyStore, PARALLEL_CALLS, ROOT};
use super::shard::{IdGenerator, KeyStoreObject, Root, Shard, ShardId};
use crate::archive::Archive;
use crate::archive::Key;
use crate::base::{Error, ErrorKind, IfPresent, Result, Timestamp};
use crate::store::Condition;

/// The result of erasing one subject.
pub struct Erasure {
    pub subject_id: String,
    pub erased_at: Timestamp,
    /// False if the subject had no key yet, or was erased before.
    pub destroyed_key: bool,
}

impl KeyStore {
    pub fn url(&self) -> String {
        self.store.url_of("")
    }

    /// The key store's id. `None` if it has not been set up yet.
    pub async fn id(&self) -> Result<Option<String>> {
        Ok(self.find::<Root>(ROOT).await?.map(|root| root.contents.id_generator().store_id()))
    }

    /// Checks the store, sets it up if it is new, and returns its id.
    pub async fn prepare(&self) -> Result<String> {
        Ok(self.prepared_id_generator().await?.store_id())
    }

    pub(super) async fn prepared_id_generator(&self) -> Result<Arc<IdGenerator>> {
        let prepare = || async {
            self.probe().await?;
            if self.find::<Root>(ROOT).await?.is_none() {
                self.create().await?;
            }
            Ok(Arc::new(self.read::<Root>(ROOT).await?.contents.id_generator()))
        };
        self.id_generator.get_or_try_init(prepare).await.cloned()
    }

    /// Fails unless the store honours conditional writes and keeps no old versions of objects.
    pub async fn probe(&self) -> Result<()> {
        Archive::new(self.store.clone(), self.system.clone(), 0).probe().await?;
        let key = format!("=probe-{}", self.system.token());
        let first = self.store.put(&key, vec!["old".into()], Condition::Always).await?;
        self.store.put(&key, vec!["new".into()], Condition::Always).await?;
        let kept = self.store.get_overwritten(&key, &first, 16).await.if_present();
        let _ = self.store.delete(&key).await;
        // A store that denies access to an old version still keeps it.
        let keeps_old_versions = match &kept {
            Ok(old) => old.as_deref() == Some(b"old"),
            Err(error) => error.kind() == ErrorKind::Refused,
        };
        if keeps_old_versions {
            let message = "the store keeps old versions, so an erased key could be brought back; give \
                           shred.key_store a bucket that has never had versioning";
            return Err(Error::new(ErrorKind::Unsupported, message).at(self.store.url_of("")));
        }
        kept.map(drop)
    }

    /// Fails if the store has soft delete, which may keep what an erase overwrites. Soft delete can
    /// be detected only after an object has been deleted there, as `probe` does.
    pub async fn check_soft_delete(&self) -> Result<()> {
        if !self.store.has_soft_deleted().await? {
            return Ok(());
        }
        let message = "the store has soft delete, so an erased key can be brought back; turn that off \
                       for the key store, and wait out the time for which it was set";
        Err(Error::refused(message).at(self.url()))
    }

    /// Creates every shard and then the root, so that a missing shard is always an error, and never
    /// an empty shard.
    async fn create(&self) -> Result<()> {
        let create = |id: ShardId| async move {
            match self.write(&id.object_name(), &Shard::default(), 0, Condition::Absent).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {
                    Ok(self.read::<Shard>(&id.object_name()).await?.contents.is_empty())
                }
                other => other.map(|_| true),
            }
        };
        let creations: Vec<_> = ShardId::all().map(create).collect();
        let empty: Vec<bool> =
            futures::stream::iter(creations).buffer_unordered(PARALLEL_CALLS).try_collect().await?;
        if empty.contains(&false) {
            // A shard is in use. Either another process has already set the store up, or the root
            // is lost, which a new root would hide.
            return Ok(());
        }
        match self.write(ROOT, &Root::new(Key::generate()?), 0, Condition::Absent).await {
            Err(error) if error.kind() == ErrorKind::Conflict => Ok(()),
            other => other.map(drop),
        }
    }

    /// Replaces the subject's keys by an erasure mark, and then updates the root so that readers
    /// reload the shard. Safe to repeat.
    pub async fn erase(&self, subject: &[u8]) -> Result<Erasure> {
        let id = self.prepared_id_generator().await?.subject_id(Some(subject));
        let now = self.system.now();
        let had_key = AtomicBool::new(false);
        let erase = |shard: &mut Shard| {
            had_key.fetch_or(
                shard.erased_at(id).is_none() && shard.entries(id).next().is_some(),
                Relaxed,
            );
            shard.erase(id, now);
        };
        let shard = &self.update(&id.shard().object_name(), None, false, erase).await?.contents;
        self.update(ROOT, None, false, |root: &mut Root| {
            root.record_erasures(id.shard(), shard.erasures)
        })
        .await?;
        let erased_at = shard.erased_at(id).unwrap_or(now);
        Ok(Erasure { subject_id: id.to_string(), erased_at, destroyed_key: had_key.into_inner() })
    }

    /// Wraps every object under the current master key. Returns how many were under a previous key.
    pub async fn rotate(&self) -> Result<u64> {
        self.read::<Root>(ROOT).await?;
        self.probe().await?;
        let shards: Vec<_> =
            ShardId::all().map(|id| self.rewrap::<Shard>(id.object_name())).collect();
        let rewrapped: Vec<u64> =
            futures::stream::iter(shards).buffer_unordered(PARALLEL_CALLS).try_collect().await?;
        Ok(rewrapped.iter().sum::<u64>() + self.rewrap::<Root>(ROOT.into()).await?)
    }

    /// Returns 1 if the object was under a previous master key, and otherwise 0.
    async fn rewrap<T: KeyStoreObject>(&self, name: String) -> Result<u64> {
        let stored = Arc::new(self.read::<T>(&name).await?);
        let was_under_old_key = stored.master_index != 0;
        self.update(&name, Some(stored), true, |_| ()).await.map(|_| was_under_old_key.into())
    }
}
