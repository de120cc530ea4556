//! Consumer groups under Kafka's classic protocol, for listeners that have no broker behind them.

mod membership;
mod offsets;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kafka_protocol::ResponseError;
use tokio::time::{Instant, sleep};

pub use membership::{Group, Join, Joined};
pub use offsets::{Committed, Offsets, Place, Table};

use crate::error::Result;
use crate::runtime::{Ambient, blocking, lock};

const MAX_GROUPS: usize = 10_000;

pub struct Groups {
    /// Membership is not stored. After a restart, members are unknown and so join again.
    live: Mutex<BTreeMap<String, Group>>,
    pub offsets: Offsets,
}

impl Groups {
    pub fn open(dir: &Path, ambient: Ambient) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { live: Mutex::default(), offsets: Offsets::open(dir, ambient)? }))
    }

    /// A group exists in memory only while it has members.
    pub fn with<T>(
        &self,
        id: &str,
        work: impl FnOnce(&mut Group, Instant) -> Result<T, ResponseError>,
    ) -> Result<T, ResponseError> {
        let live = &mut *lock(&self.live);
        if id.is_empty() || id.len() > 1024 {
            return Err(ResponseError::InvalidGroupId);
        }
        let mut group = match live.remove(id) {
            None if live.len() >= MAX_GROUPS => return Err(ResponseError::CoordinatorNotAvailable),
            found => found.unwrap_or_default(),
        };
        let result = work(&mut group, Instant::now());
        live.extend((!group.members.is_empty()).then(|| (id.to_owned(), group)));
        result
    }

    pub fn ids(&self) -> std::collections::BTreeSet<String> {
        let live: Vec<_> = lock(&self.live).keys().cloned().collect();
        live.into_iter().chain(self.offsets.groups()).collect()
    }

    /// Expires silent members, and compacts the offsets' log.
    pub async fn tend(&self) {
        loop {
            for _ in 0..100 {
                sleep(Duration::from_millis(100)).await;
                lock(&self.live).retain(|_, group| {
                    group.tick(Instant::now());
                    !group.members.is_empty()
                });
            }
            if let Err(error) = blocking(|| self.offsets.maintain()) {
                tracing::error!(%error, "cannot compact the groups' offsets; will try again");
            }
        }
    }
}
