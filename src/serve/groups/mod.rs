//! Consumer groups under both of Kafka's protocols, for listeners that have no broker behind them.

mod classic;
pub mod consumer;
mod group;
mod offsets;
mod quota;
mod replies;
mod served_name;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kafka_protocol::ResponseError;
use tokio::time::{Instant, sleep};

pub use classic::{ClassicGroup, JoinRequest, JoinResult};
pub use group::Group;
pub use offsets::{Committed, CommittedOffsets, OffsetStore, ServedPartition};
pub use quota::Requester;
use quota::{Charge, Quota};
pub use replies::{ReplyMemory, ReplyReservation};
pub use served_name::ServedName;

use crate::base::{Result, System, blocking, lock};

/// Bytes for all groups' ids, and their members' ids, metadata and assignments.
const MEMBER_MEMORY: usize = 64 << 20;
/// The bytes that a group takes beside its id and members.
const GROUP_OVERHEAD: usize = 1024;
/// Kafka's limit on an id or name, which is also the most that older replies can carry.
const MAX_STRING_LEN: usize = i16::MAX as usize;
const MAX_MEMBERS: usize = 1000;

/// Returns whether the quota lets the group's members hold this many bytes in all.
pub type QuotaCheck<'a> = &'a dyn Fn(usize) -> bool;

/// The group coordinator: every group's members and committed offsets.
pub struct Groups {
    /// Membership is not stored. After a restart, members are unknown and so join again.
    live: Mutex<LiveGroups>,
    pub offsets: OffsetStore,
    pub replies: ReplyMemory,
}

/// The groups that have members, and the memory that each is charged.
struct LiveGroups {
    groups: BTreeMap<String, (Group, Charge)>,
    quota: Quota,
}

fn bytes_of(id: &str, group: &Group) -> usize {
    if group.is_empty() { 0 } else { GROUP_OVERHEAD + id.len() + group.bytes() }
}

impl Groups {
    pub fn open(dir: &Path, system: System) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            live: Mutex::new(LiveGroups {
                groups: BTreeMap::new(),
                quota: Quota::new(MEMBER_MEMORY),
            }),
            offsets: OffsetStore::open(dir, system)?,
            replies: ReplyMemory::new(),
        }))
    }

    /// Runs `work` on a group, and charges any growth to `requester`. A group exists in memory only
    /// while it has members, so `work` gets an empty group for an unknown id.
    pub fn with_group<T>(
        &self,
        id: &str,
        requester: Requester,
        work: impl FnOnce(&mut Group, QuotaCheck, Instant) -> Result<T, ResponseError>,
    ) -> Result<T, ResponseError> {
        if id.is_empty() || id.len() > MAX_STRING_LEN {
            return Err(ResponseError::InvalidGroupId);
        }
        let LiveGroups { groups, quota } = &mut *lock(&self.live);
        let (id, (mut group, mut charge)) =
            groups.remove_entry(id).unwrap_or_else(|| (id.to_owned(), Default::default()));
        let fits = |bytes| {
            let fits = quota.admits(charge, requester, GROUP_OVERHEAD + id.len() + bytes);
            if !fits {
                let group = format!("{id:.200}");
                tracing::warn!(group, bytes, "no memory is left for this group's members");
            }
            fits
        };
        let result = work(&mut group, &fits, Instant::now());
        quota.update(&mut charge, Some(requester), bytes_of(&id, &group));
        if !group.is_empty() {
            groups.insert(id, (group, charge));
        }
        result
    }

    /// An upper bound on the size of a reply about the group's members.
    pub fn member_bytes(&self, id: &str) -> usize {
        lock(&self.live).groups.get(id).map_or(0, |(_, charge)| charge.bytes)
    }

    /// An upper bound on the size of a list of all groups.
    pub fn listing_bytes(&self) -> usize {
        let entry = |(id, (group, _)): (&String, &(Group, Charge))| {
            GROUP_OVERHEAD + id.len() + group.classic.protocol_type().len()
        };
        let live: usize = lock(&self.live).groups.iter().map(entry).sum();
        live + self.offsets.listing_bytes()
    }

    pub fn ids(&self) -> std::collections::BTreeSet<String> {
        let live: Vec<_> = lock(&self.live).groups.keys().cloned().collect();
        live.into_iter().chain(self.offsets.groups()).collect()
    }

    fn expire_members(&self, now: Instant) {
        let LiveGroups { groups, quota } = &mut *lock(&self.live);
        groups.retain(|id, (group, charge)| {
            group.expire_members(now);
            quota.update(charge, None, bytes_of(id, group));
            !group.is_empty()
        });
    }

    /// Expires silent members and compacts the log of committed offsets, for ever.
    pub async fn run_maintenance(&self) {
        loop {
            for _ in 0..100 {
                sleep(Duration::from_millis(100)).await;
                self.expire_members(Instant::now());
            }
            if let Err(error) = blocking(|| self.offsets.maintain()) {
                tracing::error!(%error, "cannot compact the groups' offsets; will try again");
            }
        }
    }
}
