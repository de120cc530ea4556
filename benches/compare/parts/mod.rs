//! The comparisons. Each prints its method and figures, and returns its targets.

mod bypass;
mod cached;
mod cold;
mod compaction;
mod distant;
mod eviction;
mod export;
mod fetch;
mod idle;
mod impact;
mod offload;
mod produce;
mod proxy;
mod recovery;
mod requests;
mod scale;
mod sessions;
mod shredding;
mod tiered;

use crate::report::Target;

type Run = fn() -> Vec<Target>;

pub const PARTS: &[(&str, Run)] = &[
    ("offload", offload::run),
    ("fetch", fetch::run),
    ("requests", requests::run),
    ("cold", cold::run),
    ("distant", distant::run),
    ("tiered", tiered::run),
    ("cached", cached::run),
    ("proxy", proxy::run),
    ("bypass", bypass::run),
    ("sessions", sessions::run),
    ("produce", produce::run),
    ("idle", idle::run),
    ("eviction", eviction::run),
    ("recovery", recovery::run),
    ("export", export::run),
    ("impact", impact::run),
    ("scale", scale::run),
    ("compaction", compaction::run),
    ("shredding", shredding::run),
];
