//! What is known of one partition on a cluster, and the view that follows from it. No I/O.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::archive::Manifest;
use crate::base::Timestamp;
use crate::client::{BrokerCleanup, Leader, NodeId};
use crate::format::{EpochHistory, LeaderEpoch, Offset};
use crate::offload::committed::CommittedState;
use crate::offload::plan::{SegmentKey, SourceSegment, View};

/// A partition's rate is judged only after it has been watched for this long.
const MIN_RATE_WINDOW: Duration = Duration::from_secs(600);

/// Where a partition is, as the cluster's metadata says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub leader: Leader,
    /// The in-sync replicas, in the order in which to fetch from them.
    pub brokers: Vec<NodeId>,
}

impl Placement {
    /// Brokers in the offloader's rack come first, and otherwise the leader does.
    pub fn new(leader: Leader, in_sync: &[NodeId], is_in_rack: impl Fn(NodeId) -> bool) -> Self {
        let followers = in_sync.iter().copied().filter(|&node| node != leader.node);
        let mut brokers = Vec::from_iter(followers.chain([leader.node]));
        brokers.sort_by_key(|&node| (!is_in_rack(node), node != leader.node, node));
        Self { leader, brokers }
    }
}

/// What a leader has said of its log, all in one epoch.
#[derive(Clone, Debug)]
pub struct Observation {
    pub leader_epoch: LeaderEpoch,
    pub asked_at: Timestamp,
    /// From the log start to the high watermark.
    pub offsets: Range<Offset>,
    pub epochs: EpochHistory,
    /// A result of `RemoteState::cleanable_before`, and the first offset that is not older.
    pub cleanable: Option<(Timestamp, Offset)>,
}

#[derive(Default)]
pub struct RemoteState {
    pub placement: Option<Placement>,
    pub cleanup: Option<BrokerCleanup>,
    pub last_seen: Option<Observation>,
    /// The log's offsets when it was first seen, and when that was.
    first_seen: Option<(Range<Offset>, Timestamp)>,
    pub committed: CommittedState,
    pub manifest: Arc<Manifest>,
    /// The size of a record in one fetched batch, for as long as the archive shows none.
    pub sampled_offset_bytes: Option<f64>,
    /// Whether the topic has been compacted at any time since it was first seen.
    has_compacted: bool,
    /// A fetch has shown that the cleaner has got this far.
    pub holes_below: Offset,
    /// Earlier high watermarks, each with a time at which it had not been passed yet.
    high_watermarks: Vec<(Offset, Timestamp)>,
    /// Brokers not to fetch from, each until a time.
    avoided: BTreeMap<NodeId, Timestamp>,
    /// The topic has been deleted.
    pub is_gone: bool,
}

impl RemoteState {
    /// A broker that is behind may still name an earlier leader, which is ignored.
    pub fn place(&mut self, placement: Placement) {
        if self.placement.as_ref().is_none_or(|known| known.leader.epoch <= placement.leader.epoch)
        {
            self.placement = Some(placement);
        }
    }

    pub fn configure(&mut self, cleanup: BrokerCleanup) {
        self.has_compacted |= cleanup.compacts;
        self.cleanup = Some(cleanup);
    }

    /// Commit times are kept to within `precision`.
    pub fn observe(&mut self, mut seen: Observation, now: Timestamp, precision: Duration) {
        match &self.last_seen {
            Some(last) if last.leader_epoch > seen.leader_epoch => return,
            // Two looks at the same leader may overtake each other.
            Some(Observation { leader_epoch, offsets, .. })
                if *leader_epoch == seen.leader_epoch =>
            {
                seen.offsets =
                    offsets.start.max(seen.offsets.start)..offsets.end.max(seen.offsets.end);
            }
            // After an unclean election, the cleaner's progress may belong to other records.
            Some(last)
                if seen.epochs.entries().last().is_some_and(|it| it.1 < last.offsets.end) =>
            {
                self.holes_below = Offset::ZERO;
            }
            _ => {}
        }
        seen.epochs.forget_before(seen.offsets.start);
        self.first_seen.get_or_insert((seen.offsets.clone(), now));
        self.committed.advance(&seen.epochs, seen.offsets.end, now, precision);
        self.committed.forget(self.manifest.next_offset, seen.offsets.start);
        self.note_high_watermark(seen.offsets.end, seen.asked_at);
        self.last_seen = Some(seen);
    }

    pub fn was_pending_at_first_look(&self) -> bool {
        self.first_seen.as_ref().is_some_and(|(offsets, _)| self.manifest.next_offset < offsets.end)
    }

    /// Half of `delete.retention.ms`. The cleaner counts that from the start of its pass, and by the
    /// broker's clock, and the other half allows for both.
    fn safe_read_time(&self) -> Option<Duration> {
        self.cleanup.filter(|_| self.has_compacted).map(|it| it.delete_retention / 2)
    }

    /// Keeps a few high watermarks from within `safe_read_time`.
    pub fn note_high_watermark(&mut self, end: Offset, asked_at: Timestamp) {
        let Some(window) = self.safe_read_time() else { return };
        self.high_watermarks.retain(|&(_, at)| asked_at.since(at) < window);
        match self.high_watermarks.last_mut() {
            Some((last, at)) if *last == end => *at = asked_at.max(*at),
            Some((_, at)) if asked_at.since(*at) < window / 8 => {}
            _ => self.high_watermarks.push((end, asked_at)),
        }
    }

    /// The cleaner keeps a tombstone for `delete.retention.ms` from some time after its commit.
    pub fn keeps_tombstones_from(&self, offset: Offset, now: Timestamp) -> bool {
        let watched =
            self.high_watermarks.iter().filter(|&&(end, _)| end <= offset).map(|&(_, at)| at);
        // After a restart, the archive's timestamps show when its last records were appended.
        let archived = self
            .manifest
            .entries
            .last()
            .map(|last| last.extent())
            .filter(|it| it.offsets.end <= offset);
        let ahead = self.cleanup.and_then(|it| it.max_time_ahead);
        let dated = archived
            .zip(ahead)
            .map(|(last, ahead)| last.max_timestamp - ahead)
            .filter(|&at| at <= now);
        let uncommitted_at = watched.chain(dated).max();
        uncommitted_at.zip(self.safe_read_time()).is_some_and(|(at, safe)| now.since(at) < safe)
    }

    /// Records from before this time are old enough for their segment to have rolled, and so for the
    /// cleaner. It moves in steps, since each step costs a commit.
    pub fn cleanable_before(&self, now: Timestamp) -> Option<Timestamp> {
        let cleanup = self.cleanup.filter(|it| it.compacts)?;
        let age = cleanup.roll_after.max(cleanup.min_compaction_lag);
        let step = i64::try_from((age / 8).as_millis()).ok()?.max(10_000);
        Some(Timestamp((now - age).0 / step * step)).filter(|&time| time > Timestamp(0))
    }

    /// Stops fetching from `node` until `until`. Returns false if that leaves no other broker.
    pub fn avoid(&mut self, node: NodeId, until: Timestamp, now: Timestamp) -> bool {
        self.avoided.retain(|_, until| now < *until);
        self.avoided.entry(node).or_insert(until);
        self.broker(now) != Some(node)
    }

    fn broker(&self, now: Timestamp) -> Option<NodeId> {
        let Placement { leader, brokers } = self.placement.as_ref()?;
        let is_usable = |node: &NodeId| self.avoided.get(node).is_none_or(|&until| until <= now);
        Some(brokers.iter().copied().find(is_usable).unwrap_or(leader.node))
    }

    /// The bytes that one offset takes, as in the archive's last segment.
    pub fn offset_bytes(&self) -> Option<f64> {
        let last = self.manifest.entries.last().map(|last| last.extent());
        last.map(|it| it.bytes as f64 / (it.offsets.end - it.offsets.start).max(1) as f64)
            .or(self.sampled_offset_bytes)
    }

    pub fn bytes_per_second(&self, now: Timestamp) -> Option<f64> {
        let (first, since) = self.first_seen.as_ref()?;
        let watched = Some(now.since(*since)).filter(|&it| it >= MIN_RATE_WINDOW)?;
        Some(
            (self.committed.high_watermark - first.end) as f64 * self.offset_bytes()?
                / watched.as_secs_f64(),
        )
    }

    /// `None` until the leader has answered.
    pub fn view(&self, now: Timestamp) -> Option<View> {
        let seen = self.last_seen.as_ref()?;
        let Range { start, end } = seen.offsets;
        let bytes = ((end - start) as f64 * self.offset_bytes().unwrap_or(0.0)) as u64;
        let log = SourceSegment {
            key: SegmentKey::Broker(self.broker(now)?, seen.leader_epoch),
            base: start,
            len: bytes,
            used: bytes,
            end: Offset::MAX,
            closed: false,
            committed_to: end,
            // A broker gives a consumer only committed batches.
            proven_below: end,
            is_live: true,
        };
        let compacts = self.cleanup?.compacts;
        let cleaned_to = seen.cleanable.map_or(start, |(_, to)| to).max(self.holes_below);
        Some(View {
            segments: Vec::from_iter((!self.is_gone).then_some(log)),
            committed: self.committed.clone(),
            is_current: true,
            cleaned_to: (compacts && cleaned_to > start).then_some(cleaned_to),
            remote_from: None,
            checkpoint_problem: None,
            log_start: start,
            first_seen_log_start: self.first_seen.as_ref()?.0.start.min(start),
            latest_epoch: Some(seen.leader_epoch),
            is_live: !self.is_gone,
            compacts: Some(compacts),
            safe_read_time: self.safe_read_time(),
        })
    }
}
