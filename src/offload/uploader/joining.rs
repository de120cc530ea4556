//! Before a worker's first upload: which archive its replica belongs to, and where that starts.

use std::ops::ControlFlow;

use tokio::time::Instant;

use super::continuity::{self, Likeness};
use super::{FirstCopy, Rest, Uploader};
use crate::archive::{Change, Manifest, PartitionId, Shredding, Topic, TopicRegistration};
use crate::base::globs::TopicChoice;
use crate::base::{Error, Result, blocking, lock};
use crate::format::{Batch, Offset};
use crate::offload::plan::View;
use crate::shred::{self, SubjectSearch};

impl Uploader {
    /// Loads or creates the manifest. `Some` if that has to wait.
    pub(super) async fn join(&mut self) -> Result<Option<Rest>> {
        if self.is_unarchived_repartition_topic().await? {
            return blocking(|| self.replica.decline()).map(|()| Some(Rest::ForGood));
        }
        let context = self.context.clone();
        let _slot = context.slots.acquire().await;
        if self.topic.is_none() {
            let Some(continues_stand_in) = self.continues_archive().await? else {
                return self.wait_for_likeness().map(Some);
            };
            self.register(false, continues_stand_in).await?;
            lock(&self.context.progress).partitions += 1;
        }
        let view = self.replica.view();
        let snapshot = match self.partition.find_snapshot().await? {
            Some(snapshot) => snapshot,
            None if context.settings.only_gaps => return Ok(Some(Rest::ForGood)),
            None if view.is_blank() || (view.remote_from.is_some() && !view.settled) => {
                return Ok(Some(Rest::UntilChanged));
            }
            None => {
                self.partition
                    .create(blocking(|| self.replica.log_start(&view))?, &self.name)
                    .await?
            }
        };
        blocking(|| self.replica.learn(&snapshot.manifest))?;
        self.read_at = Instant::now();
        if snapshot.manifest.revision == 1 {
            self.may_commit_at = self.read_at + self.context.settings.commit_interval;
        }
        self.warn_if_rule_is_awaited(&snapshot.manifest);
        self.first_copy = FirstCopy::begin(&snapshot.manifest);
        self.snapshot = Some(snapshot);
        Ok(None)
    }

    /// Its name is only a guess at what a topic is, so an archive that exists goes on.
    async fn is_unarchived_repartition_topic(&self) -> Result<bool> {
        let topic = &self.replica.id.topic;
        if self.context.settings.topics.choice(topic) != TopicChoice::Repartition {
            return Ok(false);
        }
        let archived = !self.context.archive.find_topics(topic).await?.is_empty();
        lock(&self.context.repartition_topics).insert(topic.clone());
        Ok(!archived)
    }

    /// Whether this log continues the name's current archive although only one of the two has a
    /// topic id. `None` if that is not known yet.
    async fn continues_archive(&mut self) -> Result<Option<bool>> {
        let (archive, id) = (&self.context.archive, &self.replica.id);
        let topics = archive.topics_named(&id.topic).await?;
        let is_known = topics.iter().any(|topic| topic.id == id.topic_id);
        let lost_id = id.topic_id.is_stand_in();
        let needs_comparing =
            |topic: &&Topic| lost_id || (topic.id.is_stand_in() && topic.broker_id.is_none());
        let Some(archived) = topics.first().filter(needs_comparing).filter(|_| !is_known) else {
            return Ok(Some(false));
        };
        let verdict = continuity::continues(archive, &self.replica, archived).await?;
        match verdict {
            Some(true) if lost_id => {
                tracing::warn!(partition = %id, "this directory has no topic id, but holds the archived topic's records; its archive continues");
                self.partition =
                    archive.partition(PartitionId { topic_id: archived.id, ..id.clone() });
            }
            Some(true) => {
                tracing::info!(partition = %id, topic_id = %id.topic_id, "the topic has been given an id; its archive continues")
            }
            Some(false) if lost_id => {
                tracing::warn!(partition = %id, "this directory has no topic id, and other records than the archived topic; it is read as {}.{}", id.topic, id.topic_id)
            }
            Some(false) => {
                tracing::warn!(partition = %id, "another topic has taken the name; the earlier one is now read as {}.{}", id.topic, archived.id)
            }
            None => {}
        }
        Ok(verdict)
    }

    fn wait_for_likeness(&self) -> Result<Rest> {
        let view = self.replica.view();
        if view.settled && view.known.high_watermark > view.first_offset() {
            let error = Error::unavailable(
                "only one of this log and its name's archive has a topic id, and nothing shows yet whether they are one topic",
            );
            return Err(error
                .remedy("its records stay pinned until a replica of an archived partition does"));
        }
        Ok(Rest::For(self.poll_interval()))
    }

    async fn register(&mut self, found_subject: bool, continues_stand_in: bool) -> Result<()> {
        let id = &self.replica.id;
        let shredding = match self.context.shredding(&id.topic)? {
            Some((keys, rule)) => {
                Some(Shredding { by: rule.by.to_string(), keys: keys.prepare().await? })
            }
            None => None,
        };
        let choice = shred::ShredChoice::of(&id.topic, &self.context.settings.shredding)?;
        let registration = TopicRegistration {
            partition: if id.topic_id.is_stand_in() { &self.partition.id } else { id }.clone(),
            cluster_id: blocking(|| self.replica.log_dir.cluster_id())?,
            created_at: self.replica.created_at,
            live: self.replica.view().live,
            shredding,
            shredding_is_sure: found_subject || choice == shred::ShredChoice::Clear,
            continues_stand_in,
        };
        let topic = self.context.archive.register(&registration).await?;
        let archived_as = PartitionId { topic_id: topic.id, ..id.clone() };
        lock(&self.replica.archived_as).clone_from(&archived_as);
        self.partition = self.context.archive.partition(archived_as);
        self.topic = Some(topic);
        Ok(())
    }

    /// A mistyped `shred_by` would seal every record under the key that no erase destroys. So a new
    /// topic waits until one has the subject. `Some` for as long as it does.
    pub(super) async fn await_subject(&mut self, view: &View) -> Result<Option<Rest>> {
        let awaits = self.topic.as_ref().is_some_and(|topic| topic.awaits_subject);
        let Some((_, rule)) = self.context.shredding(&self.replica.id.topic)?.filter(|_| awaits)
        else {
            return Ok(None);
        };
        let search =
            self.subject_search.get_or_insert_with(|| (Offset::ZERO, SubjectSearch::new(rule.by)));
        // One file at a time, so that a stop need not wait for all of them.
        let ends = view.offers.iter().map(|offer| offer.committed_to).filter(|&end| end > search.0);
        let mut found = false;
        if let Some(end) = ends.min().filter(|_| view.settled) {
            let visit = |_: &_, batch: &_| {
                if search.1.finds_in(batch) {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            };
            found = blocking(|| self.replica.scan(search.0..end, visit))?.is_some();
            if !found {
                search.0 = end;
                return Ok(Some(Rest::None));
            }
        }
        let Some(failure) = search.1.failure().map(Some).or(found.then_some(None)) else {
            return Ok(Some(Rest::UntilChanged));
        };
        // Another partition may have had the subject.
        self.register(found, false).await?;
        match failure.filter(|_| self.topic.as_ref().is_some_and(|topic| topic.awaits_subject)) {
            Some(error) => Err(error),
            None => Ok(None),
        }
    }

    /// A replica that is being added fetches the whole batch that its leader's log starts in, and
    /// only then learns the start. What DeleteRecords removed there must not begin the archive.
    pub(super) fn late_log_start(
        &self,
        view: &View,
        manifest: &Manifest,
    ) -> Result<Option<Change>> {
        let start = manifest.start_offset;
        if !manifest.offsets().is_empty()
            || manifest.epochs.end().is_some()
            || view.log_start <= start
        {
            return Ok(None);
        }
        let end_of = |_: &_, batch: &Batch| ControlFlow::Break(batch.header.next_offset());
        let first_batch_end = blocking(|| self.replica.scan(start..start + 1, end_of))?;
        Ok((first_batch_end > Some(view.log_start))
            .then_some(Change::Trim { before: view.log_start }))
    }

    /// Without topic ids, only the records show that a topic was deleted and created again.
    pub(super) async fn recreation(
        &mut self,
        view: &View,
        manifest: &Manifest,
    ) -> Result<Option<Change>> {
        let files = || view.offers.iter().filter(|offer| offer.live.is_some()).map(|it| it.key);
        let has_records = view.settled && view.known.high_watermark > view.first_offset();
        if !self.replica.id.topic_id.is_stand_in() || !has_records {
            return Ok(None);
        }
        let is_same_log = files().any(|file| Some(file) == self.compared);
        let shares_offsets = view.first_offset() < manifest.next_offset;
        let likeness = match shares_offsets && !is_same_log {
            true => {
                continuity::compare_shared(&self.replica, view, &self.partition, manifest).await?
            }
            false => Likeness::Same,
        };
        if likeness != Likeness::OtherRecords {
            self.compared = files().next_back();
            return Ok(None);
        }
        let lineage = view.known.history.clone();
        Ok(Some(Change::Restart {
            lineage,
            examined: manifest.revision,
            start: view.first_offset(),
        }))
    }
}
