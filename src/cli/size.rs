//! `frostline size`

use std::time::Duration;

use serde::Serialize;

use super::{say, say_json};
use crate::config::{Size, Span};
use crate::error::{Error, Result};

const MONTH: Duration = Duration::from_secs(730 * 3600);
const GIGABYTE: f64 = 1e9;
const PART_BYTES: f64 = (8 << 20) as f64;

fn amount(text: &str) -> Result<f64> {
    let number = text.replace('_', "").parse().ok().filter(|number| (0.0..1e15).contains(number));
    number.ok_or_else(|| Error::usage("write a number such as 50000 or 0.023, with no commas"))
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Messages a second, over the whole cluster
    #[arg(long, value_name = "N", value_parser = amount)]
    rate: f64,
    /// Before compression
    #[arg(long, value_name = "SIZE")]
    message_size: Size,
    /// How long history is kept
    #[arg(long, value_name = "DURATION")]
    retention: Span,
    /// Copies on the brokers; the bucket holds one
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    replication: u32,
    /// How many times smaller messages become: 4 for a quarter
    #[arg(long, value_name = "RATIO", default_value_t = 1.0, value_parser = amount)]
    compression: f64,
    /// Brokers that share the disk [default: as many as --replication]
    #[arg(long, value_name = "N")]
    brokers: Option<u32>,
    /// How long brokers keep records with tiering
    #[arg(long, value_name = "DURATION", default_value = "6h")]
    local_retention: Span,
    /// For a GB of broker disk and a month
    #[arg(long, value_name = "PRICE", default_value_t = 0.08, value_parser = amount)]
    disk_price: f64,
    /// For a GB of object storage and a month
    #[arg(long, value_name = "PRICE", default_value_t = 0.023, value_parser = amount)]
    store_price: f64,
    /// For 1,000 uploads of 8 MiB
    #[arg(long, value_name = "PRICE", default_value_t = 0.005, value_parser = amount)]
    put_price: f64,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Plan {
    disk_bytes: u64,
    disk_bytes_per_broker: u64,
    store_bytes: u64,
    monthly_cost: f64,
}

#[derive(Serialize)]
struct Estimate {
    bytes_per_second: u64,
    brokers: u32,
    without_tiering: Plan,
    with_tiering: Plan,
}

impl Arguments {
    fn estimate(&self) -> Result<Estimate> {
        let brokers = self.brokers.unwrap_or(self.replication);
        if self.compression < 1.0 {
            return Err(Error::usage(
                "--compression is how many times smaller messages become, so at least 1: write 4 for a quarter",
            ));
        }
        if brokers < self.replication {
            return Err(Error::usage("--brokers must be at least --replication"));
        }
        let flow = self.rate * self.message_size.0 as f64 / self.compression;
        let written_in = |time: Duration| flow * time.as_secs_f64();
        if written_in(self.retention.0) * f64::from(self.replication) >= u64::MAX as f64 {
            return Err(Error::usage("that is more than 18 EB; check --rate and --message-size"));
        }
        let plan = |on_disk: Duration, store: f64, puts: f64| {
            let disk = written_in(on_disk) * f64::from(self.replication);
            let cost = (disk * self.disk_price + store * self.store_price) / GIGABYTE
                + puts / 1000.0 * self.put_price;
            let [disk_bytes, disk_bytes_per_broker, store_bytes] =
                [disk, disk / f64::from(brokers), store].map(|bytes| bytes.round() as u64);
            Plan {
                disk_bytes,
                disk_bytes_per_broker,
                store_bytes,
                monthly_cost: (cost * 100.0).round() / 100.0,
            }
        };
        Ok(Estimate {
            bytes_per_second: flow.round() as u64,
            brokers,
            without_tiering: plan(self.retention.0, 0.0, 0.0),
            with_tiering: plan(
                self.local_retention.0.min(self.retention.0),
                written_in(self.retention.0),
                written_in(MONTH) / PART_BYTES,
            ),
        })
    }

    pub fn run(self) -> Result<()> {
        let estimate = self.estimate()?;
        if self.json {
            return say_json(&estimate);
        }
        // Disks and buckets are sold in powers of ten.
        let size = |bytes| bytesize::ByteSize(bytes).display().si().to_string();
        let plans = [&estimate.without_tiering, &estimate.with_tiering];
        let rows = [
            (String::new(), ["Without tiering", "With tiering"].map(String::from)),
            ("Broker disk".into(), plans.map(|plan| size(plan.disk_bytes))),
            (
                format!("  on each of {}", estimate.brokers),
                plans.map(|plan| size(plan.disk_bytes_per_broker)),
            ),
            ("Object storage".into(), plans.map(|plan| size(plan.store_bytes))),
            ("Cost a month".into(), plans.map(|plan| format!("{:.2}", plan.monthly_cost))),
        ];
        rows.iter().try_for_each(|(label, [without, with])| {
            say(format_args!("{label:18}{without:>16}{with:>16}"))
        })?;
        say(format_args!(
            "\n{} a second, {} on brokers with tiering, at {} for a GB of disk and {} in the store.\nNot counted: free space on the disks, reads, and traffic between zones.",
            size(estimate.bytes_per_second),
            Span(self.local_retention.0.min(self.retention.0)),
            self.disk_price,
            self.store_price
        ))
    }
}
