//! Finds the partitions in a broker's fetch response that the archive may have to answer: those
//! that are out of range, those whose records the broker may have compacted, and those that bypass it.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_response::PartitionData;

use super::bypass::ProbeVerdict;
use super::response::{EditedFetchResponse, PartitionSlot};
use super::{FetchHandler, FetchState};
use crate::archive::PartitionId;
use crate::base::{Result, TopicName};
use crate::format::{Offset, PartitionIndex, TopicId};
use crate::log::RecordBytes;
use crate::replay::{FetchedBatches, Isolation};
use crate::serve::proxy::live::{CachedArchive, FetchedTopic};
use crate::serve::proxy::upstream::offsets_in;
use crate::serve::tiered::{
    Bypass, HotCleaner, HotOffsets, PartitionFetch, PartitionResult, shows_cleaning,
};

/// How long the broker's offsets for a partition are reused.
const OFFSETS_MAX_AGE: Duration = Duration::from_millis(500);

/// A partition that the archive may have to answer. Its topic may be known by name alone or by id
/// alone.
struct Candidate {
    at: PartitionSlot,
    name: Option<TopicName>,
    id: TopicId,
    index: PartitionIndex,
    offset: Offset,
    max_bytes: u64,
    /// `None` if the broker's answer has no offsets: it is OFFSET_OUT_OF_RANGE, or in version 4.
    hot: Option<HotOffsets>,
    /// Whether the broker's records show signs of compaction.
    cleaned: bool,
    bypass: Option<Box<Bypass>>,
}

/// What to do with records that the broker has returned.
enum LiveRecords {
    /// Pass them on as they are.
    Serve,
    /// Ask the tier boundary first, since the reader could miss a tombstone. `cleaned` says that the
    /// records themselves show signs of compaction.
    CheckTombstones { cleaned: bool },
}

impl FetchHandler<'_> {
    /// Returns the partitions to ask the tier boundary about, and where each is in the response.
    /// Also lowers the log start offset of live partitions to the archive's start.
    pub(super) async fn partitions_for_archive(
        &mut self,
        version: i16,
        edited: &mut EditedFetchResponse,
    ) -> Result<(Vec<PartitionSlot>, Vec<PartitionFetch>)> {
        self.name_unknown_topics(edited).await?;
        let mut candidates = self.candidates(version, edited);
        candidates.extend(self.bypassing_candidates(edited).await?);
        let identified = self.identify_topics(candidates, edited).await?;
        self.with_offsets(identified, edited).await
    }

    /// Looks up the topics that the proxy does not know yet. A client may have had its metadata
    /// from another proxy, or in a version without ids.
    async fn name_unknown_topics(&mut self, edited: &EditedFetchResponse) -> Result<()> {
        let mut names = BTreeSet::new();
        let mut ids = BTreeSet::new();
        for answers in &edited.response.responses {
            let topic = FetchedTopic { name: &answers.topic, id: TopicId(answers.topic_id) };
            let may_need_archive = |it: &PartitionData| {
                it.error_code == 0 && (it.log_start_offset != 0 || self.proxy.has_bypass_rules())
            };
            if answers.partitions.iter().any(may_need_archive) && !self.proxy.knows_topic(topic) {
                match topic.name.parse::<TopicName>() {
                    Ok(name) => names.insert(name),
                    Err(_) => ids.insert(topic.id),
                };
            }
        }
        self.upstream.broker.refresh_topic_ids(names.clone()).await?;
        self.upstream.broker.find_topic_names(ids.clone()).await?;
        ids.extend(names.iter().filter_map(|name| self.upstream.broker.topics.ids.get(name)));
        for (&id, name) in
            ids.iter().filter_map(|id| self.upstream.broker.topics.names.get_key_value(id))
        {
            self.proxy.learn_topic(name.clone(), id);
        }
        Ok(())
    }

    fn candidates(&mut self, version: i16, edited: &mut EditedFetchResponse) -> Vec<Candidate> {
        let mut found = Vec::new();
        for (topic_at, answers) in edited.response.responses.iter_mut().enumerate() {
            let topic = FetchedTopic { name: &answers.topic, id: TopicId(answers.topic_id) };
            for (partition_at, answer) in answers.partitions.iter_mut().enumerate() {
                let index = PartitionIndex(answer.partition_index);
                let Some(asked) = self.state.session.asked.get(topic, index) else { continue };
                if self.state.bypasses.is_probed(topic, index) {
                    continue;
                }
                let offset = asked.offset;
                let (hot, cleaned) = if answer.error_code == ResponseError::OffsetOutOfRange.code()
                {
                    (None, false)
                } else if answer.error_code != 0
                    || answer.log_start_offset == 0
                    || answer.preferred_read_replica.0 >= 0
                {
                    self.state.streamable.set(topic, index, answer.log_start_offset == 0);
                    continue;
                } else {
                    let cached_archive = self.proxy.cached_archive(topic, index);
                    let records = &edited.records[topic_at][partition_at];
                    // Version 4 has no log start, so that is asked for if it matters.
                    let hot = (version >= 5).then(|| offsets_in(answer));
                    let live = self.inspect_live_records(
                        &cached_archive,
                        offset,
                        answer,
                        records,
                        edited.isolation,
                    );
                    self.state.streamable.set(
                        topic,
                        index,
                        version >= 5 && !cached_archive.needs_inspection(&self.state.reader),
                    );
                    if let Some(start) = cached_archive.start() {
                        answer.log_start_offset = answer.log_start_offset.min(start.0);
                    }
                    let LiveRecords::CheckTombstones { cleaned } = live else { continue };
                    (hot, cleaned)
                };
                found.push(Candidate {
                    at: PartitionSlot { topic: topic_at, partition: partition_at },
                    name: topic.name.parse().ok(),
                    id: topic.id,
                    index,
                    offset,
                    max_bytes: asked.max_bytes.max(0) as u64,
                    hot,
                    cleaned,
                    bypass: None,
                });
            }
        }
        found
    }

    /// The probed partitions that the broker's answers leave to the archive.
    async fn bypassing_candidates(
        &mut self,
        edited: &mut EditedFetchResponse,
    ) -> Result<Vec<Candidate>> {
        let FetchState { bypasses, session, .. } = self.state;
        let mut found = Vec::new();
        let mut unanswered = Vec::new();
        for (topic_at, answers) in edited.response.responses.iter_mut().enumerate() {
            let topic = FetchedTopic { name: &answers.topic, id: TopicId(answers.topic_id) };
            for (partition_at, answer) in answers.partitions.iter_mut().enumerate() {
                let at = PartitionSlot { topic: topic_at, partition: partition_at };
                let index = PartitionIndex(answer.partition_index);
                if !bypasses.is_probed(topic, index) {
                    continue;
                }
                let problems = &self.proxy.tiers.problems;
                match bypasses
                    .judge(topic, answer, edited.isolation, self.upstream, problems)
                    .await?
                {
                    ProbeVerdict::PassOn => {}
                    ProbeVerdict::Later => unanswered.push(at),
                    ProbeVerdict::Serve(bypass) => found.push(Candidate {
                        at,
                        name: topic.name.parse().ok(),
                        id: topic.id,
                        index,
                        offset: bypass.offsets.start,
                        max_bytes: session
                            .asked
                            .get(topic, index)
                            .map_or(0, |it| it.max_bytes.max(0))
                            as u64,
                        hot: Some(offsets_in(answer)),
                        cleaned: false,
                        bypass: Some(bypass),
                    }),
                }
            }
        }
        unanswered.into_iter().for_each(|at| edited.set(at, PartitionResult::Later));
        Ok(found)
    }

    fn inspect_live_records(
        &mut self,
        cached_archive: &CachedArchive,
        offset: Offset,
        answer: &PartitionData,
        records: &[RecordBytes],
        isolation: Isolation,
    ) -> LiveRecords {
        if matches!(cached_archive, CachedArchive::Excluded) {
            return LiveRecords::Serve;
        }
        let batches = FetchedBatches { records: records.to_vec(), ..FetchedBatches::default() }
            .whole_batches();
        if shows_cleaning(&batches, offset) {
            self.state.needs_full_fetch = true;
            return LiveRecords::CheckTombstones { cleaned: true };
        }
        let CachedArchive::Archive(id, manifest) = cached_archive else {
            return LiveRecords::Serve;
        };
        let reached = batches.last().map_or(offset, |last| last.header.next_offset());
        let cleaner = self.upstream.cleaners.get(&id.topic_id).map(|&(cleaner, _)| cleaner);
        if reached >= offsets_in(answer).end(isolation)
            || cleaner == Some(HotCleaner::KeepsTombstones)
        {
            self.state.reader.forget(id);
        }
        let Some(manifest) = manifest.as_ref().filter(|manifest| offset < manifest.next_offset)
        else {
            return LiveRecords::Serve;
        };
        // An empty answer may mean that the cleaner removed everything up to the end. And if the
        // maintainer compacts the archive too, a value from one tier could miss its tombstone in
        // the other.
        let compacted = manifest.broker_compacts || self.state.reader.is_replaying(id);
        self.state.needs_full_fetch |= compacted;
        let emptied = batches.is_empty() && offset < offsets_in(answer).end(isolation);
        if compacted && (emptied || manifest.cleaning.is_some()) {
            LiveRecords::CheckTombstones { cleaned: false }
        } else {
            LiveRecords::Serve
        }
    }

    /// Keeps the candidates that the filters choose and whose topic id is certain. Where the id is
    /// uncertain, the client gets no records and asks again.
    async fn identify_topics(
        &mut self,
        mut candidates: Vec<Candidate>,
        edited: &mut EditedFetchResponse,
    ) -> Result<Vec<(Candidate, PartitionId)>> {
        let topics = &self.proxy.settings.topics;
        candidates.retain(|it| it.name.as_ref().is_none_or(|name| topics.chooses(name)));
        let names: BTreeSet<_> = candidates.iter().filter_map(|it| it.name.clone()).collect();
        let ids_before: HashMap<_, _> = names
            .iter()
            .map(|name| (name.clone(), self.upstream.broker.topics.ids.get(name).copied()))
            .collect();
        self.upstream.broker.refresh_topic_ids(names).await?;
        let unnamed = candidates.iter().filter(|it| it.name.is_none()).map(|it| it.id);
        self.upstream.broker.find_topic_names(unnamed.collect::<BTreeSet<_>>()).await?;

        let known = &self.upstream.broker.topics;
        let mut identified = Vec::new();
        for candidate in candidates {
            let identity = match &candidate.name {
                // The broker's ACL check applies to this topic id only if the name had that id both
                // before and after the fetch.
                Some(name) => {
                    let id = known.ids.get(name).filter(|&&id| ids_before[name] == Some(id));
                    id.map(|&id| (name.clone(), id))
                }
                None => known.names.get(&candidate.id).map(|name| (name.clone(), candidate.id)),
            };
            let planned_for = candidate.bypass.as_ref().map(|it| it.history.partition.id.topic_id);
            match identity.filter(|(_, id)| planned_for.is_none_or(|planned| planned == *id)) {
                Some((topic, _)) if !topics.chooses(&topic) => {}
                Some((topic, topic_id)) => {
                    let id = PartitionId::new(topic, topic_id, candidate.index);
                    identified.push((candidate, id));
                }
                None => edited.set(candidate.at, PartitionResult::Later),
            }
        }
        Ok(identified)
    }

    /// Adds the broker's offsets, which an OFFSET_OUT_OF_RANGE answer lacks. For an offset past the
    /// broker's end, that error stands.
    async fn with_offsets(
        &mut self,
        identified: Vec<(Candidate, PartitionId)>,
        edited: &mut EditedFetchResponse,
    ) -> Result<(Vec<PartitionSlot>, Vec<PartitionFetch>)> {
        let is_current = |candidate: &Candidate, id| {
            self.upstream.bounds.get(id).is_some_and(|bounds| {
                candidate.offset < bounds.offsets.start
                    && bounds.asked_at.elapsed() < OFFSETS_MAX_AGE
            })
        };
        let stale = identified.iter().filter(|(it, id)| it.hot.is_none() && !is_current(it, id));
        let stale: Vec<_> = stale.map(|(_, id)| id.clone()).collect();
        let errors = self.upstream.refresh_bounds(&stale).await?;

        let mut slots = Vec::new();
        let mut wanted = Vec::new();
        for (Candidate { at, offset, max_bytes, hot, cleaned, bypass, .. }, id) in identified {
            let has_error =
                edited.response.responses[at.topic].partitions[at.partition].error_code != 0;
            let hot = match (hot, self.upstream.bounds.get(&id)) {
                (Some(hot), _) => hot,
                (_, Some(bounds)) if offset < bounds.offsets.start || !has_error => bounds.offsets,
                (_, Some(bounds)) if offset > bounds.log_end => continue,
                // The log has since grown to include the offset, or the broker did not report its
                // offsets.
                _ => {
                    let error = errors.get(&id).copied();
                    edited.set(at, error.map_or(PartitionResult::Later, PartitionResult::Failed));
                    continue;
                }
            };
            if hot.start > Offset::ZERO || bypass.is_some() {
                slots.push(at);
                wanted.push(PartitionFetch {
                    id,
                    offset,
                    max_bytes,
                    hot: Some(hot),
                    cleaned,
                    bypass,
                });
            }
        }
        Ok((slots, wanted))
    }
}
