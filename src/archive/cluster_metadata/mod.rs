//! The cluster's topics, ACLs and groups' offsets, as a maintainer last saved them.
//!
//! ```text
//! =cluster/topics.json                     the newest version
//! =cluster/topics/<time>.json              each version, thinned out as it ages
//! =cluster/topics/<time>-before-loss.json  a version whose successor lacked most of it; never deleted
//! ```
//!
//! `acls` and `groups` are stored in the same way.

mod contents;
mod thinning;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::contents::{Acls, Contents, Groups, SavedConfigs, SavedTopic, Topics};
use super::{Archive, ObjectState, other_cluster};
use crate::base::{IfPresent, Result, Timestamp};
use crate::format::{Document, FileKind};
use crate::store::Condition;

const DIRECTORY: &str = "=cluster";
const BEFORE_LOSS: &str = "-before-loss";

/// One version of one kind of metadata.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Saved<T> {
    pub cluster_id: String,
    /// Rises with each version, whatever the maintainers' clocks say.
    pub saved_at: Timestamp,
    /// `saved_at` of the last version whose successor lacked most of it.
    pub last_before_loss: Option<Timestamp>,
    pub contents: T,
}

impl<T: Serialize + DeserializeOwned> Document for Saved<T> {
    const KIND: FileKind = FileKind::CLUSTER;
}

/// The newest version, as it was before the cluster was asked for the next. So a maintainer that
/// stalls cannot replace a later version with an earlier state.
pub struct Newest<T> {
    pub saved: Option<Saved<T>>,
    condition: Condition,
    read_at: Timestamp,
}

/// What `save` did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SaveOutcome {
    Unchanged,
    Written,
    /// The new version lacks most of the one before it, which is kept for good at this URL.
    WrittenAfterLoss(String),
    /// The version before it is another cluster's, and is kept for good at this URL.
    WrittenForNewCluster(String),
}

fn newest_key<T: Contents>() -> String {
    format!("{DIRECTORY}/{}.json", T::NAME)
}

fn version_key<T: Contents>(saved_at: Timestamp, suffix: &str) -> String {
    format!("{DIRECTORY}/{}/{saved_at:013}{suffix}.json", T::NAME)
}

impl Archive {
    /// The newest version, in one request. `None` does not prove that none was saved.
    pub async fn cluster_metadata<T: Contents>(&self) -> Result<Option<Saved<T>>> {
        Ok(self.read(&newest_key::<T>()).await?.map(|(saved, _)| saved))
    }

    /// The last version that was saved by `time`, or else the newest. It writes nothing.
    pub async fn cluster_metadata_at<T: Contents>(
        &self,
        time: Option<Timestamp>,
    ) -> Result<Option<Saved<T>>> {
        let is_in_time = |saved_at: Timestamp| time.is_none_or(|time| saved_at <= time);
        if let ObjectState::Sound(newest, _) = self.examine::<Saved<T>>(&newest_key::<T>()).await?
            && is_in_time(newest.saved_at)
        {
            return Ok(Some(newest));
        }
        let mut versions = self.all_versions::<T>().await?;
        versions.retain(|&(saved_at, _)| is_in_time(saved_at));
        let Some(&(saved_at, suffix)) = versions.last() else { return Ok(None) };
        Ok(self.read(&version_key::<T>(saved_at, suffix)).await?.map(|(saved, _)| saved))
    }

    /// When any kind of metadata was last saved.
    pub async fn cluster_metadata_saved_at(&self) -> Result<Option<Timestamp>> {
        let (topics, acls, groups) = tokio::try_join!(
            self.all_versions::<Topics>(),
            self.all_versions::<Acls>(),
            self.all_versions::<Groups>()
        )?;
        Ok([topics, acls, groups].concat().into_iter().map(|(saved_at, _)| saved_at).max())
    }

    /// Whether a maintainer with a login has worked on this archive.
    pub async fn has_cluster_metadata(&self) -> Result<bool> {
        Ok(!self.store.list(DIRECTORY).await?.directories.is_empty())
    }

    /// The newest sound version, for a caller that will `save` the next.
    pub async fn newest_cluster_metadata<T: Contents>(&self) -> Result<Newest<T>> {
        let read_at = self.system.now();
        let found = self.examine::<Saved<T>>(&newest_key::<T>()).await?;
        let condition = found.condition();
        if let ObjectState::Sound(saved, _) = found {
            return Ok(Newest { saved: Some(saved), condition, read_at });
        }
        for saved_at in self.versions::<T>().await?.into_iter().rev() {
            let key = version_key::<T>(saved_at, "");
            if let ObjectState::Sound(saved, _) = self.examine::<Saved<T>>(&key).await? {
                // Put back, so that it is there again even if nothing has changed since.
                let version = self.write(&newest_key::<T>(), &saved, condition).await?;
                let condition = Condition::Unchanged(version);
                return Ok(Newest { saved: Some(saved), condition, read_at });
            }
        }
        Ok(Newest { saved: None, condition, read_at })
    }

    /// Writes `contents` as the version after `newest`, unless it is the same. Fails with
    /// `Conflict` if another maintainer has written one meanwhile.
    pub async fn save_cluster_metadata<T: Contents>(
        &self,
        newest: Newest<T>,
        cluster_id: &str,
        contents: T,
    ) -> Result<SaveOutcome> {
        let mut next = Saved {
            cluster_id: cluster_id.to_owned(),
            saved_at: newest.read_at,
            last_before_loss: None,
            contents,
        };
        let mut outcome = SaveOutcome::Written;
        if let Some(previous) = &newest.saved {
            if previous.cluster_id == cluster_id && previous.contents == next.contents {
                return Ok(SaveOutcome::Unchanged);
            }
            next.saved_at = next.saved_at.max(Timestamp(previous.saved_at.0.saturating_add(1)));
            next.last_before_loss = previous.last_before_loss;
            if previous.cluster_id != cluster_id || next.contents.lacks_most_of(&previous.contents)
            {
                let key = version_key::<T>(previous.saved_at, BEFORE_LOSS);
                self.write(&key, previous, Condition::Always).await?;
                next.last_before_loss = Some(previous.saved_at);
                outcome = match previous.cluster_id == cluster_id {
                    true => SaveOutcome::WrittenAfterLoss(self.store.url_of(&key)),
                    false => SaveOutcome::WrittenForNewCluster(self.store.url_of(&key)),
                };
            }
        }
        self.write(&version_key::<T>(next.saved_at, ""), &next, Condition::Always).await?;
        self.write(&newest_key::<T>(), &next, newest.condition).await?;
        Ok(outcome)
    }

    /// Fails unless the metadata of `cluster_id` may follow `newest`. This keeps a maintainer that
    /// was pointed at the wrong cluster from saving that one.
    pub async fn check_saves_cluster<T>(&self, newest: &Newest<T>, cluster_id: &str) -> Result<()> {
        let saved_id = newest.saved.as_ref().map(|saved| &saved.cluster_id);
        if saved_id.is_some_and(|id| id == cluster_id) {
            return Ok(());
        }
        let topics = self.topics().await?;
        let archived = Vec::from_iter(topics.found.iter().filter_map(|it| it.cluster_id.as_ref()));
        let other = match (archived.iter().find(|id| **id != cluster_id), saved_id) {
            (Some(other), _) => other,
            // The archive's topics overrule saved metadata, which may have been the mistake.
            (None, _) if !archived.is_empty() => return Ok(()),
            (None, Some(other)) => other,
            (None, None) => {
                return topics.unreadable.first().map_or(Ok(()), |it| Err(it.1.clone()));
            }
        };
        Err(other_cluster(other, cluster_id))
    }

    /// Deletes the old versions that need not be kept.
    pub async fn thin_cluster_metadata<T: Contents>(&self) -> Result<()> {
        let versions = self.versions::<T>().await?;
        for saved_at in thinning::surplus(&versions, self.system.now()) {
            self.store.delete(&version_key::<T>(saved_at, "")).await.if_present()?;
        }
        Ok(())
    }

    /// When each version was saved, in order. Those that are kept for good are left out.
    async fn versions<T: Contents>(&self) -> Result<Vec<Timestamp>> {
        let all = self.all_versions::<T>().await?.into_iter();
        Ok(all.filter(|(_, suffix)| suffix.is_empty()).map(|(saved_at, _)| saved_at).collect())
    }

    /// The time and the suffix in each version's name, in order.
    async fn all_versions<T: Contents>(&self) -> Result<Vec<(Timestamp, &'static str)>> {
        let objects = self.store.list(&format!("{DIRECTORY}/{}", T::NAME)).await?.objects;
        let versions = objects.iter().filter_map(|object| {
            let name = object.name.strip_suffix(".json")?;
            let suffix = if name.ends_with(BEFORE_LOSS) { BEFORE_LOSS } else { "" };
            Some((Timestamp(name.strip_suffix(suffix)?.parse().ok()?), suffix))
        });
        let mut versions = Vec::from_iter(versions);
        versions.sort();
        Ok(versions)
    }
}
