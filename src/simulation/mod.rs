//! Runs the real offloader, maintainer and proxy against a model of a replicated partition, under
//! paused time and injected faults. All randomness comes from one seed, so a failure replays:
//!
//! ```text
//! FROSTLINE_SEEDS=417..418 cargo test --lib simulation
//! ```

mod checks;
mod cluster;
mod consumers;
mod scenario;
mod tables;
mod world;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use world::World;

/// How often each rare situation arose. The test fails if no seed reaches one of them.
type EventCounts = BTreeMap<&'static str, u64>;

/// What a seed is run with, beside its own faults.
#[derive(Clone, Copy, Debug, Default)]
struct Variant {
    evicts: bool,
    /// Offloaders read the cluster over the protocol, in place of most or all sidecars.
    fetches: bool,
}

impl Variant {
    /// Every seed is run plainly, and most a second time.
    fn all_of(seed: u64) -> impl Iterator<Item = Self> {
        let second = match seed % 8 {
            0 | 4 => Some(Self { evicts: true, fetches: false }),
            1 | 2 | 5 => Some(Self { evicts: false, fetches: true }),
            6 => Some(Self { evicts: true, fetches: true }),
            _ => None,
        };
        [Self::default()].into_iter().chain(second)
    }
}

/// Runs one seed. Returns its event counts, and a digest of every call that the store saw.
fn run(seed: u64, variant: Variant) -> (EventCounts, u64) {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async { World::new(seed, variant).run().await })
}

#[test]
fn the_promises_hold_under_every_seed() {
    let range = std::env::var("FROSTLINE_SEEDS").unwrap_or("0..300".into());
    let (first, end) = range.split_once("..").expect("FROSTLINE_SEEDS looks like 0..1000");
    let first: u64 = first.parse().unwrap();
    let end: u64 = end.parse().unwrap();
    let next_seed = AtomicU64::new(first);
    let failed = Mutex::new(Vec::new());
    let total = Mutex::new(EventCounts::new());
    let run_seeds = || {
        while let Some(seed) =
            Some(next_seed.fetch_add(1, Ordering::Relaxed)).filter(|&seed| seed < end)
        {
            for variant in Variant::all_of(seed) {
                let Ok((counts, _)) = std::panic::catch_unwind(|| run(seed, variant)) else {
                    eprintln!("seed {seed} failed as {variant:?}");
                    failed.lock().unwrap().push(seed);
                    break;
                };
                for (name, count) in counts {
                    *total.lock().unwrap().entry(name).or_default() += count;
                }
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(run_seeds);
        }
    });
    let failed = failed.into_inner().unwrap();
    let total = total.into_inner().unwrap();
    assert!(failed.is_empty(), "{} seeds failed: {failed:?}", failed.len());
    println!("{total:?}");
    if end - first >= 100 {
        for name in [
            "crash",
            "divergence",
            "restart",
            "repaired",
            "repaired past the copy",
            "older history kept",
            "gap",
            "gap filled",
            "page",
            "takeover",
            "withheld",
            "cleaned",
            "recreated",
            "trim",
            "expired",
            "compacted",
            "tombstone removed",
            "merged",
            "collected",
            "mirrored",
            "reader overtaken",
            "archive served",
            "consumer told to retry",
            "consumer reset",
            "accepted gap passed",
            "evicted",
            "fetched",
            "fetched from a follower",
            "eviction held by a transaction",
            "eviction held by a divergence",
            "table from both tiers",
            "table from the broker alone",
        ] {
            assert!(total.contains_key(name), "no seed reached {name:?}: {total:?}");
        }
    }
}

#[test]
fn a_seed_replays_call_for_call() {
    let run_all = || {
        Vec::from_iter(
            (0..6).map(|seed| run(seed, Variant { evicts: seed % 2 == 1, fetches: seed >= 4 })),
        )
    };
    let runs = run_all();
    assert_eq!(runs, run_all());
    assert_ne!(runs[0].1, runs[1].1);
}
