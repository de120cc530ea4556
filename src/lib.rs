//! Tiered storage for a stock Apache Kafka cluster. See the README for the commands.

// Each room imports only those above it.
mod error;
mod format;
mod globs;
mod runtime;

mod log;

mod archive;

mod replay;

mod maintain;
mod offload;

mod wire;

mod broker;

mod relay;

mod admin;
mod config;

#[doc(hidden)]
pub mod cli;

#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod fuzz;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod testing;
