//! Finds the partitions in a broker's fetch response that the archive may have to answer: those
//! that are out of range, and those whose records the broker's cleaner has been over.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_response::PartitionData;

use super::FetchHandler;
use super::response::{EditedFetchResponse, Place};
use crate::archive::PartitionId;
use crate::base::{Result, TopicName};
use crate::format::{Offset, PartitionIndex, TopicId};
use crate::log::RecordBytes;
use crate::replay::{FetchedBatches, Isolation};
use crate::serve::proxy::live::{Behind, FetchedTopic};
use crate::serve::proxy::upstream::offsets_in;
use crate::serve::tiered::{Cleaner, HotOffsets, PartitionResult, Wanted, shows_cleaning};

const BOUNDS_AGE: Duration = Duration::from_millis(500);

/// Its topic may still be known by name or by id alone.
struct Candidate {
    at: Place,
    name: Option<TopicName>,
    id: TopicId,
    index: PartitionIndex,
    offset: Offset,
    max_bytes: u64,
    /// `None` if the broker called the offset out of range.
    hot: Option<HotOffsets>,
    cleaned: bool,
}

impl FetchHandler<'_> {
    /// Also moves the log starts in live answers down to the archive's.
    pub(super) async fn for_the_archive(
        &mut self,
        fetch: &FetchRequest,
        version: i16,
        draft: &mut EditedFetchResponse,
    ) -> Result<(Vec<Place>, Vec<Wanted>)> {
        self.name_unknown_topics(draft).await?;
        let candidates = self.candidates(fetch, version, draft);
        let identified = self.identified(candidates, draft).await?;
        self.with_offsets(identified, draft).await
    }

    /// A client may have had its metadata from another proxy, or in a version without ids.
    async fn name_unknown_topics(&mut self, draft: &EditedFetchResponse) -> Result<()> {
        let mut names = BTreeSet::new();
        let mut ids = BTreeSet::new();
        for answers in &draft.response.responses {
            let topic = FetchedTopic { name: &answers.topic, id: TopicId(answers.topic_id) };
            let has_deleted_records =
                |it: &PartitionData| it.error_code == 0 && it.log_start_offset != 0;
            if answers.partitions.iter().any(has_deleted_records) && !self.proxy.knows(topic) {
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

    fn candidates(
        &mut self,
        fetch: &FetchRequest,
        version: i16,
        draft: &mut EditedFetchResponse,
    ) -> Vec<Candidate> {
        let asked: HashMap<_, _> = (fetch.topics.iter())
            .flat_map(|t| {
                t.partitions.iter().map(|p| ((t.topic.as_str(), t.topic_id, p.partition), p))
            })
            .collect();
        let mut found = Vec::new();
        for (nth, answers) in draft.response.responses.iter_mut().enumerate() {
            let topic = FetchedTopic { name: &answers.topic, id: TopicId(answers.topic_id) };
            for (place, answer) in answers.partitions.iter_mut().enumerate() {
                let index = PartitionIndex(answer.partition_index);
                let Some(asked) = asked.get(&(topic.name, topic.id.0, index.0)) else { continue };
                let offset = Offset(asked.fetch_offset);
                let (hot, cleaned) = if answer.error_code == ResponseError::OffsetOutOfRange.code()
                {
                    (None, false)
                } else if answer.error_code != 0
                    || answer.log_start_offset == 0
                    || answer.preferred_read_replica.0 >= 0
                {
                    self.state.unwatched.set(topic, index, answer.log_start_offset == 0);
                    continue;
                } else {
                    let behind = self.proxy.behind(topic, index);
                    let records = &draft.records[nth][place];
                    // Version 4 has no log start, so that is asked for if it matters.
                    let hot = (version >= 5).then(|| offsets_in(answer));
                    let cleaned = self.inspect(&behind, offset, answer, records, draft.isolation);
                    self.state.unwatched.set(
                        topic,
                        index,
                        version >= 5 && !behind.needs_watching(&self.state.reader),
                    );
                    if let Some(start) = behind.start() {
                        answer.log_start_offset = answer.log_start_offset.min(start.0);
                    }
                    let Some(cleaned) = cleaned else { continue };
                    (hot, cleaned)
                };
                found.push(Candidate {
                    at: (nth, place),
                    name: topic.name.parse().ok(),
                    id: topic.id,
                    index,
                    offset,
                    max_bytes: asked.partition_max_bytes.max(0) as u64,
                    hot,
                    cleaned,
                });
            }
        }
        found
    }

    /// `None` if the broker's records will do. Otherwise, whether they show the cleaner's work.
    fn inspect(
        &mut self,
        behind: &Behind,
        offset: Offset,
        answer: &PartitionData,
        records: &[RecordBytes],
        isolation: Isolation,
    ) -> Option<bool> {
        if matches!(behind, Behind::Nothing) {
            return None;
        }
        let batches = FetchedBatches { records: records.to_vec(), ..FetchedBatches::default() }
            .whole_batches();
        if shows_cleaning(&batches, offset) {
            return Some(true);
        }
        let Behind::Archive(id, manifest) = behind else { return None };
        let reached = batches.last().map_or(offset, |last| last.header.next_offset());
        let cleaner = self.upstream.cleaners.get(&id.topic_id).map(|&(cleaner, _)| cleaner);
        if reached >= offsets_in(answer).end(isolation) || cleaner == Some(Cleaner::KeepsTombstones)
        {
            self.state.reader.forget(id);
        }
        let manifest = manifest.as_ref().filter(|manifest| offset < manifest.next_offset)?;
        // Without records, the cleaner may have removed all up to the end. And where the bucket
        // compacts too, a value from one tier could miss its tombstone in the other.
        let compacted = manifest.broker_compacts || self.state.reader.is_replaying(id);
        let emptied = batches.is_empty() && offset < offsets_in(answer).end(isolation);
        (compacted && (emptied || manifest.cleaning.is_some())).then_some(false)
    }

    /// Keeps those that the filters choose, and whose topic id is certain.
    async fn identified(
        &mut self,
        mut candidates: Vec<Candidate>,
        draft: &mut EditedFetchResponse,
    ) -> Result<Vec<(Candidate, PartitionId)>> {
        let topics = &self.proxy.settings.topics;
        candidates.retain(|it| it.name.as_ref().is_none_or(|name| topics.chooses(name)));
        let names: BTreeSet<_> = candidates.iter().filter_map(|it| it.name.clone()).collect();
        let earlier: HashMap<_, _> = names
            .iter()
            .map(|name| (name.clone(), self.upstream.broker.topics.ids.get(name).copied()))
            .collect();
        self.upstream.broker.refresh_topic_ids(names).await?;
        let unnamed = candidates.iter().filter(|it| it.name.is_none()).map(|it| it.id);
        self.upstream.broker.find_topic_names(unnamed.collect::<BTreeSet<_>>()).await?;

        let mut identified = Vec::new();
        for candidate in candidates {
            let identity = match &candidate.name {
                // The same id before and after the fetch shows which topic the permission was for.
                Some(name) => {
                    let id = self
                        .upstream
                        .broker
                        .topics
                        .ids
                        .get(name)
                        .filter(|&&id| earlier[name] == Some(id));
                    id.map(|&id| (name.clone(), id))
                }
                None => self
                    .upstream
                    .broker
                    .topics
                    .names
                    .get(&candidate.id)
                    .map(|name| (name.clone(), candidate.id)),
            };
            match identity {
                Some((topic, _)) if !topics.chooses(&topic) => {}
                Some((topic, topic_id)) => {
                    let id = PartitionId::new(topic, topic_id, candidate.index);
                    identified.push((candidate, id));
                }
                None => draft.set(candidate.at, PartitionResult::Later),
            }
        }
        Ok(identified)
    }

    /// Adds the broker's offsets, which a refusal lacks. For an offset past its end, the error stands.
    async fn with_offsets(
        &mut self,
        identified: Vec<(Candidate, PartitionId)>,
        draft: &mut EditedFetchResponse,
    ) -> Result<(Vec<Place>, Vec<Wanted>)> {
        let is_current = |candidate: &Candidate, id| {
            self.upstream.bounds.get(id).is_some_and(|bounds| {
                candidate.offset < bounds.offsets.start && bounds.asked_at.elapsed() < BOUNDS_AGE
            })
        };
        let stale = identified.iter().filter(|(it, id)| it.hot.is_none() && !is_current(it, id));
        let stale: Vec<_> = stale.map(|(_, id)| id.clone()).collect();
        let errors = self.upstream.measure(&stale).await?;

        let (mut places, mut wanted) = (Vec::new(), Vec::new());
        for (Candidate { at, offset, max_bytes, hot, cleaned, .. }, id) in identified {
            let refused = draft.response.responses[at.0].partitions[at.1].error_code != 0;
            let hot = match (hot, self.upstream.bounds.get(&id)) {
                (Some(hot), _) => hot,
                (_, Some(bounds)) if offset < bounds.offsets.start || !refused => bounds.offsets,
                (_, Some(bounds)) if offset > bounds.log_end => continue,
                // The log has grown to it since, or the broker would not say.
                _ => {
                    draft.set(
                        at,
                        errors
                            .get(&id)
                            .copied()
                            .map_or(PartitionResult::Later, PartitionResult::Failed),
                    );
                    continue;
                }
            };
            if hot.start > Offset::ZERO {
                places.push(at);
                wanted.push(Wanted { id, offset, max_bytes, hot: Some(hot), cleaned });
            }
        }
        Ok((places, wanted))
    }
}
