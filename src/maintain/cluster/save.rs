//! Saves the cluster's topics, ACLs and groups' offsets to the bucket. What cannot be read is unknown
//! and not absent, so it keeps its last saved value.

use std::time::Duration;

use super::ClusterMaintainer;
use crate::archive::cluster_metadata::{
    Acls, Contents, Groups, SaveOutcome, SavedConfigs, SavedTopic, Topics,
};
use crate::base::{Error, ErrorKind, Result, lock};

const THINNING_INTERVAL: Duration = Duration::from_secs(3600);

/// What one attempt did to one kind of metadata.
pub struct SaveReport {
    /// "topics", "acls" or "groups".
    pub kind: &'static str,
    pub outcome: SaveOutcome,
    /// Why all or part of it could not be read or saved.
    pub failure: Option<Error>,
}

impl SaveReport {
    pub fn log(&self) {
        let kind = self.kind;
        match &self.outcome {
            SaveOutcome::Unchanged => {}
            SaveOutcome::Written => tracing::debug!("saved the cluster's {kind}"),
            SaveOutcome::WrittenForNewCluster(kept) => {
                tracing::info!(%kept, "saved the new cluster's {kind}; the old cluster's are kept for good")
            }
            SaveOutcome::WrittenAfterLoss(kept) => {
                tracing::warn!(%kept, "at least half of the cluster's {kind} have gone; the version before is kept for good")
            }
        }
    }
}

/// One kind of metadata as the cluster has it now.
struct Current<T> {
    cluster_id: String,
    contents: T,
    /// Why part of it comes from the last saved version.
    failure: Option<Error>,
}

impl ClusterMaintainer {
    /// Saves each kind of metadata that has changed.
    pub async fn save_metadata(&self) -> [SaveReport; 3] {
        [
            self.save(async |saved| self.current_topics(saved).await).await,
            self.save(async |_| self.current_acls().await).await,
            self.save(async |saved| self.current_groups(saved).await).await,
        ]
    }

    async fn save<T: Contents + Clone + Default>(
        &self,
        read: impl AsyncFnOnce(T) -> Result<Current<T>>,
    ) -> SaveReport {
        let mut report =
            SaveReport { kind: T::NAME, outcome: SaveOutcome::Unchanged, failure: None };
        match self.try_save(read, &mut report).await {
            // Another maintainer has just saved it.
            Err(error) if error.kind() == ErrorKind::Conflict => {}
            Err(error) => report.failure = Some(error),
            Ok(()) => {}
        }
        if report.failure.is_none() {
            lock(&self.progress).saved_at.insert(T::NAME, self.archive.system.now());
        }
        report
    }

    async fn try_save<T: Contents + Clone + Default>(
        &self,
        read: impl AsyncFnOnce(T) -> Result<Current<T>>,
        report: &mut SaveReport,
    ) -> Result<()> {
        let archive = &self.archive;
        archive.require().await?;
        let newest = archive.newest_cluster_metadata::<T>().await?;
        let saved = newest.saved.as_ref().map(|saved| saved.contents.clone());
        let Current { cluster_id, contents, failure } = read(saved.unwrap_or_default()).await?;
        match archive.owner().await? {
            Some(owner) => {
                owner.check(&cluster_id, self.client.describe(None).await?.topic_ids())?
            }
            None => archive.check_saves_cluster(&newest, &cluster_id).await?,
        }
        report.failure = failure;
        if self.settings.dry_run {
            let is_same = newest.saved.is_some_and(|saved| saved.contents == contents);
            report.outcome = if is_same { SaveOutcome::Unchanged } else { SaveOutcome::Written };
            return Ok(());
        }
        archive.probe_once().await?;
        report.outcome = archive.save_cluster_metadata(newest, &cluster_id, contents).await?;

        let now = archive.system.now();
        let thinned_at = lock(&self.progress).thinned_at.get(T::NAME).copied();
        if report.outcome != SaveOutcome::Unchanged
            && thinned_at.is_none_or(|at| now.since(at) > THINNING_INTERVAL)
        {
            archive.thin_cluster_metadata::<T>().await?;
            lock(&self.progress).thinned_at.insert(T::NAME, now);
        }
        Ok(())
    }

    async fn current_topics(&self, mut saved: Topics) -> Result<Current<Topics>> {
        let cluster = self.client.describe(None).await?;
        let is_internal = |name| cluster.topic(name).is_some_and(|topic| topic.is_internal);
        let names =
            Vec::from_iter(cluster.topics.keys().filter(|name| !is_internal(name)).cloned());
        // Brokers' own settings can differ, so asking any broker would show changes that are none.
        let all_configs =
            self.client.topic_configs(cluster.brokers.first().copied(), &names).await?;
        let mut current =
            Current { cluster_id: cluster.id.clone(), contents: Topics::new(), failure: None };
        for (name, error) in self.client.hidden_topics(&cluster, saved.keys()).await? {
            current.failure = Some(error.at(&name));
            current.contents.extend(saved.remove_entry(&name));
        }
        for (name, configs) in all_configs {
            let before = saved.remove(&name);
            let topic = match &cluster.topics[&name] {
                Ok(topic) => topic,
                Err(error) => {
                    current.failure = Some(error.clone().at(&name));
                    current.contents.extend(before.map(|before| (name, before)));
                    continue;
                }
            };
            let configs = match configs {
                Ok(found) => Some(SavedConfigs { own: found.own, inherited: found.inherited }),
                Err(error) => {
                    current.failure = Some(error.at(&name));
                    before.filter(|before| before.topic_id == topic.id).and_then(|it| it.configs)
                }
            };
            let topic = SavedTopic {
                topic_id: topic.id,
                partitions: topic.partitions.len(),
                replication_factor: topic.replication_factor(),
                configs,
            };
            current.contents.insert(name, topic);
        }
        Ok(current)
    }

    async fn current_acls(&self) -> Result<Current<Acls>> {
        let cluster_id = self.client.describe(Some(&[])).await?.id;
        Ok(Current { cluster_id, contents: self.client.acls().await?, failure: None })
    }

    async fn current_groups(&self, saved: Groups) -> Result<Current<Groups>> {
        let cluster = self.client.describe(None).await?;
        let found = self.client.group_offsets(&cluster).await;
        let mut contents = if found.failure.is_some() { saved } else { Groups::new() };
        contents.extend(found.groups);
        contents.retain(|_, topics| !topics.is_empty());
        Ok(Current { cluster_id: cluster.id, contents, failure: found.failure })
    }
}
