//! Works out what a restore will do, and finds whatever would stop it half-way.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use futures::StreamExt;

use super::groups::SavedPosition;
use super::progress::{CopyProgress, PROGRESS_GROUP};
use super::{Context, TargetTopic, acls};
use crate::archive::cluster_metadata::{Acls, Groups, Topics as SavedTopics};
use crate::archive::{Topic, no_such_topic};
use crate::base::globs::Globs;
use crate::base::words::{count, date, some_of};
use crate::base::{Error, Result, Timestamp, TopicName};
use crate::client::{Acl, ClusterDescription, GroupOffsets, TopicPartition};
use crate::format::{Offset, PartitionIndex};
use crate::restore::job::check_has_keys;
use crate::restore::sources::{SourceTopic, Sources};

const PARALLEL_CHECKS: usize = 8;

pub struct ClusterPlan {
    pub context: Context,
    pub(super) cluster: ClusterDescription,
    /// The offsets that are committed on the new cluster.
    pub(super) committed: Groups,
    pub topics: Vec<TargetTopic>,
    pub acls: Vec<Acl>,
    pub copies: Vec<PlannedCopy>,
    pub(super) positions: Vec<SavedPosition>,
    /// When the groups' offsets last changed on the old cluster, as far as was saved.
    pub groups_saved_at: Option<Timestamp>,
    pub notes: Vec<String>,
    /// Why the restore must not begin.
    pub refusals: Vec<Error>,
    /// An error for each topic of the archive that cannot be read. The others can be restored.
    pub errors: Vec<Error>,
}

/// One partition whose records are to be copied.
#[derive(Clone)]
pub struct PlannedCopy {
    /// Its topic's place in `ClusterPlan::topics`.
    pub(super) topic: usize,
    pub partition: TopicPartition,
    /// The archived offsets that remain.
    pub offsets: Range<Offset>,
    /// An estimate, by whole segments.
    pub bytes: u64,
    /// The topic is compacted, so records without a key stay out.
    pub needs_keys: bool,
}

impl ClusterPlan {
    pub async fn new(context: Context) -> Result<Self> {
        let mut plan = Self {
            cluster: context.client.describe(None).await?,
            context,
            committed: Groups::new(),
            topics: Vec::new(),
            acls: Vec::new(),
            copies: Vec::new(),
            positions: Vec::new(),
            groups_saved_at: None,
            notes: Vec::new(),
            refusals: Vec::new(),
            errors: Vec::new(),
        };
        let parts = plan.context.settings.parts;
        let metadata_time = plan.metadata_time().await?;
        let sources = plan.choose_sources(metadata_time).await?;
        plan.plan_topics(sources).await?;
        plan.find_positions(metadata_time).await?;
        if plan.refusals.is_empty() {
            plan.check_group_patterns()?;
        }
        if parts.acls {
            plan.plan_acls(metadata_time).await?;
        }
        if parts.records || parts.groups {
            plan.read_committed().await?;
        }
        if parts.records {
            plan.plan_copies().await;
            plan.check_time_range();
        }
        if parts.groups {
            plan.check_groups().await?;
        }
        Ok(plan)
    }

    /// A cluster that has adopted the archive may have saved its own metadata since. What it lacks is
    /// the old cluster's.
    async fn metadata_time(&self) -> Result<Option<Timestamp>> {
        let Context { archive, settings, .. } = &self.context;
        archive.require().await?;
        if settings.metadata_time.is_some() || settings.parts.records {
            return Ok(settings.metadata_time);
        }
        let owner =
            archive.owner().await?.filter(|owner| owner.has_any_of(self.cluster.topic_ids()));
        Ok(owner.map(|owner| owner.metadata_at.unwrap_or_default()))
    }

    async fn choose_sources(
        &mut self,
        metadata_time: Option<Timestamp>,
    ) -> Result<Vec<SourceTopic>> {
        let Context { archive, settings, .. } = &self.context;
        let saved = archive.cluster_metadata_at::<SavedTopics>(metadata_time).await?;
        match (&saved, settings.metadata_time) {
            (None, Some(time)) => {
                return Err(Error::refused(format_args!("no metadata was saved by {}", date(time))));
            }
            (None, None) => self.notes.push(
                "No maintainer has saved this cluster's metadata, so configs, ACLs and groups are unknown.".into(),
            ),
            _ => {}
        }
        let archived = archive.topics().await?;
        let Sources { mut topics, mut deleted } =
            Sources::of(saved.as_ref(), &archived.found, settings.metadata_time.is_none());
        let globs = Globs::try_from(settings.topics.clone())?;
        let is_chosen = |name: &TopicName| globs.is_empty() || globs.matches(name.as_str());
        let is_named = |it: &mut SourceTopic| settings.topics.contains(&it.name.to_string());
        topics.extend(deleted.extract_if(.., is_named));
        // Its records are unknown, and not absent.
        topics.retain(|it| {
            is_chosen(&it.name) && archived.unreadable.iter().all(|(name, _)| *name != it.name)
        });
        deleted.retain(|topic| is_chosen(&topic.name));
        let unreadable = archived.unreadable.into_iter().filter(|(name, _)| is_chosen(name));
        self.errors.extend(unreadable.map(|(_, error)| error));

        for pattern in settings.topics.iter().filter(|_| self.errors.is_empty()) {
            if topics.iter().all(|it| !globs.matching(it.name.as_str()).contains(&pattern.as_str()))
            {
                let earlier: Topic =
                    archive.topic(pattern).await?.ok_or_else(|| no_such_topic(pattern))?;
                topics.push(SourceTopic {
                    name: earlier.name.clone(),
                    archived: Some(earlier),
                    saved: None,
                });
            }
        }
        if !deleted.is_empty() {
            let names = Vec::from_iter(deleted.iter().map(|topic| topic.name.as_str()));
            let earlier = saved.and_then(|saved| saved.last_before_loss).map(|time| {
                format!(" For the cluster as it was before most of its topics went, give --metadata-time {time}.")
            });
            self.notes.push(format!(
                "Left out {} that the cluster had deleted, unless --topic names them: {}.{}",
                count(deleted.len() as u64, "topic"),
                some_of(&names),
                earlier.unwrap_or_default()
            ));
        }
        Ok(topics)
    }

    async fn plan_topics(&mut self, sources: Vec<SourceTopic>) -> Result<()> {
        let context = &self.context;
        let settings = &context.settings;
        let mut unused = BTreeSet::from_iter(0..settings.renames.len());
        let mut names = BTreeSet::new();
        let mut plans = Vec::new();
        for source in sources {
            let public_name =
                source.archived.as_ref().filter(|_| source.saved.is_none()).map(Topic::public_name);
            let public_name = public_name.unwrap_or_else(|| source.name.to_string());
            let renamed = settings
                .renames
                .iter()
                .enumerate()
                .find_map(|(nth, it)| Some((nth, it.apply(&public_name)?)));
            let name = match renamed {
                Some((nth, name)) => {
                    unused.remove(&nth);
                    name?
                }
                None => source.name.clone(),
            };
            if !names.insert(name.clone()) {
                return Err(Error::usage(format_args!(
                    "two topics would be named {name}; see --rename"
                )));
            }
            let cluster = &self.cluster;
            if settings.parts.topics || cluster.topics.contains_key(&name) {
                plans.push(async move {
                    context
                        .plan_topic(cluster, source, name.clone())
                        .await
                        .map_err(|it| it.at(name))
                });
            } else if settings.parts.records || settings.parts.groups {
                let error = Error::refused("the cluster has no such topic").at(name);
                self.refusals
                    .push(error.remedy("add `topics` to --only, or leave it out with --topic"));
            }
        }
        if let Some(&nth) = unused.first() {
            return Err(Error::usage(format_args!(
                "--rename: no chosen topic matches {:?}",
                settings.renames[nth].from
            )));
        }
        for planned in
            futures::stream::iter(plans).buffered(PARALLEL_CHECKS).collect::<Vec<_>>().await
        {
            match planned {
                Ok(topic) => self.topics.push(topic),
                Err(error) => self.refusals.push(error),
            }
        }
        Ok(())
    }

    async fn plan_acls(&mut self, metadata_time: Option<Timestamp>) -> Result<()> {
        let Context { archive, client, settings, .. } = &self.context;
        let Some(saved) = archive.cluster_metadata_at::<Acls>(metadata_time).await? else {
            self.notes
                .push("No ACLs were saved. If the old cluster had any, create them now.".into());
            return Ok(());
        };
        let names = self.topics.iter().map(|it| (it.source.name.as_str(), it.name.as_str()));
        let groups =
            Vec::from_iter(BTreeSet::from_iter(self.positions.iter().map(|it| it.group.as_str())));
        let groups = (!settings.topics.is_empty()).then_some(&groups[..]);
        self.acls.extend(acls::choose(&saved.contents, &Vec::from_iter(names), groups));
        if !self.acls.is_empty() && !client.has_authorizer().await? {
            self.refusals.push(
                Error::refused("the old cluster had ACLs, and this one has no authorizer, so anyone could read the topics")
                    .remedy("set authorizer.class.name, or leave `acls` out of --only"),
            );
        }
        Ok(())
    }

    pub async fn create_acls(&self) -> Result<()> {
        let client = &self.context.client;
        client.persist(|| client.create_acls(&self.acls)).await
    }

    pub(super) async fn read_committed(&mut self) -> Result<()> {
        let client = &self.context.client;
        let read = || async {
            let GroupOffsets { groups, failure } =
                client.group_offsets(&client.describe(None).await?).await;
            failure.map_or(Ok(groups), Err)
        };
        self.committed = client.persist(read).await?;
        Ok(())
    }

    /// How far an earlier run has copied this partition.
    pub(super) fn progress(
        &self,
        topic: &TargetTopic,
        index: PartitionIndex,
    ) -> Result<Option<CopyProgress>> {
        let positions =
            self.committed.get(PROGRESS_GROUP).and_then(|topics| topics.get(&topic.name));
        let Some(position) = positions.and_then(|it| it.partitions.get(&index)) else {
            return Ok(None);
        };
        let progress = CopyProgress::decode(position)?;
        Ok(Some(progress).filter(|progress| Some(progress.target) == topic.id))
    }

    async fn plan_copies(&mut self) {
        let mut planned = Vec::new();
        for (nth, topic) in self.topics.iter().enumerate() {
            let checks =
                Vec::from_iter(topic.source.indexes().map(|index| self.plan_copy(nth, index)));
            let checks =
                futures::stream::iter(checks).buffered(PARALLEL_CHECKS).collect::<Vec<_>>().await;
            // The partitions of a topic tend to be refused for one reason.
            planned.push(checks.into_iter().collect::<Result<Vec<_>>>());
        }
        for copies in planned {
            match copies {
                Ok(copies) => self.copies.extend(copies.into_iter().flatten()),
                Err(error) => self.refusals.push(error),
            }
        }
    }

    /// Shows how the times were read, and refuses a range without a record as a likely typo.
    fn check_time_range(&mut self) {
        let range = match (self.context.settings.from_time, self.context.settings.to_time) {
            (None, None) => return,
            (Some(from), None) => format!("from {} on", date(from)),
            (None, Some(to)) => format!("before {}", date(to)),
            (Some(from), Some(to)) => format!("from {} to {}", date(from), date(to)),
        };
        let is_empty = |copy: &PlannedCopy| {
            let progress = self.progress(&self.topics[copy.topic], copy.partition.1);
            copy.offsets.is_empty() && matches!(progress, Ok(None))
        };
        if self.refusals.is_empty() && self.copies.iter().all(is_empty) {
            let error = Error::refused(format_args!("the chosen topics have no record {range}"));
            self.refusals.push(error.remedy("check the times, or leave `records` out of --only"));
        } else {
            self.notes.push(format!("The records {range} are chosen."));
        }
    }

    /// `None` if the archive has nothing of the partition.
    async fn plan_copy(&self, nth: usize, index: PartitionIndex) -> Result<Option<PlannedCopy>> {
        let context = &self.context;
        let topic = &self.topics[nth];
        let partition = (topic.name.clone(), index);
        let at = |error: Error| error.at(format_args!("{}-{index}", topic.name));
        let Some(source) = context.source_records(topic, index).await? else { return Ok(None) };
        topic
            .source
            .archived
            .iter()
            .try_for_each(|it| check_has_keys(it, context.keys.as_ref()))?;
        if topic.keeps_offsets() {
            let error =
                Error::refused("it is the topic that the archive belongs to").at(&topic.name);
            return Err(error.remedy("use --rename, or after an adoption --only groups"));
        }
        let progress = self.progress(topic, index).map_err(at)?;
        let mut offsets = context.chosen_offsets(&source.history).await?;
        match &progress {
            Some(progress) => {
                progress
                    .check_continues(&source.history, context.settings.from_time)
                    .map_err(at)?;
                offsets.end = offsets.end.min(progress.closed_at.unwrap_or(Offset::MAX));
                offsets.start = progress.reached.source.max(offsets.start).min(offsets.end);
            }
            None if topic.id.is_some() => {
                context.empty_at(&partition).await.map(drop).map_err(at)?
            }
            None => {}
        }
        source.history.check_complete(&offsets)?;
        let bytes = context.check_limits(topic, &source, &offsets).await?;
        Ok(Some(PlannedCopy {
            topic: nth,
            partition,
            offsets,
            bytes,
            needs_keys: source.needs_keys,
        }))
    }

    /// Copies the partitions, several at a time. `on_offsets` is told of each step through the
    /// archived offsets.
    pub fn copy_records(
        self: &Arc<Self>,
        on_offsets: impl Fn(u64) + Clone + Send + Sync + 'static,
    ) -> impl futures::Stream<Item = Result<super::CopiedPartition>> + Send {
        let tasks = futures::stream::iter(self.copies.clone()).map(move |planned| {
            let plan = self.clone();
            let on_offsets = on_offsets.clone();
            tokio::spawn(async move { plan.copy(&planned, &on_offsets).await })
        });
        tasks.buffer_unordered(super::copy::PARALLEL_COPIES).map(|joined| joined?)
    }
}
