//! The mix of faults and settings that one seed runs under.

use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;

use crate::base::globs::Rules;
use crate::cleanup::{Policy, Retention};
use crate::testing::compacting;

/// Each seed leaves some kinds of fault out, so that the others reach rarer states.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    /// Brokers delete only what their sidecar has had time to see, so no gap may remain.
    pub lossless: bool,
    pub unclean_elections: bool,
    /// The brokers' log cleaners run. Producers then use no transactions.
    pub compaction: bool,
    /// The topic is at times deleted and created again.
    pub recreates_topic: bool,
    /// An operator trims the archive at times.
    pub trims: bool,
    /// An operator accepts gaps, even those that a replica could still fill.
    pub accepts_gaps: bool,
    /// Consumers may read the topic's configs.
    pub configs_readable: bool,
    /// Records have keys, and cleaners compact by key.
    pub keys: bool,
    /// A rule makes the maintainers compact the whole archive.
    pub bucket_compacts: bool,
    /// No rule forbids compaction of the archive, so by default it follows the broker's cleaner.
    pub follows_broker: bool,
    /// Manifests are lost or rolled back, and an operator repairs them a while later.
    pub loses_manifests: bool,
    /// Unless this is unlimited, maintainers evict, and brokers delete nothing by themselves.
    pub local_retention: Retention,
    /// How many of the three offloaders read the cluster, and not a broker's disk.
    pub cluster_offloaders: usize,
    /// `None` if no maintainer runs.
    pub maintenance: Option<Maintenance>,
    /// How many calls to the store get a random fault.
    pub faults_per_hundred: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Maintenance {
    pub retention: Retention,
    /// How long an unlisted object stays before it is collected.
    pub grace: Duration,
}

impl Scenario {
    /// Reordering the random draws here changes what every seed means.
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
        // Keys, compaction and clean elections together would be too rare if each were drawn alone.
        let compacts_and_deletes = random.random_ratio(1, 6);
        let keys = compacts_and_deletes || (maintenance.is_some() && random.random());
        let unclean_elections = !compacts_and_deletes && random.random();
        Self {
            maintenance,
            keys,
            // A cleaner may drop a record for a later one that an unclean election then undoes.
            // Only a mirror repairs that, so with such elections the archive must be compacted.
            bucket_compacts: keys
                && maintenance.is_some()
                && (unclean_elections || random.random()),
            follows_broker: keys && !unclean_elections && random.random(),
            loses_manifests: random.random_ratio(1, 4),
            lossless: random.random(),
            unclean_elections,
            compaction: compacts_and_deletes || random.random_ratio(if keys { 2 } else { 1 }, 5),
            recreates_topic: random.random_ratio(1, 5),
            trims: random.random_ratio(1, 4),
            accepts_gaps: random.random(),
            configs_readable: random.random_ratio(2, 3),
            faults_per_hundred: [0, 5, 20][random.random_range(0..3)],
            local_retention: Retention::default(),
            cluster_offloaders: 0,
        }
    }

    /// The same faults, for offloaders without pins. Only eviction then keeps them from losing records.
    pub fn with_cluster_offloaders(self, random: &mut StdRng) -> Self {
        Self { cluster_offloaders: random.random_range(2..=3), lossless: self.evicts(), ..self }
    }

    /// The same faults, with eviction in place of the brokers' retention. No gap may then remain,
    /// however long the sidecars are away.
    pub fn with_eviction(self, random: &mut StdRng) -> Self {
        let maintenance = Maintenance { retention: Retention::default(), grace: Duration::ZERO };
        Self {
            local_retention: match random.random() {
                true => Retention { age: Some(Duration::ZERO), bytes: None },
                false => Retention { age: None, bytes: Some(random.random_range(0..1500)) },
            },
            maintenance: self.maintenance.or(Some(maintenance)),
            lossless: true,
            compaction: false,
            keys: false,
            bucket_compacts: false,
            follows_broker: false,
            ..self
        }
    }

    pub fn evicts(&self) -> bool {
        !self.local_retention.is_unlimited()
    }

    /// Whether the topic behaves as under `cleanup.policy=compact,delete`, with clean elections.
    pub fn compacts_and_deletes(&self) -> bool {
        self.keys && self.compaction && !self.unclean_elections
    }

    pub fn policies(&self) -> Rules<Policy> {
        let retention =
            self.maintenance.map(|maintenance| maintenance.retention).unwrap_or_default();
        Rules::always(Policy {
            retention,
            local_retention: self.local_retention,
            ..if self.bucket_compacts {
                compacting(Duration::from_secs(2))
            } else {
                Policy { never_compacts: !self.follows_broker, ..Policy::default() }
            }
        })
    }
}
