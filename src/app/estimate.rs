//! Estimates disk space and cost for a workload, with and without tiering.

use std::time::Duration;

use serde::Serialize;

use crate::archive::{MAX_UNCOPIED_APPENDS, UploadSettings};
use crate::base::{Error, Result};
use crate::maintain;

const MONTH: Duration = Duration::from_secs(730 * 3600);
const GIGABYTE: f64 = 1e9;
/// Kafka's default `segment.bytes`.
const BROKER_SEGMENT_BYTES: f64 = (1 << 30) as f64;
/// Two commits with their copies, a garbage note and two listings.
const REQUESTS_PER_MERGE: f64 = 7.0;

/// The flags of `frostline size`, whose help explains each one.
pub struct Workload {
    pub rate: f64,
    pub message_size: u64,
    pub retention: Duration,
    pub replication: u32,
    pub compression: f64,
    pub store_compression: f64,
    pub partitions: u32,
    pub max_lag: Duration,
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
    /// The size of the archived records, as Kafka stores them.
    pub archived_bytes: u64,
    pub store_bytes: u64,
    /// The PUTs and LISTs, which cost far more than other requests.
    pub monthly_requests: u64,
    pub monthly_cost: f64,
}

#[derive(Serialize)]
pub struct Estimate {
    pub bytes_per_second: u64,
    pub brokers: u32,
    pub without_tiering: Footprint,
    pub with_tiering: Footprint,
}

/// The requests that upload one object. A multipart upload is also begun and completed.
fn requests_to_upload(bytes: f64) -> f64 {
    let part_size = UploadSettings::default().part_size as f64;
    if bytes < part_size { 1.0 } else { (bytes / part_size).ceil() + 2.0 }
}

impl Workload {
    /// The PUTs and LISTs of a month, for a partition that gets `bytes` in it without a pause.
    fn requests_of_partition(&self, bytes: f64) -> f64 {
        let maintainer = maintain::Settings::default();
        let listings = MONTH.div_duration_f64(maintainer.sweep_interval);
        let rolls = bytes / BROKER_SEGMENT_BYTES;
        let messages = self.rate * MONTH.as_secs_f64() / f64::from(self.partitions);
        let intervals = MONTH.div_duration_f64(self.max_lag.max(Duration::from_secs(1)));
        // A file that rolls within `max_lag` is uploaded whole.
        let segments = intervals.min(messages).max(rolls);
        if segments == 0.0 {
            return listings;
        }
        let upload_each =
            |count: f64| count * requests_to_upload(bytes / self.store_compression / count);
        let copies = rolls + (segments - rolls) / (MAX_UNCOPIED_APPENDS + 1) as f64;
        let mut requests = upload_each(segments) + segments + copies + listings;
        if bytes / segments < maintainer.merging.below as f64 {
            let by_time = MONTH.div_duration_f64(maintainer.tail_merge_interval());
            let merges = by_time.max(bytes / maintainer.merging.up_to as f64).min(segments / 2.0);
            requests += upload_each(merges) + merges * REQUESTS_PER_MERGE;
        }
        requests
    }

    pub fn estimate(&self) -> Result<Estimate> {
        let brokers = self.brokers.unwrap_or(self.replication);
        if self.compression.min(self.store_compression) < 1.0 {
            return Err(Error::usage(
                "--compression and --store-compression are how many times smaller messages become, so at least 1: write 4 for a quarter",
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
        let footprint = |on_disk: Duration, archived: f64, puts: f64| {
            let store = archived / self.store_compression;
            let disk = written_in(on_disk) * f64::from(self.replication);
            let cost = (disk * self.disk_price + store * self.store_price) / GIGABYTE
                + puts / 1000.0 * self.put_price;
            let [disk_bytes, disk_bytes_per_broker, store_bytes] =
                [disk, disk / f64::from(brokers), store].map(|bytes| bytes.round() as u64);
            Footprint {
                disk_bytes,
                disk_bytes_per_broker,
                archived_bytes: archived.round() as u64,
                store_bytes,
                monthly_requests: puts.round() as u64,
                monthly_cost: (cost * 100.0).round() / 100.0,
            }
        };
        let partitions = f64::from(self.partitions);
        Ok(Estimate {
            bytes_per_second: bytes_per_second.round() as u64,
            brokers,
            without_tiering: footprint(self.retention, 0.0, 0.0),
            with_tiering: footprint(
                self.local_retention.min(self.retention),
                written_in(self.retention),
                partitions * self.requests_of_partition(written_in(MONTH) / partitions),
            ),
        })
    }
}
