//! What an uploader settles before it uploads: which archive its replica belongs to, and where that
//! archive starts.

use std::ops::ControlFlow;

use tokio::time::Instant;

use super::continuity::{self, RecordComparison};
use super::{AfterRound, FirstCopy, Uploader};
use crate::archive::{
    Change, Manifest, ManifestEntry, PartitionId, Shredding, Topic, TopicRegistration,
};
use crate::base::globs::TopicChoice;
use crate::base::{Error, Result, blocking, lock};
use crate::format::{Batch, Offset};
use crate::offload::plan::View;
use crate::shred::{self, SubjectSearch};

/// The search of a replica's records for one that has a subject.
pub(super) struct SubjectScan {
    searched_to: Offset,
    search: SubjectSearch,
}

impl Uploader {
    /// Registers the topic, and loads or creates the manifest. Returns `None` on success, and
    /// `Some` if the round must end without a manifest.
    pub(super) async fn join(&mut self) -> Result<Option<AfterRound>> {
        if self.is_unarchived_repartition_topic().await? {
            return blocking(|| self.replica.decline()).map(|()| Some(AfterRound::Exit));
        }
        let context = self.context.clone();
        let _permit = context.upload_permits.acquire().await;
        if self.topic.is_none() {
            let Some(continues_stand_in) = self.continues_archive().await? else {
                return self.wait_for_comparison().map(Some);
            };
            self.register(false, continues_stand_in).await?;
            lock(&self.context.progress).partitions += 1;
        }
        let view = self.replica.view();
        let versioned = match self.partition.find_versioned_manifest().await? {
            Some(versioned) => versioned,
            None if context.settings.only_gaps => return Ok(Some(AfterRound::Exit)),
            None if view.is_blank() || (view.remote_from.is_some() && !view.is_current) => {
                return Ok(Some(AfterRound::WaitForChange));
            }
            None => {
                self.partition
                    .create(blocking(|| self.replica.new_archive_start(&view))?, &self.writer_name)
                    .await?
            }
        };
        versioned.manifest.check_not_fenced(self.id_on_brokers())?;
        blocking(|| self.replica.set_manifest(&versioned.manifest))?;
        let last_upload = match versioned.manifest.entries.last() {
            Some(ManifestEntry::Segment(last)) => Some(last.uploaded_at),
            _ => None,
        };
        if let Some(time) = last_upload.or(self.topic.as_ref().map(|topic| topic.created_at)) {
            self.replica.note_pending_since(time);
        }
        self.read_at = Instant::now();
        if versioned.manifest.revision == 1 {
            self.note_commit(true);
        }
        self.warn_if_rule_is_awaited(&versioned.manifest);
        self.first_copy = FirstCopy::begin(&versioned.manifest);
        self.versioned = Some(versioned);
        Ok(None)
    }

    /// Whether the topic is named like a repartition topic and has no archive. The name is only a
    /// guess, so a topic that already has an archive continues to be archived.
    async fn is_unarchived_repartition_topic(&self) -> Result<bool> {
        let topic = &self.replica.id().topic;
        if self.context.settings.topics.choice(topic) != TopicChoice::Repartition {
            return Ok(false);
        }
        let archived = !self.context.archive.find_topics(topic).await?.is_empty();
        lock(&self.context.repartition_topics).insert(topic.clone());
        Ok(!archived)
    }

    /// Whether this log continues the current archive of its topic name, although only one of the
    /// two has a topic id. `None` if that is not known yet.
    async fn continues_archive(&mut self) -> Result<Option<bool>> {
        let archive = &self.context.archive;
        let id = self.replica.id();
        let topics = archive.topics_named(&id.topic).await?;
        let is_known = topics.iter().any(|topic| topic.id == id.topic_id);
        let lost_id = id.topic_id.is_stand_in();
        let needs_comparing =
            |topic: &&Topic| lost_id || (topic.id.is_stand_in() && topic.broker_id.is_none());
        let Some(archived) = topics.first().filter(needs_comparing).filter(|_| !is_known) else {
            return Ok(Some(false));
        };
        let verdict = continuity::continues(archive, &*self.replica, archived).await?;
        match verdict {
            Some(true) if lost_id => {
                tracing::warn!(partition = %id, "this directory has no topic id, but holds the archived topic's records; its archive continues");
                self.partition = archive
                    .partition(PartitionId { topic_id: archived.id_on_brokers(), ..id.clone() });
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

    /// Waits while `continues_archive` cannot decide. That is an error if committed records are
    /// held up.
    fn wait_for_comparison(&self) -> Result<AfterRound> {
        let view = self.replica.view();
        if view.is_current && view.committed.high_watermark > view.first_offset() {
            let error = Error::unavailable(
                "only one of this log and its name's archive has a topic id, and nothing shows yet whether they are one topic",
            );
            return Err(error
                .remedy("its records stay pinned until a replica of a partition that has an archive shows that"));
        }
        Ok(AfterRound::WaitAtMost(self.poll_interval()))
    }

    /// Registers the partition in `topic.json`, and switches to the topic id that it is archived
    /// under.
    async fn register(&mut self, found_subject: bool, continues_stand_in: bool) -> Result<()> {
        let id = self.replica.id();
        let shredding = match self.context.shredding(&id.topic)? {
            Some((keys, rule)) => {
                Some(Shredding { by: rule.by.to_string(), keys: keys.prepare().await? })
            }
            None => None,
        };
        let choice = shred::ShredChoice::of(&id.topic, &self.context.settings.shredding)?;
        let topic_id = match &self.topic {
            _ if !id.topic_id.is_stand_in() => id.topic_id,
            Some(topic) => topic.id_on_brokers(),
            None => self.partition.id.topic_id,
        };
        let registration = TopicRegistration {
            partition: PartitionId { topic_id, ..id.clone() },
            cluster_id: blocking(|| self.replica.cluster_id())?,
            created_at: self.replica.shared().created_at,
            live: self.replica.view().is_live,
            shredding,
            shredding_is_sure: found_subject || choice == shred::ShredChoice::Clear,
            continues_stand_in,
        };
        let topic = self.context.archive.register(&registration).await?;
        let archived_as = PartitionId { topic_id: topic.id, ..id.clone() };
        lock(&self.replica.shared().archived_as).clone_from(&archived_as);
        self.partition = self.context.archive.partition(archived_as);
        self.topic = Some(topic);
        Ok(())
    }

    /// Holds back a new shredded topic until some record has a subject, and returns `Some`
    /// meanwhile. Otherwise a mistyped `shred_by` would seal every record under the key that no
    /// erase destroys.
    pub(super) async fn await_subject(&mut self, view: &View) -> Result<Option<AfterRound>> {
        let awaits = self.topic.as_ref().is_some_and(|topic| topic.awaits_subject);
        let Some((_, rule)) = self.context.shredding(&self.replica.id().topic)?.filter(|_| awaits)
        else {
            return Ok(None);
        };
        let SubjectScan { searched_to, search } = self.subject_scan.get_or_insert_with(|| {
            SubjectScan { searched_to: Offset::ZERO, search: SubjectSearch::new(rule.by) }
        });
        // One file at a time, so that a stop need not wait for all of them.
        let ends = view
            .segments
            .iter()
            .map(|source| source.committed_to)
            .filter(|&end| end > *searched_to);
        let mut found = false;
        if let Some(end) = ends.min().filter(|_| view.is_current) {
            let find_subject = |_: &_, batch: &_| {
                if search.finds_subject_in(batch) {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            };
            found = self.replica.scan(*searched_to..end, find_subject).await?.is_some();
            if !found {
                *searched_to = end;
                return Ok(Some(AfterRound::Continue));
            }
        }
        let failure = search.failure();
        if failure.is_none() && !found {
            return Ok(Some(AfterRound::WaitForChange));
        }
        // Register even if nothing was found, to learn whether another partition has had a subject.
        self.register(found, false).await?;
        match failure.filter(|_| self.topic.as_ref().is_some_and(|topic| topic.awaits_subject)) {
            Some(error) => Err(error),
            None => Ok(None),
        }
    }

    /// Trims an archive that is still empty, if the log start has turned out to be inside its first
    /// batch.
    ///
    /// A new replica fetches the whole batch that its leader's log starts in, and only then learns
    /// the log start. The records that DeleteRecords removed from that batch must not be archived.
    pub(super) async fn trim_to_log_start(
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
        let first_batch_end = self.replica.scan(start..start + 1, end_of).await?;
        Ok((first_batch_end > Some(view.log_start))
            .then_some(Change::Trim { before: view.log_start }))
    }

    /// Restarts the archive if a topic without an id was deleted and created again, which only its
    /// records can show.
    pub(super) async fn restart_if_recreated(
        &mut self,
        view: &View,
        manifest: &Manifest,
    ) -> Result<Option<Change>> {
        let files = || view.segments.iter().filter(|source| source.is_live).map(|it| it.key);
        let has_records = view.is_current && view.committed.high_watermark > view.first_offset();
        if !self.replica.id().topic_id.is_stand_in() || !has_records {
            return Ok(None);
        }
        let is_same_log = files().any(|file| Some(file) == self.compared_file);
        let shares_offsets = view.first_offset() < manifest.next_offset;
        let comparison = match shares_offsets && !is_same_log {
            true => {
                continuity::compare_shared(&*self.replica, view, &self.partition, manifest).await?
            }
            false => RecordComparison::Same,
        };
        if comparison != RecordComparison::OtherRecords {
            self.compared_file = files().next_back();
            return Ok(None);
        }
        let lineage = view.committed.epochs.clone();
        Ok(Some(Change::Restart {
            lineage,
            examined: manifest.revision,
            start: view.first_offset(),
        }))
    }
}
