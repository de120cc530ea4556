//! Finds out, before the copy, whether the new topic would refuse, change or delete its records.

use std::ops::Range;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};

use super::batcher::{build, room_in_batch, size_of_record};
use super::records::SourceRecords;
use super::{Context, TargetTopic};
use crate::archive::Segment;
use crate::base::words::{date, size};
use crate::base::{Error, Result, Timestamp};
use crate::client::{BrokerCleanup, ProduceLimits};
use crate::format::{BatchHeader, Offset};

const PARALLEL_INDEXES: usize = 8;
/// To tell how long a record must last, a partition is taken to be copied no faster than this.
const SLOW_BYTES_PER_SECOND: u64 = 1 << 20;
const SHORTEST_COPY: Duration = Duration::from_secs(60);

/// What matters of the records that one partition gets.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extremes {
    pub bytes: u64,
    /// The first record's time. A broker deletes from the front, so nothing goes before this expires.
    pub first: Timestamp,
    /// Exact only if the topic limits it.
    pub oldest: Timestamp,
    pub newest: Timestamp,
    /// The largest batch that holds one record. Exact only if it is above the topic's limit.
    pub largest: u64,
}

/// Each reason why the records would not arrive whole, with the config that removes it.
pub(super) fn obstacles(
    records: &Extremes,
    cleanup: &BrokerCleanup,
    limits: &ProduceLimits,
    now: Timestamp,
    duration: Duration,
) -> Vec<(String, String)> {
    let age = |time: Timestamp| (time != Timestamp::NONE).then(|| (now + duration).since(time));
    let mut found = Vec::new();
    if cleanup.retention.age.is_some_and(|limit| age(records.first) > Some(limit)) {
        let cause = format!(
            "retention would delete its records from {} as they arrive",
            date(records.first)
        );
        found.push((cause, "retention.ms=-1".to_owned()));
    }
    if cleanup.retention.bytes.is_some_and(|limit| records.bytes > limit) {
        found.push((
            format!("retention would not keep its {}", size(records.bytes)),
            "retention.bytes=-1".to_owned(),
        ));
    }
    if limits.log_append_time {
        let cause = "the broker would replace the records' times".to_owned();
        found.push((cause, "message.timestamp.type=CreateTime".to_owned()));
    }
    let distances = [
        (limits.max_before, age(records.oldest), records.oldest),
        (limits.max_after, Some(records.newest.since(now)), records.newest),
    ];
    for (limit, distance, time) in distances {
        if let Some((_, config)) = limit.filter(|&(limit, _)| distance > Some(limit)) {
            found.push((
                format!("the broker would refuse a record from {}", date(time)),
                format!("{config}={}", i64::MAX),
            ));
        }
    }
    if records.largest > limits.max_batch_bytes {
        let cause = format!("the broker would refuse a record of {}", size(records.largest));
        found.push((
            cause.clone(),
            format!("max.message.bytes={}", records.largest.next_power_of_two()),
        ));
        if records.largest > cleanup.segment_bytes {
            found.push((cause, format!("segment.bytes={}", records.largest.next_power_of_two())));
        }
    }
    found
}

impl Context {
    /// Returns about how many bytes `offsets` hold.
    pub(super) async fn check_limits(
        &self,
        topic: &TargetTopic,
        source: &SourceRecords,
        offsets: &Range<Offset>,
    ) -> Result<u64> {
        let Some(records) = measure(source, offsets, &topic.limits).await? else { return Ok(0) };
        let rate =
            self.settings.bytes_per_second.unwrap_or(u64::MAX).clamp(1, SLOW_BYTES_PER_SECOND);
        let duration = SHORTEST_COPY + Duration::from_secs(records.bytes / rate);
        let found =
            obstacles(&records, &topic.cleanup, &topic.limits, self.archive.system.now(), duration);
        let (mut causes, configs): (Vec<_>, Vec<_>) = found.into_iter().unzip();
        causes.dedup();
        let remedy = match &topic.creation {
            _ if causes.is_empty() => return Ok(records.bytes),
            Some(_) => format!("add --topic-config {}", configs.join(" --topic-config ")),
            None => format!(
                "run `kafka-configs.sh --alter --entity-type topics --entity-name {} --add-config {}`",
                topic.name,
                configs.join(",")
            ),
        };
        Err(Error::refused(causes.join(", and ")).remedy(remedy).at(&topic.name))
    }
}

/// Reads the indexes, and only those records that they leave in doubt. `None` if there is no record.
async fn measure(
    source: &SourceRecords,
    offsets: &Range<Offset>,
    limits: &ProduceLimits,
) -> Result<Option<Extremes>> {
    let firsts = source
        .read(offsets.clone())
        .try_filter_map(async |run| Ok(run.records.first().map(|it| it.timestamp)));
    let Some(first) = std::pin::pin!(firsts).try_next().await? else { return Ok(None) };
    let mut found = Extremes { bytes: 0, first, oldest: first, newest: first, largest: 0 };

    let partition = &source.history.partition;
    let mut walk = partition.walk(&source.history.manifest.entries, |it| it.overlaps(offsets));
    let mut segments: Vec<Segment> = Vec::new();
    while let Some(segment) = walk.next().await? {
        segments.push(segment);
    }
    let indexes = futures::stream::iter(segments)
        .map(|it| async move { Ok::<_, Error>((partition.index(&it).await?, it)) });
    let mut indexes = indexes.buffered(PARALLEL_INDEXES);
    let mut in_doubt: Vec<Range<Offset>> = Vec::new();
    while let Some((index, segment)) = indexes.try_next().await? {
        let mut start = segment.offsets.start;
        for chunk in &index.chunks {
            let held = std::mem::replace(&mut start, chunk.next_offset).max(offsets.start)
                ..chunk.next_offset.min(offsets.end);
            if held.is_empty() {
                continue;
            }
            found.bytes += chunk.len;
            found.newest = found.newest.max(chunk.max_timestamp);
            // Opening a sealed batch, or decompressing any, can make it larger.
            let may_grow = segment.sealed || limits.decompresses;
            if may_grow || chunk.len > limits.max_batch_bytes || limits.max_before.is_some() {
                let earlier = in_doubt.pop_if(|last| last.end == held.start);
                in_doubt.push(earlier.map_or(held.start, |it| it.start)..held.end);
            }
        }
    }
    for offsets in in_doubt {
        let mut runs = source.read(offsets);
        while let Some(run) = runs.try_next().await? {
            for record in run.records {
                if record.timestamp != Timestamp::NONE
                    && (record.timestamp < found.oldest || found.oldest == Timestamp::NONE)
                {
                    found.oldest = record.timestamp;
                }
                if size_of_record(&record) > room_in_batch(limits) {
                    let alone = build(
                        BatchHeader::blank(Offset::ZERO).with_codec(run.codec),
                        limits,
                        vec![record],
                    )?;
                    found.largest = found.largest.max(alone.bytes.len() as u64);
                }
            }
        }
    }
    Ok(Some(found))
}
