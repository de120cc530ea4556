//! Estimates disk space and cost for a workload, with and without tiering.

use std::time::Duration;

use serde::Serialize;

use crate::base::{Error, Result};

const MONTH: Duration = Duration::from_secs(730 * 3600);
const GIGABYTE: f64 = 1e9;
const PART_BYTES: f64 = (8 << 20) as f64;

/// The flags of `frostline size`, whose help explains each one.
pub struct Workload {
    pub rate: f64,
    pub message_size: u64,
    pub retention: Duration,
    pub replication: u32,
    pub compression: f64,
    pub brokers: Option<u32>,
    pub local_retention: Duration,
    pub disk_price: f64,
    pub store_price: f64,
    pub put_price: f64,
}

/// The storage that a workload needs, and its cost.
#[derive(Serialize)]
pub struct Footprint {
    pub disk_bytes: u64,
    pub disk_bytes_per_broker: u64,
    pub store_bytes: u64,
    pub monthly_cost: f64,
}

#[derive(Serialize)]
pub struct Estimate {
    pub bytes_per_second: u64,
    pub brokers: u32,
    pub without_tiering: Footprint,
    pub with_tiering: Footprint,
}

impl Workload {
    pub fn estimate(&self) -> Result<Estimate> {
        let brokers = self.brokers.unwrap_or(self.replication);
        if self.compression < 1.0 {
            return Err(Error::usage(
                "--compression is how many times smaller messages become, so at least 1: write 4 for a quarter",
            ));
        }
        if brokers < self.replication {
            return Err(Error::usage("--brokers must be at least --replication"));
        }
        let bytes_per_second = self.rate * self.message_size as f64 / self.compression;
        let written_in = |time: Duration| bytes_per_second * time.as_secs_f64();
        if written_in(self.retention) * f64::from(self.replication) >= u64::MAX as f64 {
            return Err(Error::usage("that is more than 18 EB; check --rate and --message-size"));
        }
        let footprint = |on_disk: Duration, store: f64, puts: f64| {
            let disk = written_in(on_disk) * f64::from(self.replication);
            let cost = (disk * self.disk_price + store * self.store_price) / GIGABYTE
                + puts / 1000.0 * self.put_price;
            let [disk_bytes, disk_bytes_per_broker, store_bytes] =
                [disk, disk / f64::from(brokers), store].map(|bytes| bytes.round() as u64);
            Footprint {
                disk_bytes,
                disk_bytes_per_broker,
                store_bytes,
                monthly_cost: (cost * 100.0).round() / 100.0,
            }
        };
        Ok(Estimate {
            bytes_per_second: bytes_per_second.round() as u64,
            brokers,
            without_tiering: footprint(self.retention, 0.0, 0.0),
            with_tiering: footprint(
                self.local_retention.min(self.retention),
                written_in(self.retention),
                written_in(MONTH) / PART_BYTES,
            ),
        })
    }
}
