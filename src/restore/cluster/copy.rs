//! Copies one partition's records, so that each is written once, however often the copy is killed.
//!
//! One batch is in flight at a time, while the next is being built. After any failure the partition
//! itself says what was written.

use std::ops::Range;

use futures::TryStreamExt;
use serde::Serialize;
use tokio::sync::mpsc;
use tokio::time::sleep_until;

use super::batcher::{Batcher, Outgoing};
use super::progress::{CopyProgress, LeftOut, Mark, PROGRESS_GROUP, last_divergence};
use super::records::SourceRecords;
use super::resume::{MAX_UNSAVED_RECORDS, other_records};
use super::{ClusterPlan, Context, PlannedCopy, TargetTopic};
use crate::base::{Error, ErrorKind, Result, TopicName};
use crate::client::{Leader, TopicPartition};
use crate::format::{Offset, PartitionIndex};
use crate::replay::Isolation;

pub(super) const PARALLEL_COPIES: usize = 8;
const MAX_UNSAVED_BYTES: u64 = 64 << 20;
/// How often a copy goes on after the partition has turned out to end elsewhere than it expected.
const MAX_SURPRISES: u32 = 8;

/// The result of one partition's copy, over all its runs.
#[derive(Debug, Serialize)]
pub struct CopiedPartition {
    pub topic: TopicName,
    pub partition: PartitionIndex,
    /// In the archive.
    pub offsets: Range<Offset>,
    /// How many records were copied from those offsets.
    pub records: i64,
    /// How many offsets the cluster says that it has given out since the copy began.
    pub in_cluster: i64,
    /// How many of `records` this run has written.
    pub written_now: i64,
    pub left_out: LeftOut,
    /// Archived offsets that came after the copy had left an open transaction out, and that it
    /// therefore cannot take.
    pub newer_offsets: i64,
    #[serde(skip)]
    pub(super) progress: CopyProgress,
}

impl CopiedPartition {
    /// Fails if the cluster disagrees with the count. After a finished copy, producers may add more.
    pub fn check_counts(&self) -> Result<()> {
        let Self { topic, partition, records, in_cluster, written_now, .. } = self;
        if in_cluster == records || (in_cluster > records && *written_now == 0) {
            return Ok(());
        }
        Err(Error::refused(format_args!(
            "{records} records were copied, and the cluster has {in_cluster}"
        ))
        .remedy("keep producers away, delete the topic, and copy it again")
        .at(format_args!("{topic}-{partition}")))
    }
}

struct PartitionCopy<'a> {
    context: &'a Context,
    topic: &'a TargetTopic,
    partition: &'a TopicPartition,
    /// The groups' archived offsets, in order.
    positions: Vec<Offset>,
    on_offsets: &'a (dyn Fn(u64) + Send + Sync),
}

impl ClusterPlan {
    pub(super) async fn copy(
        &self,
        planned: &PlannedCopy,
        on_offsets: &(dyn Fn(u64) + Send + Sync),
    ) -> Result<CopiedPartition> {
        let (name, index) = &planned.partition;
        let topic = &self.topics[planned.topic];
        let positions =
            self.positions.iter().filter(|it| it.topic == planned.topic && it.index == *index);
        let mut positions = Vec::from_iter(positions.map(|it| it.offset));
        positions.sort();
        let copy = PartitionCopy {
            context: &self.context,
            topic,
            partition: &planned.partition,
            positions,
            on_offsets,
        };
        let copied = async { copy.run(self.progress(topic, *index)?).await };
        copied.await.map_err(|error| error.at(format_args!("{name}-{index}")))
    }
}

impl PartitionCopy<'_> {
    async fn run(&self, earlier: Option<CopyProgress>) -> Result<CopiedPartition> {
        let mut source = self.load_source().await?;
        let mut progress = match earlier {
            Some(progress) => progress,
            None => self.begin(&source).await?,
        };
        let mut written_now = 0;
        let mut surprises = 0;
        loop {
            progress.check_continues(&source.history, self.context.settings.from_time)?;
            source.close_at(progress.closed_at).await?;
            let chosen_end = self.context.chosen_offsets(&source.history).await?.end;
            let stable_end = source.history.end(Isolation::ReadCommitted);
            let end = progress.closed_at.unwrap_or(stable_end).min(chosen_end);
            if !progress.is_finished || progress.reached.source < end {
                self.context
                    .catch_up(self.partition, &source, &mut progress, &self.positions)
                    .await?;
                progress.is_finished = false;
                self.save(&progress).await?;
                let before = progress.reached.target;
                let copied = self.copy_to(end, &source, &mut progress).await;
                written_now += progress.reached.target - before;
                match copied {
                    Err(error)
                        if error.kind() == ErrorKind::Conflict && surprises < MAX_SURPRISES =>
                    {
                        surprises += 1;
                        source = self.load_source().await?;
                        continue;
                    }
                    other => other?,
                }
            }
            if progress.closed_at.is_none() && end < chosen_end {
                progress.closed_at = Some(source.history.manifest.next_offset);
                continue;
            }
            // Compaction drops records in favour of later ones, which the copy then needs too.
            let reloaded = self.load_source().await?;
            let cleaned_to = reloaded.history.manifest.cleaning.as_ref().map(|it| it.first_dirty);
            let has_grown = reloaded.history.end(Isolation::ReadCommitted) > stable_end;
            let is_unbounded =
                progress.closed_at.is_none() && self.context.settings.to_time.is_none();
            source = reloaded;
            if !(is_unbounded && has_grown && cleaned_to > Some(end)) {
                break;
            }
        }
        progress.is_finished = true;
        self.save(&progress).await?;
        self.summarize(&source, progress, written_now).await
    }

    async fn load_source(&self) -> Result<SourceRecords> {
        let source = self.context.source_records(self.topic, self.partition.1).await?;
        source.ok_or_else(|| Error::internal("a planned copy has no archive"))
    }

    async fn begin(&self, source: &SourceRecords) -> Result<CopyProgress> {
        let Context { client, settings, .. } = self.context;
        let start = Mark {
            source: self.context.chosen_offsets(&source.history).await?.start,
            target: self.context.empty_at(self.partition).await?,
        };
        Ok(CopyProgress {
            source: source.history.partition.id.topic_id,
            target: self.topic.id.ok_or_else(|| Error::refused("the topic has been deleted"))?,
            from_time: settings.from_time,
            diverged_at: last_divergence(&source.history),
            producer: client.persist(|| client.new_producer()).await?,
            start,
            reached: start,
            marks: Default::default(),
            closed_at: None,
            is_finished: false,
            left_out: LeftOut::default(),
        })
    }

    async fn save(&self, progress: &CopyProgress) -> Result<()> {
        let client = &self.context.client;
        let positions = [(self.partition.clone(), progress.encode()?)];
        client.persist(|| client.commit_offsets(PROGRESS_GROUP, &positions)).await
    }

    /// Fails with `Conflict` if the partition does not end where `progress` says.
    async fn copy_to(
        &self,
        end: Offset,
        source: &SourceRecords,
        progress: &mut CopyProgress,
    ) -> Result<()> {
        // Under a rate limit, smaller batches keep the flow even.
        let max_bytes = self.context.settings.bytes_per_second.map_or(u64::MAX, |rate| rate / 8);
        let mut batcher = Batcher::new(progress, self.topic.limits, max_bytes, &self.positions);
        let mut runs = source.read(progress.reached.source..end);
        let (sender, receiver) = mpsc::channel(1);
        let building = async move {
            while let Some(run) = runs.try_next().await? {
                for outgoing in batcher.add(run)? {
                    sender
                        .send(outgoing)
                        .await
                        .map_err(|_| Error::internal("nothing sends the batches"))?;
                }
            }
            if let Some(last) = batcher.flush()? {
                sender
                    .send(last)
                    .await
                    .map_err(|_| Error::internal("nothing sends the batches"))?;
            }
            Ok(batcher.left_out)
        };
        let (left_out, ()) = tokio::try_join!(building, self.send_all(receiver, progress))?;
        let passed = progress.reached.source..end;
        let target = progress.reached.target;
        progress
            .marks
            .extend(self.positions.iter().filter(|it| passed.contains(it)).map(|&it| (it, target)));
        progress.reached.source = passed.start.max(end);
        progress.left_out = left_out;
        (self.on_offsets)((passed.end - passed.start).max(0) as u64);
        Ok(())
    }

    async fn send_all(
        &self,
        mut batches: mpsc::Receiver<Outgoing>,
        progress: &mut CopyProgress,
    ) -> Result<()> {
        let client = &self.context.client;
        let mut leader = client.persist(|| client.find_leader(self.partition)).await?;
        let mut saved_to = progress.reached.target;
        let mut unsaved_bytes = 0;
        while let Some(outgoing) = batches.recv().await {
            let len = outgoing.batch.bytes.len() as u64;
            if let Some(throttle) = &self.context.throttle {
                sleep_until(throttle.book(len)).await;
            }
            leader = self.send(leader, &outgoing, progress.reached.target).await?;
            (self.on_offsets)((outgoing.reached.source - progress.reached.source) as u64);
            progress.reached = outgoing.reached;
            progress.marks.extend(outgoing.marks.iter().map(|mark| (mark.source, mark.target)));
            progress.left_out = outgoing.left_out;
            unsaved_bytes += len;
            if unsaved_bytes >= MAX_UNSAVED_BYTES
                || progress.reached.target - saved_to >= MAX_UNSAVED_RECORDS
            {
                self.save(progress).await?;
                saved_to = progress.reached.target;
                unsaved_bytes = 0;
            }
        }
        Ok(())
    }

    /// Writes one batch at offset `at`, and returns the leader that has it.
    async fn send(&self, leader: Leader, outgoing: &Outgoing, at: Offset) -> Result<Leader> {
        let client = &self.context.client;
        let produce =
            async |leader| match client.produce(leader, self.partition, &outgoing.batch).await? {
                offset if offset == at => Ok(leader),
                _ => Err(Error::new(ErrorKind::Conflict, other_records())),
            };
        let Err(failure) = produce(leader).await else { return Ok(leader) };
        // A broker forgets a producer whose records are old, so its check for duplicates is not enough.
        let retry = || async {
            let leader = client.find_leader(self.partition).await?;
            match client.settled_offsets(leader, self.partition).await?.end {
                end if end == at && failure.kind() == ErrorKind::Unavailable => {
                    produce(leader).await
                }
                end if end == at => Err(failure.clone()),
                _ => Err(Error::new(ErrorKind::Conflict, failure.clone())),
            }
        };
        client.persist(retry).await
    }

    async fn summarize(
        &self,
        source: &SourceRecords,
        progress: CopyProgress,
        written_now: i64,
    ) -> Result<CopiedPartition> {
        let client = &self.context.client;
        let ask = || async {
            client.log_offsets(client.find_leader(self.partition).await?, self.partition).await
        };
        let CopyProgress { start, reached, left_out, closed_at, .. } = progress;
        let archive_end = source.history.manifest.next_offset;
        Ok(CopiedPartition {
            topic: self.partition.0.clone(),
            partition: self.partition.1,
            offsets: start.source..reached.source,
            records: reached.target - start.target,
            in_cluster: client.persist(ask).await?.end - start.target,
            written_now,
            left_out,
            newer_offsets: closed_at.map_or(0, |end| (archive_end - end).max(0)),
            progress,
        })
    }
}
