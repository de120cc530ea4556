//! How the offloaders of one cluster share its partitions. Each signs a list in the bucket, and a
//! hash of their names assigns every partition to one of them.

use std::hash::Hasher;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use siphasher::sip::SipHasher13;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::archive::{Archive, Offloaders, PartitionId, Presence};
use crate::base::{Result, Timestamp, lock};
use crate::format::crc32c;
use crate::offload::Settings;

/// An offloader that was killed leaves the list after this long.
const FORGET_AFTER: Duration = Duration::from_secs(86_400);
/// Longer than the time between two polls, each of which may sign the list.
const MIN_LIVE_TIME: Duration = Duration::from_secs(4);
const MAX_LIST_AGE: Duration = Duration::from_secs(5);

pub struct Peers {
    archive: Archive,
    /// This offloader's name as a manifest's writer. It has no disk, so each run has another.
    pub name: String,
    topics: u32,
    /// How long an entry counts after it was written.
    live_for: Duration,
    /// The list, which is empty if it could not be read, and when its read began.
    list: Mutex<Option<(Arc<Offloaders>, Instant)>>,
    /// An uploader has asked about the list, so there is work to share.
    is_consulted: AtomicBool,
    /// From the first to the last of its attempts to sign, since its entry last expired.
    signing: std::sync::Mutex<Option<Range<Instant>>>,
}

/// What the list says of a manifest's writer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerState {
    /// It has stopped for good.
    Left,
    /// It is making progress, though this partition may be waiting for its turn.
    Working,
    Unknown,
}

/// The name with the highest hash for `partition`. When an offloader comes or goes, only its own
/// share moves.
fn assign<'a>(
    names: impl Iterator<Item = &'a String>,
    partition: &PartitionId,
) -> Option<&'a String> {
    names.max_by_key(|name| {
        let mut hasher = SipHasher13::new();
        hasher.write(format!("{name} {partition}").as_bytes());
        hasher.finish()
    })
}

impl Peers {
    pub fn new(archive: &Archive, settings: &Settings) -> Self {
        let filter = &settings.topics;
        let include = filter.include.as_ref().map(ToString::to_string);
        Self {
            archive: archive.clone(),
            name: Offloaders::new_name(&archive.system),
            topics: crc32c(
                format!("{include:?} {} {}", filter.exclude, filter.internal).as_bytes(),
            ),
            live_for: settings.takeover_after.max(MIN_LIVE_TIME),
            list: Mutex::default(),
            is_consulted: AtomicBool::new(false),
            signing: Default::default(),
        }
    }

    pub(super) fn signing_interval(&self) -> Duration {
        self.live_for / 4
    }

    pub(super) fn take_consulted(&self) -> bool {
        self.is_consulted.swap(false, Relaxed)
    }

    pub(super) async fn sign(&self, is_working: bool) -> Result<()> {
        let now = self.archive.system.now();
        let sign = |list: &mut Offloaders| {
            list.0.retain(|_, it| now.since(it.seen_at) < FORGET_AFTER);
            list.0.insert(
                self.name.clone(),
                Presence { seen_at: now, topics: self.topics, is_working },
            );
        };
        let began = Instant::now();
        *lock(&self.signing) = Some(self.live_since().unwrap_or(began)..began);
        let list = self.archive.edit_offloaders(sign).await?;
        *self.list.lock().await = Some((Arc::new(list), began));
        Ok(())
    }

    fn live_since(&self) -> Option<Instant> {
        lock(&self.signing).clone().filter(|it| it.end.elapsed() < self.live_for).map(|it| it.start)
    }

    fn max_list_age(&self) -> Duration {
        MAX_LIST_AGE.min(self.signing_interval())
    }

    /// How much longer until the list shows every offloader that started, or found work, together
    /// with this one. Before that, each would assign everything to itself.
    pub fn settling_time(&self) -> Duration {
        self.is_consulted.store(true, Relaxed);
        (self.max_list_age() * 2)
            .saturating_sub(self.live_since().map_or(Duration::ZERO, |it| it.elapsed()))
    }

    /// Lets the others take this offloader's partitions without waiting for it.
    pub(super) async fn leave(&self) -> Result<()> {
        self.archive
            .edit_offloaders(|list| list.0.retain(|name, _| *name != self.name))
            .await
            .map(drop)
    }

    /// The list as it was at `since`, or later.
    async fn list(&self, since: Option<Instant>) -> Arc<Offloaders> {
        self.is_consulted.store(true, Relaxed);
        let mut known = self.list.lock().await;
        let max_age = self.max_list_age();
        let is_fresh =
            |(_, at): &(_, Instant)| since.map_or(at.elapsed() < max_age, |since| *at >= since);
        if let Some((list, _)) = known.clone().filter(is_fresh) {
            return list;
        }
        let began = Instant::now();
        let list = self.archive.offloaders().await;
        let list =
            list.inspect_err(|error| tracing::debug!(%error, "cannot read the list of offloaders"));
        known.insert((Arc::new(list.unwrap_or_default()), began)).0.clone()
    }

    fn is_live(&self, presence: &Presence, now: Timestamp) -> bool {
        now.since(presence.seen_at) < self.live_for
    }

    /// The offloader that `partition` is assigned to, unless that is this one.
    pub async fn other_assignee(&self, partition: &PartitionId) -> Option<String> {
        let list = self.list(None).await;
        let now = self.archive.system.now();
        let live =
            list.0.iter().filter(|(_, it)| it.topics == self.topics && self.is_live(it, now));
        assign(live.map(|(name, _)| name).chain([&self.name]), partition)
            .filter(|it| **it != self.name)
            .cloned()
    }

    /// `named_at` is when a manifest was seen to name `writer`. An older list may lack a newcomer.
    pub async fn state_of(&self, writer: &str, named_at: Instant) -> PeerState {
        let mut list = self.list(None).await;
        if !list.0.contains_key(writer) {
            list = self.list(Some(named_at)).await;
        }
        match list.0.get(writer) {
            // A list that lacks this offloader too cannot be written, or was lost.
            None if list.0.contains_key(&self.name) => PeerState::Left,
            Some(it) if it.is_working && self.is_live(it, self.archive.system.now()) => {
                PeerState::Working
            }
            _ => PeerState::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::orders;

    #[test]
    fn shares_are_even_and_only_a_leavers_share_moves() {
        let names = ["cluster-a", "cluster-b", "cluster-c"].map(String::from);
        let owners = |count| {
            Vec::from_iter((0..900).map(|nth| assign(names[..count].iter(), &orders(nth)).unwrap()))
        };
        let three = owners(3);
        for name in &names {
            assert!((250..350).contains(&three.iter().filter(|it| **it == name).count()));
        }
        assert!(three.iter().zip(owners(2)).all(|(was, is)| *was == is || **was == names[2]));
    }
}
