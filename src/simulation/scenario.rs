//! The mix of troubles and settings that one seed runs under.

use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;

use crate::base::globs::Rules;
use crate::cleanup::{Policy, Retention};
use crate::testing::compacting;

/// Leaving some troubles out lets the others go deeper.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    /// Brokers delete only what their sidecar has had time to see, so no gap may remain.
    pub lossless: bool,
    pub unclean_elections: bool,
    pub compaction: bool,
    pub recreation: bool,
    pub trims: bool,
    /// An operator accepts gaps, even those that a replica could still fill.
    pub acceptance: bool,
    /// Consumers may read the topic's configs.
    pub configs_readable: bool,
    /// Records have keys, and cleaners go by them.
    pub keys: bool,
    pub bucket_compacts: bool,
    /// No rule says whether it does.
    pub follows_broker: bool,
    /// Manifests are lost or rolled back, and an operator repairs them a while later.
    pub loses_manifests: bool,
    pub maintenance: Option<Maintenance>,
    pub faults_per_hundred: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Maintenance {
    pub retention: Retention,
    pub grace: Duration,
}

impl Scenario {
    pub fn draw(random: &mut StdRng) -> Self {
        let maintenance = random.random_ratio(2, 3).then(|| Maintenance {
            retention: match random.random_range(0..6) {
                0 => Retention { bytes: Some(3000), age: None },
                // The model's records are dated 1970, so they all expire about ten seconds in.
                1 => Retention {
                    bytes: None,
                    age: Some(Duration::from_millis(1_800_000_000_000 + 10_000)),
                },
                _ => Retention::default(),
            },
            grace: Duration::from_secs([0, 1, 6][random.random_range(0..3)]),
        });
        // Left to chance, this mix would be too rare.
        let expires_table = random.random_ratio(1, 6);
        let keys = expires_table || (maintenance.is_some() && random.random());
        let unclean_elections = !expires_table && random.random();
        Self {
            maintenance,
            keys,
            // Only a mirror repairs what a cleaner did for records that an election then undoes.
            bucket_compacts: keys
                && maintenance.is_some()
                && (unclean_elections || random.random()),
            follows_broker: keys && !unclean_elections && random.random(),
            loses_manifests: random.random_ratio(1, 4),
            lossless: random.random(),
            unclean_elections,
            compaction: expires_table || random.random_ratio(if keys { 2 } else { 1 }, 5),
            recreation: random.random_ratio(1, 5),
            trims: random.random_ratio(1, 4),
            acceptance: random.random(),
            configs_readable: random.random_ratio(2, 3),
            faults_per_hundred: [0, 5, 20][random.random_range(0..3)],
        }
    }

    /// As under `cleanup.policy=compact,delete`.
    pub fn expires_table(&self) -> bool {
        self.keys && self.compaction && !self.unclean_elections
    }

    pub fn policies(&self) -> Rules<Policy> {
        let retention =
            self.maintenance.map(|maintenance| maintenance.retention).unwrap_or_default();
        Rules::always(Policy {
            retention,
            ..if self.bucket_compacts {
                compacting(Duration::from_secs(2))
            } else {
                Policy { never_compacts: !self.follows_broker, ..Policy::default() }
            }
        })
    }
}
