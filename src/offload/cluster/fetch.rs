//! Streams a partition's batches from one broker. The next fetch runs while the last is uploaded.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use metrics::counter;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::replica::RemoteReplica;
use super::response;
use crate::base::{Error, Position, Result};
use crate::client::{BrokerReplica, Fetched, NodeId};
use crate::format::{self, Batch, LeaderEpoch, Malformed, Offset};
use crate::log::ReadStep;
use crate::offload::plan::{SegmentKey, SourceSegment};
use crate::offload::replica::{ReadPurpose, ReadRequest, Replica, SegmentReader};

const FETCH_BYTES: u64 = 4 << 20;
/// A follower may be behind, and a read from Kafka's own remote tier may time out or be throttled.
const MAX_EMPTY_FETCHES: u32 = 10;
const AVOID_AFTER_FAILURE: Duration = Duration::from_secs(60);
const AVOID_AFTER_DAMAGE: Duration = Duration::from_secs(600);

pub struct FetchReader {
    received: mpsc::Receiver<Vec<ReadStep>>,
    steps: std::vec::IntoIter<ReadStep>,
    next_offset: Offset,
    fetching: AbortOnDropHandle<Result<FetchEnd>>,
    end: Option<FetchEnd>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum FetchEnd {
    /// The broker has no further batch at the offsets.
    Exhausted,
    /// The segment is large enough, or the rest must be planned from a new view.
    Early,
}

impl FetchReader {
    pub fn start(replica: Arc<RemoteReplica>, request: ReadRequest<'_>) -> Result<Self> {
        let ReadRequest { source, offsets, purpose, .. } = request;
        let offsets = offsets.start.max(source.base)..offsets.end.min(source.committed_to);
        let (sender, received) = mpsc::channel(1);
        let fetcher = Fetcher { offsets: offsets.clone(), ..Fetcher::new(replica, source)? };
        let fetching = AbortOnDropHandle::new(tokio::spawn(fetcher.run(purpose, sender)));
        Ok(Self {
            received,
            steps: Vec::new().into_iter(),
            next_offset: offsets.start,
            fetching,
            end: None,
        })
    }
}

#[async_trait]
impl SegmentReader for FetchReader {
    fn step(&mut self) -> Result<Option<ReadStep>> {
        let step = self.steps.next().or(self.end.map(|_| ReadStep::End));
        if let Some(ReadStep::Good(batch)) = &step {
            self.next_offset = batch.header.next_offset();
        }
        Ok(step)
    }

    async fn receive(&mut self) -> Result<()> {
        if self.steps.len() == 0 && self.end.is_none() {
            match self.received.recv().await {
                Some(steps) => self.steps = steps.into_iter(),
                None => self.end = Some((&mut self.fetching).await??),
            }
        }
        Ok(())
    }

    /// A fetch shows no positions.
    fn cursor(&self) -> (Position, Offset) {
        (Position(0), self.next_offset)
    }

    fn is_exhausted(&self) -> bool {
        self.end == Some(FetchEnd::Exhausted)
    }
}

/// Fetches from one broker, under one leader epoch.
pub struct Fetcher {
    replica: Arc<RemoteReplica>,
    node: NodeId,
    leader_epoch: LeaderEpoch,
    log_start: Offset,
    /// What is still to be fetched.
    offsets: Range<Offset>,
}

impl Fetcher {
    pub fn new(replica: Arc<RemoteReplica>, source: &SourceSegment) -> Result<Self> {
        let SegmentKey::Broker(node, leader_epoch) = source.key else {
            return Err(Error::internal("a cluster was asked for a file"));
        };
        Ok(Self {
            replica,
            node,
            leader_epoch,
            log_start: source.base,
            offsets: source.base..source.committed_to,
        })
    }

    /// The bytes that an offset takes in the batch that holds `offset`.
    pub async fn sample(self, offset: Offset) -> Result<f64> {
        let fetched = self.fetch(offset, 1).await?;
        let first = format::batches(fetched.records).next().and_then(Result::ok);
        Ok(first.map_or(0.0, |it| it.bytes.len() as f64 / f64::from(it.header.count.max(1))))
    }

    async fn run(
        mut self,
        purpose: ReadPurpose,
        sender: mpsc::Sender<Vec<ReadStep>>,
    ) -> Result<FetchEnd> {
        let cluster = self.replica.cluster.clone();
        let _permit = cluster.fetch_permits.acquire().await;
        let is_upload = purpose != ReadPurpose::Scan;
        let segment_size = cluster.source.segment_size;
        let began = Instant::now();
        let safe_read_time = self.replica.shared.view().safe_read_time;
        // One segment must not hold a value and lack its tombstone, which nothing would notice.
        let is_late = || safe_read_time.is_some_and(|safe| began.elapsed() >= safe);
        let mut bytes = 0;
        while !self.offsets.is_empty() {
            let may_end = is_upload && bytes > 0;
            if may_end && (bytes >= segment_size || is_late()) {
                return Ok(FetchEnd::Early);
            }
            let steps = match self.next_steps(FETCH_BYTES.min(segment_size)).await {
                Ok(_) if may_end && is_late() => return Ok(FetchEnd::Early),
                Ok(steps) => steps,
                Err(error) if self.has_moved().await && is_upload => {
                    tracing::debug!(partition = %self.replica.shared.id, %error, "will fetch from a new view");
                    return Ok(FetchEnd::Early);
                }
                // What was fetched is kept. The next segment meets the error again, if it lasts.
                Err(_) if may_end => return Ok(FetchEnd::Early),
                Err(error) => return Err(error),
            };
            for step in &steps {
                if let ReadStep::Good(batch) = step {
                    bytes += batch.bytes.len() as u64;
                }
            }
            if sender.send(steps).await.is_err() {
                return Ok(FetchEnd::Early);
            }
        }
        Ok(FetchEnd::Exhausted)
    }

    /// After a failure: whether the log is now read elsewhere, or starts elsewhere.
    async fn has_moved(&self) -> bool {
        if !self.is_leader() {
            self.avoid_broker(AVOID_AFTER_FAILURE);
        }
        let is_moved = || {
            let key = SegmentKey::Broker(self.node, self.leader_epoch);
            let view = self.replica.shared.view();
            view.segments.first().is_none_or(|log| log.key != key || log.base != self.log_start)
        };
        is_moved() || (self.replica.refresh().await.is_ok() && is_moved())
    }

    fn is_leader(&self) -> bool {
        self.replica.state().placement.as_ref().is_some_and(|it| it.leader.node == self.node)
    }

    /// Returns false if no other broker is left to try.
    fn avoid_broker(&self, time: Duration) -> bool {
        let now = self.replica.cluster.now();
        self.replica.update(|state| state.avoid(self.node, now + time, now))
    }

    /// Fetches the next batches, and moves `offsets` past them.
    async fn next_steps(&mut self, max_bytes: u64) -> Result<Vec<ReadStep>> {
        let from = self.offsets.start;
        let Some(fetched) = self.fetch_records(max_bytes).await? else {
            self.note_holes_below(self.offsets.end);
            self.offsets.start = self.offsets.end;
            return Ok(Vec::new());
        };
        let mut batches = match response::check(fetched.records, from, fetched.high_watermark) {
            Ok(batches) => batches,
            // Another replica may have a sound copy, but has the same format.
            Err(bad)
                if !matches!(bad.cause, Malformed::LegacyMagic(_))
                    && self.avoid_broker(AVOID_AFTER_DAMAGE) =>
            {
                counter!("frostline_damaged_batches_total").increment(1);
                let error = Error::damaged(bad).at(format_args!("broker {}", self.node));
                tracing::warn!(partition = %self.replica.shared.id, %error, "will fetch from another replica");
                return Err(error);
            }
            Err(bad) => {
                self.offsets.start = bad.offsets.end;
                return Ok(vec![ReadStep::Bad(bad)]);
            }
        };
        self.check_epochs(&batches)?;
        for Batch { header, .. } in &batches {
            let has_holes = i64::from(header.count) < header.next_offset() - header.base_offset;
            if has_holes || header.base_offset > self.offsets.start {
                self.note_holes_below(if has_holes {
                    header.next_offset()
                } else {
                    header.base_offset
                });
            }
            self.offsets.start = header.next_offset();
        }
        self.replica.update(|_| {});
        batches.retain(|batch| batch.header.base_offset < self.offsets.end);
        Ok(batches.into_iter().map(ReadStep::Good).collect())
    }

    fn note_holes_below(&self, end: Offset) {
        let holes_below = &mut self.replica.state().holes_below;
        *holes_below = end.max(*holes_below);
    }

    /// A follower that has not yet truncated its log after an unclean election has other records.
    fn check_epochs(&self, batches: &[Batch]) -> Result<()> {
        let epochs =
            self.replica.state().last_seen.as_ref().map(|it| it.epochs.clone()).unwrap_or_default();
        let agrees =
            |Batch { header, .. }: &Batch| epochs.admits(header.leader_epoch, header.base_offset);
        match self.is_leader() || batches.iter().all(agrees) {
            true => Ok(()),
            false => Err(Error::unavailable(format_args!(
                "broker {} has other epochs than its leader",
                self.node
            ))),
        }
    }

    /// `None` if the cleaner has removed every batch up to the high watermark.
    async fn fetch_records(&self, max_bytes: u64) -> Result<Option<Fetched>> {
        for _ in 0..MAX_EMPTY_FETCHES {
            let fetched = self.fetch(self.offsets.start, max_bytes).await?;
            if !fetched.records.is_empty() {
                return Ok(Some(fetched));
            }
            if fetched.is_redirected {
                self.avoid_broker(AVOID_AFTER_FAILURE);
                break;
            }
            // Kafka's own tiering, which can answer with nothing, does not take compacted topics.
            let compacts = self.replica.shared.view().compacts == Some(true);
            if compacts && self.is_leader() && fetched.high_watermark >= self.offsets.end {
                return Ok(None);
            }
        }
        Err(Error::unavailable(format_args!(
            "broker {} sends no records from offset {}",
            self.node, self.offsets.start
        )))
    }

    async fn fetch(&self, offset: Offset, max_bytes: u64) -> Result<Fetched> {
        let RemoteReplica { cluster, partition, shared, .. } = &*self.replica;
        let max_bytes = max_bytes.min(cluster.source.fetch_bytes_per_second.unwrap_or(u64::MAX));
        let replica = BrokerReplica {
            partition,
            topic_id: shared.id.topic_id,
            node: self.node,
            leader_epoch: self.leader_epoch,
        };
        let fetched = cluster.client.fetch(replica, offset, max_bytes).await?;
        let len = fetched.records.len() as u64;
        let from = if self.is_leader() { "leader" } else { "follower" };
        counter!("frostline_fetched_bytes_total", "replica" => from).increment(len);
        if let Some(throttle) = &cluster.throttle {
            sleep_until(throttle.book(len)).await;
        }
        Ok(fetched)
    }
}
