//! The `frostline` binary beside Kafka and beside the store's own limits. Run it with
//! `scripts/bench`. Exit 1 means that a part broke or read wrong bytes, not that it missed a target.

#![allow(clippy::disallowed_methods, reason = "real servers run on the real clock")]
#[expect(dead_code, reason = "the end-to-end tests use the rest")]
#[allow(clippy::unwrap_used, reason = "it is test code")]
#[path = "../../tests/support/mod.rs"]
mod support;

mod bare;
mod batch;
mod consumer;
mod data;
mod json;
mod kafka;
mod measure;
mod minio;
mod parts;
mod producer;
mod product;
mod relay;
mod report;
mod settings;
mod topics;

use std::process::ExitCode;
use std::time::Instant;

use measure::Ticks;
use parts::PARTS;

/// The product's allocator, so that the bare contestants have it too.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let mut names: Vec<String> = std::env::args().skip(1).collect();
    if names.first().is_some_and(|name| name == relay::ARGUMENT) {
        relay::main(&names[1..]);
    }
    // `cargo test --all-targets` runs this too, but only `cargo bench` passes the flag.
    if names.pop_if(|last| last == "--bench").is_none() {
        eprintln!("This is the benchmark, not a test; run it with scripts/bench.");
        return ExitCode::SUCCESS;
    }
    let known: Vec<_> = PARTS.iter().map(|&(name, _)| name).collect();
    if let Some(unknown) = names.iter().find(|name| !known.contains(&name.as_str())) {
        eprintln!("error: there is no part called {unknown}; choose from {}", known.join(", "));
        return ExitCode::from(2);
    }
    report::begin();
    let mut targets = Vec::new();
    let mut failed = Vec::new();
    for (name, run) in PARTS {
        if !names.is_empty() && !names.iter().any(|chosen| chosen == name) {
            continue;
        }
        println!("## {name}\n");
        let started = Instant::now();
        let ticks = Ticks::now();
        match std::panic::catch_unwind(run) {
            Ok(found) => {
                report::targets(&found);
                targets.extend(found);
            }
            Err(_) => {
                println!("FAILED, and so unmeasured. Standard error says why.\n");
                failed.push(*name);
            }
        }
        let stolen = ticks.share_stolen_since() * 100.0;
        println!("A hypervisor took {stolen:.0}% of the cores' time during this part.\n");
        eprintln!("{name} took {:.0?}", started.elapsed());
    }
    if names.len() != 1 {
        println!("## All targets\n");
        report::targets(&targets);
    }
    if failed.is_empty() {
        return ExitCode::SUCCESS;
    }
    println!("These parts FAILED: {}.", failed.join(", "));
    ExitCode::FAILURE
}
