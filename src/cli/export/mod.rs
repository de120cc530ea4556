//! `frostline export`

#[cfg(feature = "parquet")]
mod decoding;

use std::convert::Infallible;
use std::error::Error as _;
use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use base64::Engine;
use tokio::signal::unix::{SignalKind, signal};

use super::output::{exit_on_closed_pipe, fail_if_any, progress_bar};
use crate::app::export::{self, Output, OutputFormat};
use crate::base::words::{count, date, size};
use crate::base::{Error, Result, Timestamp};
use crate::config::{Config, parse_time};
use crate::export::{Progress, Selection};
use crate::format::{Offset, PartitionIndex};

/// A smaller number is a time in 1970, and was probably meant as seconds or as a date.
const SECONDS_BY_MISTAKE: i64 = 10_000_000_000;
const TICK: Duration = Duration::from_millis(200);
/// Without a terminal, progress is logged at every this many ticks.
const TICKS_PER_LOG: u64 = 50;

#[derive(clap::Args)]
pub struct Arguments {
    /// The topic, as `frostline ls` names it
    #[arg(long, value_name = "NAME")]
    topic: String,
    /// Only this partition
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(0..))]
    partition: Option<i32>,
    /// Only records with this key, byte for byte; repeat it for any of several
    #[arg(long, allow_hyphen_values = true)]
    key: Vec<OsString>,
    /// The same in base64, for a key that is not text
    #[arg(long, value_name = "KEY")]
    key_base64: Vec<String>,
    /// Only records with this header; repeat it to require several
    #[arg(long, value_name = "NAME=VALUE")]
    header: Vec<OsString>,
    /// Only records with this timestamp or a later one
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    from_time: Option<Timestamp>,
    /// Only records with an earlier timestamp
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    to_time: Option<Timestamp>,
    /// Start at this offset, in each partition
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i64).range(0..))]
    from_offset: Option<i64>,
    /// Stop before this offset
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i64).range(0..))]
    to_offset: Option<i64>,
    /// Only each key's last record in its partition, unless that is a tombstone
    #[arg(long)]
    latest: bool,
    /// [default: parquet if the output ends with .parquet, and otherwise jsonl]
    #[arg(long)]
    format: Option<OutputFormat>,
    /// A file; or for Parquet a directory, which later runs keep up to date
    #[arg(long, value_name = "PATH|URL", default_value = "-")]
    output: Output,
    #[cfg(feature = "parquet")]
    #[command(flatten)]
    decoding: decoding::Arguments,
}

fn split_header(header: &OsString) -> Result<(Vec<u8>, Vec<u8>)> {
    let bytes = header.as_encoded_bytes();
    let at = bytes.iter().position(|&byte| byte == b'=');
    let at = at.ok_or_else(|| Error::usage("write --header as NAME=VALUE"))?;
    Ok((bytes[..at].to_vec(), bytes[at + 1..].to_vec()))
}

impl Arguments {
    fn selection(&self) -> Result<Selection> {
        let Self { from_time, to_time, latest, .. } = *self;
        if from_time.zip(to_time).is_some_and(|(from, to)| from >= to) {
            return Err(Error::usage(
                "--to-time must be after --from-time, since a range excludes its end",
            ));
        }
        if self.from_offset.zip(self.to_offset).is_some_and(|(from, to)| from > to) {
            return Err(Error::usage("--to-offset must not be below --from-offset"));
        }
        let decode = |key| {
            let decoded = base64::engine::general_purpose::STANDARD.decode(key);
            decoded.map_err(|cause| Error::usage(cause.to_string()).at("--key-base64"))
        };
        let keys = self.key.iter().map(|key| Ok(key.clone().into_vec()));
        Ok(Selection {
            keys: keys.chain(self.key_base64.iter().map(decode)).collect::<Result<_>>()?,
            headers: self.header.iter().map(split_header).collect::<Result<_>>()?,
            from_time,
            to_time,
            from_offset: self.from_offset.map(Offset),
            to_offset: self.to_offset.map(Offset),
            latest,
        })
    }

    pub async fn run(self, config: &Config) -> Result<()> {
        let by_name = self.output.is_parquet_file().then_some(OutputFormat::Parquet);
        let format = self.format.or(by_name).unwrap_or(OutputFormat::Jsonl);
        let is_on_screen = matches!(self.output, Output::Standard) && io::stdout().is_terminal();
        if is_on_screen && format == OutputFormat::Parquet {
            return Err(Error::usage("Parquet is not for a terminal; add --output"));
        }
        #[cfg(feature = "parquet")]
        let decoders = self.decoding.decoders()?;
        #[cfg(not(feature = "parquet"))]
        let decoders = [None, None];
        let partition = self.partition.map(PartitionIndex);
        let job = export::open(config, &self.topic, partition, self.selection()?, decoders).await?;
        for (flag, time) in [("--from-time", self.from_time), ("--to-time", self.to_time)] {
            if let Some(time) = time.filter(|time| (1..SECONDS_BY_MISTAKE).contains(&time.0)) {
                job.progress.note(&flag, format!("{time} milliseconds is {}", date(time)));
            }
        }
        let result = tokio::select! {
            biased;
            error = interruption() => Err(error),
            result = export::run(&job, format, &self.output, config) => result,
            never = show_progress(&job.progress), if !is_on_screen => match never {},
        };
        let cause = result.as_ref().err().and_then(|error| error.source()?.downcast_ref());
        cause
            .filter(|_| matches!(self.output, Output::Standard))
            .inspect(|it| exit_on_closed_pipe(it));
        let failures = result?;
        let _ = writeln!(io::stderr(), "{}", summary(&job.progress));
        fail_if_any(failures)
    }
}

/// Catching the signals lets an unfinished file be removed.
async fn interruption() -> Error {
    match (signal(SignalKind::interrupt()), signal(SignalKind::terminate())) {
        (Ok(mut interrupt), Ok(mut terminate)) => {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            Error::unavailable("the export was stopped before its end")
        }
        (Err(cause), _) | (_, Err(cause)) => Error::unavailable(cause),
    }
}

fn amounts(progress: &Progress) -> String {
    let records = count(progress.records.load(Relaxed), "record");
    format!("{records} exported, {} read", size(progress.bytes_read.load(Relaxed)))
}

async fn show_progress(progress: &Progress) -> Infallible {
    let bar = progress_bar("{spinner} {elapsed} {msg}");
    let mut ticks = 0;
    loop {
        tokio::time::sleep(TICK).await;
        ticks += 1;
        bar.set_message(amounts(progress));
        if bar.is_hidden() && ticks % TICKS_PER_LOG == 0 {
            tracing::info!("{}", amounts(progress));
        }
    }
}

fn summary(progress: &Progress) -> String {
    let mut lines = Vec::from_iter(progress.notes().iter().map(|note| format!("note: {note}")));
    let mut totals = amounts(progress);
    for (number, noun, what) in [
        (&progress.undecoded, "value", "not decoded, and kept as raw bytes with an error"),
        (&progress.files_written, "file", "written"),
        (&progress.files_removed, "file", "removed"),
    ] {
        if let number @ 1.. = number.load(Relaxed) {
            totals += &format!("; {} {what}", count(number, noun));
        }
    }
    lines.push(totals);
    lines.join("\n")
}
