//! Setting up a key store, erasing a subject, and moving to another master key.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures::{StreamExt, TryStreamExt};

use super::keys::{Keys, PARALLEL_CALLS, ROOT};
use super::master::Key;
use super::shard::{Contents, Naming, Root, Shard, ShardId};
use crate::archive::Archive;
use crate::base::{Error, ErrorKind, IfPresent, Result, Timestamp};
use crate::store::Condition;

pub struct Erasure {
    pub subject_id: String,
    pub erased_at: Timestamp,
    /// False if the subject had no key yet, or was erased before.
    pub destroyed_key: bool,
}

impl Keys {
    pub fn url(&self) -> String {
        self.store.url_of("")
    }

    /// `None` if nothing has set the store up yet.
    pub async fn id(&self) -> Result<Option<String>> {
        Ok(self.find::<Root>(ROOT).await?.map(|root| root.contents.naming().store()))
    }

    /// Checks the store, sets it up if it is new, and returns its id.
    pub async fn prepare(&self) -> Result<String> {
        Ok(self.prepared().await?.store())
    }

    pub(super) async fn prepared(&self) -> Result<Arc<Naming>> {
        let prepare = || async {
            self.probe().await?;
            if self.find::<Root>(ROOT).await?.is_none() {
                self.create().await?;
            }
            Ok(Arc::new(self.read::<Root>(ROOT).await?.contents.naming()))
        };
        self.naming.get_or_try_init(prepare).await.cloned()
    }

    /// Fails unless the store honours conditional writes, and forgets what is overwritten.
    pub async fn probe(&self) -> Result<()> {
        Archive::new(self.store.clone(), self.system.clone(), 0).probe().await?;
        let key = format!("=probe-{}", self.system.token());
        let first = self.store.put(&key, vec!["old".into()], Condition::Always).await?;
        self.store.put(&key, vec!["new".into()], Condition::Always).await?;
        let kept = self.store.get_overwritten(&key, &first, 16).await.if_present();
        let _ = self.store.delete(&key).await;
        // A store that guards old versions has them too.
        if kept.as_ref().map_or_else(
            |error| error.kind() == ErrorKind::Refused,
            |old| old.as_deref() == Some(b"old"),
        ) {
            let message = "the store keeps old versions, so an erased key could be brought back; give \
                           shred.key_store a bucket that has never had versioning";
            return Err(Error::new(ErrorKind::Unsupported, message).at(self.store.url_of("")));
        }
        kept.map(drop)
    }

    /// Fails if the store's soft delete keeps what an erase overwrites, or may do so. It shows only
    /// once something has been deleted there, as by `probe`.
    pub async fn check_soft_delete(&self) -> Result<()> {
        if !self.store.keeps_deleted().await? {
            return Ok(());
        }
        let message = "the store has soft delete, so an erased key can be brought back; turn that off \
                       for the key store, and wait out the time for which it was set";
        Err(Error::refused(message).at(self.url()))
    }

    /// Every shard exists before the root does, so that a missing one is never taken for empty.
    async fn create(&self) -> Result<()> {
        let create = |id: ShardId| async move {
            match self.write(&id.name(), &Shard::default(), 0, Condition::Absent).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {
                    Ok(self.read::<Shard>(&id.name()).await?.contents.is_empty())
                }
                other => other.map(|_| true),
            }
        };
        let creations: Vec<_> = ShardId::all().map(create).collect();
        let empty: Vec<bool> =
            futures::stream::iter(creations).buffer_unordered(PARALLEL_CALLS).try_collect().await?;
        if empty.contains(&false) {
            // Either another process was quicker, or the root is lost and a new one would hide that.
            return Ok(());
        }
        match self.write(ROOT, &Root::new(Key::generate()?), 0, Condition::Absent).await {
            Err(error) if error.kind() == ErrorKind::Conflict => Ok(()),
            other => other.map(drop),
        }
    }

    /// Replaces the subject's keys by a mark, and then tells readers. Safe to repeat.
    pub async fn erase(&self, subject: &[u8]) -> Result<Erasure> {
        let (id, now) = (self.prepared().await?.subject(Some(subject)), self.system.now());
        let had_key = AtomicBool::new(false);
        let erase = |shard: &mut Shard| {
            had_key.fetch_or(
                shard.erased_at(id).is_none() && shard.entries(id).next().is_some(),
                Relaxed,
            );
            shard.erase(id, now);
        };
        let shard = &self.update(&id.shard().name(), None, false, erase).await?.contents;
        self.update(ROOT, None, false, |root: &mut Root| root.announce(id.shard(), shard.erasures))
            .await?;
        let erased_at = shard.erased_at(id).unwrap_or(now);
        Ok(Erasure { subject_id: id.to_string(), erased_at, destroyed_key: had_key.into_inner() })
    }

    /// Wraps every object under the current master key, and returns how many were not yet.
    pub async fn rotate(&self) -> Result<u64> {
        self.read::<Root>(ROOT).await?;
        self.probe().await?;
        let shards: Vec<_> = ShardId::all().map(|id| self.rewrap::<Shard>(id.name())).collect();
        let moved: Vec<u64> =
            futures::stream::iter(shards).buffer_unordered(PARALLEL_CALLS).try_collect().await?;
        Ok(moved.iter().sum::<u64>() + self.rewrap::<Root>(ROOT.into()).await?)
    }

    async fn rewrap<T: Contents>(&self, name: String) -> Result<u64> {
        let stored = Arc::new(self.read::<T>(&name).await?);
        let moves = stored.master != 0;
        self.update(&name, Some(stored), true, |_| ()).await.map(|_| moves.into())
    }
}
