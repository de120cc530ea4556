//! `frostline size`

use super::output::{Column, print_json, print_line, table};
use crate::app::estimate::Workload;
use crate::base::words::count;
use crate::base::{Error, Result};
use crate::config::{Size, Span};

fn parse_amount(text: &str) -> Result<f64> {
    let number = text.replace('_', "").parse().ok().filter(|number| (0.0..1e15).contains(number));
    number.ok_or_else(|| Error::usage("write a number such as 50000 or 0.023, with no commas"))
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Messages a second, over the whole cluster
    #[arg(long, value_name = "N", value_parser = parse_amount)]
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
    /// How many times smaller producers make messages: 4 for a quarter
    #[arg(long, value_name = "RATIO", default_value_t = 1.0, value_parser = parse_amount)]
    compression: f64,
    /// How many times smaller Frostline makes the brokers' files, as `ls` shows
    #[arg(long, value_name = "RATIO", default_value_t = 1.0, value_parser = parse_amount)]
    store_compression: f64,
    /// Partitions that share the messages; each costs requests
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    partitions: u32,
    /// The sidecars' offload.max_lag
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    max_lag: Span,
    /// Brokers that share the disk [default: as many as --replication]
    #[arg(long, value_name = "N")]
    brokers: Option<u32>,
    /// How long brokers keep records with tiering
    #[arg(long, value_name = "DURATION", default_value = "6h")]
    local_retention: Span,
    /// For a GB of broker disk and a month
    #[arg(long, value_name = "PRICE", default_value_t = 0.08, value_parser = parse_amount)]
    disk_price: f64,
    /// For a GB of object storage and a month
    #[arg(long, value_name = "PRICE", default_value_t = 0.023, value_parser = parse_amount)]
    store_price: f64,
    /// For 1,000 PUTs or LISTs
    #[arg(long, value_name = "PRICE", default_value_t = 0.005, value_parser = parse_amount)]
    put_price: f64,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let workload = Workload {
            rate: self.rate,
            message_size: self.message_size.0,
            retention: self.retention.0,
            replication: self.replication,
            compression: self.compression,
            store_compression: self.store_compression,
            partitions: self.partitions,
            max_lag: self.max_lag.0,
            brokers: self.brokers,
            local_retention: self.local_retention.0,
            disk_price: self.disk_price,
            store_price: self.store_price,
            put_price: self.put_price,
        };
        let estimate = workload.estimate()?;
        if self.json {
            return print_json(&estimate);
        }
        // Disks and buckets are sold in powers of ten.
        let size = |bytes| bytesize::ByteSize(bytes).display().si().to_string();
        let footprints = [&estimate.without_tiering, &estimate.with_tiering];
        let rows = [
            (String::new(), ["Without tiering", "With tiering"].map(String::from)),
            ("Broker disk".into(), footprints.map(|footprint| size(footprint.disk_bytes))),
            (
                format!("  on each of {}", estimate.brokers),
                footprints.map(|footprint| size(footprint.disk_bytes_per_broker)),
            ),
            ("Archived records".into(), footprints.map(|footprint| size(footprint.archived_bytes))),
            ("Object storage".into(), footprints.map(|footprint| size(footprint.store_bytes))),
            (
                "Requests a month".into(),
                footprints.map(|footprint| footprint.monthly_requests.to_string()),
            ),
            (
                "Cost a month".into(),
                footprints.map(|footprint| format!("{:.2}", footprint.monthly_cost)),
            ),
        ];
        let rows = rows.map(|(label, [without, with])| [label, without, with]);
        table([Column::Left(16), Column::Right(16), Column::Right(14)], rows)
            .iter()
            .try_for_each(print_line)?;
        print_line(format_args!(
            "\n{} a second in {}, {} on brokers with tiering, at {} for a GB of disk and {} in the store.\nNot counted: free space on the disks, reads, and traffic between zones.",
            size(estimate.bytes_per_second),
            count(self.partitions.into(), "partition"),
            Span(self.local_retention.0.min(self.retention.0)),
            self.disk_price,
            self.store_price
        ))
    }
}
