//! Consumer groups under Kafka's classic protocol, for listeners that have no broker behind them.

mod membership;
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

pub use membership::{Fits, Group, Join, Joined};
pub use offsets::{Committed, CommittedOffsets, OffsetStore, Place};
pub use quota::Owner;
use quota::{Charge, Quota};
pub use replies::{Allowance, ReplyMemory};
pub use served_name::ServedName;

use crate::base::{Result, System, blocking, lock};

/// For all groups' ids, and their members' ids, metadata and assignments.
const MEMBER_MEMORY: usize = 64 << 20;
/// What a group takes beside its id and members.
const GROUP_OVERHEAD: usize = 1024;
/// Kafka's limit on an id or name, which is also the most that older replies can carry.
const MAX_STRING_LEN: usize = i16::MAX as usize;

pub struct Groups {
    /// Membership is not stored. After a restart, members are unknown and so join again.
    live: Mutex<Live>,
    pub offsets: OffsetStore,
    pub replies: ReplyMemory,
}

struct Live {
    groups: BTreeMap<String, (Group, Charge)>,
    quota: Quota,
}

fn bytes_of(id: &str, group: &Group) -> usize {
    if group.members.is_empty() { 0 } else { GROUP_OVERHEAD + id.len() + group.bytes() }
}

impl Groups {
    pub fn open(dir: &Path, system: System) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            live: Mutex::new(Live { groups: BTreeMap::new(), quota: Quota::new(MEMBER_MEMORY) }),
            offsets: OffsetStore::open(dir, system)?,
            replies: ReplyMemory::new(),
        }))
    }

    /// A group exists in memory only while it has members.
    pub fn with<T>(
        &self,
        id: &str,
        asker: Owner,
        work: impl FnOnce(&mut Group, Fits, Instant) -> Result<T, ResponseError>,
    ) -> Result<T, ResponseError> {
        if id.is_empty() || id.len() > MAX_STRING_LEN {
            return Err(ResponseError::InvalidGroupId);
        }
        let Live { groups, quota } = &mut *lock(&self.live);
        let (id, (mut group, mut charge)) =
            groups.remove_entry(id).unwrap_or_else(|| (id.to_owned(), Default::default()));
        let fits = |bytes| {
            let fits = quota.admits(charge, asker, GROUP_OVERHEAD + id.len() + bytes);
            if !fits {
                let group = format!("{id:.200}");
                tracing::warn!(group, bytes, "no memory is left for this group's members");
            }
            fits
        };
        let result = work(&mut group, &fits, Instant::now());
        quota.update(&mut charge, Some(asker), bytes_of(&id, &group));
        if !group.members.is_empty() {
            groups.insert(id, (group, charge));
        }
        result
    }

    /// No less than a reply about the group's members takes.
    pub fn member_bytes(&self, id: &str) -> usize {
        lock(&self.live).groups.get(id).map_or(0, |(_, charge)| charge.bytes)
    }

    /// No less than a list of all groups takes.
    pub fn listing_bytes(&self) -> usize {
        let entry = |(id, (group, _)): (&String, &(Group, Charge))| {
            GROUP_OVERHEAD + id.len() + group.protocol_type().len()
        };
        let live: usize = lock(&self.live).groups.iter().map(entry).sum();
        live + self.offsets.listing_bytes()
    }

    pub fn ids(&self) -> std::collections::BTreeSet<String> {
        let live: Vec<_> = lock(&self.live).groups.keys().cloned().collect();
        live.into_iter().chain(self.offsets.groups()).collect()
    }

    fn expire_members(&self, now: Instant) {
        let Live { groups, quota } = &mut *lock(&self.live);
        groups.retain(|id, (group, charge)| {
            group.tick(now);
            quota.update(charge, None, bytes_of(id, group));
            !group.members.is_empty()
        });
    }

    /// Expires silent members, and compacts the offsets' log.
    pub async fn tend(&self) {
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
