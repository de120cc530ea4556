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

/// Every so many seeds are run a second time, with eviction.
const EVICTING_EVERY: u64 = 4;

/// Runs one seed. Returns its event counts, and a digest of every call that the store saw.
fn run(seed: u64, evicts: bool) -> (EventCounts, u64) {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async { World::new(seed, evicts).run().await })
}

#[test]
fn the_promises_hold_under_every_seed() {
    let range = std::env::var("FROSTLINE_SEEDS").unwrap_or("0..1000".into());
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
            for evicts in
                [false].into_iter().chain(seed.is_multiple_of(EVICTING_EVERY).then_some(true))
            {
                let Ok((counts, _)) = std::panic::catch_unwind(|| run(seed, evicts)) else {
                    eprintln!("seed {seed} failed{}", if evicts { " with eviction" } else { "" });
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
    let run_all = || Vec::from_iter((0..4).map(|seed| run(seed, seed >= 2)));
    let runs = run_all();
    assert_eq!(runs, run_all());
    assert_ne!(runs[0].1, runs[1].1);
}
