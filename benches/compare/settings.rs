//! What the environment may change.

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
/// The smallest size at which the targets apply.
pub const FULL_SIZE: u64 = GIB;
pub const FULL_RUNS: usize = 3;
/// A virtual machine's speed drifts too much for a median of three.
const DEFAULT_RUNS: usize = 5;

fn number(name: &str, least: u64) -> Option<u64> {
    let parsed = std::env::var(name).ok()?.parse().ok().filter(|&number| number >= least);
    Some(parsed.unwrap_or_else(|| panic!("{name} must be a whole number, {least} or more")))
}

/// The bytes of values in one run.
pub fn size() -> u64 {
    number("FROSTLINE_BENCH_MIB", 32).map_or(FULL_SIZE, |mebibytes| mebibytes * MIB)
}

pub fn runs() -> usize {
    number("FROSTLINE_BENCH_RUNS", 1).map_or(DEFAULT_RUNS, |runs| runs as usize)
}

/// A count that a target names, reduced for a trial at a smaller size.
pub fn scaled(full: u64) -> u64 {
    (full * size().min(FULL_SIZE)).div_ceil(FULL_SIZE)
}
