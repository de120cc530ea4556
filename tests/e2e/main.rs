//! The binary against real Kafka, MinIO and stock clients. Run these with `scripts/test`.
#![cfg(test)]

#[path = "../support/mod.rs"]
mod support;

mod clouds;
mod cluster;
mod commands;
mod comparison;
mod compatibility;
mod deletions;
mod embedded;
mod embedded_configs;
mod embedded_faults;
mod embedded_limits;
mod gaps;
mod holes;
mod lifecycle;
mod limits;
mod operate;
mod proxy;
mod proxy_cluster;
mod released;
mod replay;
mod restore;
mod security;
mod serve;
mod slow_consumers;
