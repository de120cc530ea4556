//! The binary against real Kafka, MinIO and stock clients. Run these with `scripts/test`.
#![allow(clippy::disallowed_methods, reason = "real servers run on the real clock")]
#![cfg(test)]

#[path = "../support/mod.rs"]
mod support;

mod adoption;
mod certificates;
mod chart;
mod clouds;
mod cluster;
mod commands;
mod comparison;
mod compatibility;
mod consumer_protocol;
mod copy;
mod deletions;
mod drill;
mod embedded;
mod embedded_archive;
mod embedded_configs;
mod embedded_faults;
mod embedded_limits;
mod encryption;
mod eviction;
mod eviction_cluster;
mod export;
mod gaps;
mod histories;
mod holes;
mod leaks;
mod library;
mod lifecycle;
mod limits;
mod login;
mod managed;
mod operate;
mod proxy;
mod proxy_apis;
mod proxy_cluster;
mod proxy_restart;
mod released;
mod repair;
mod replay;
mod restore;
mod security;
mod serve;
mod sidecar_pod;
mod slow_consumers;
