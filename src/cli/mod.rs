//! The command line. Exit 0: done. 1: failed, or found a problem. 2: bad usage or config.

mod accept_gap;
mod check;
mod demo;
mod dump;
mod ls;
mod maintain;
mod offload;
mod remove;
mod repair;
mod restore;
mod run;
mod serve;
mod service;
mod shred;
mod size;
mod status;
mod trim;
mod verify;

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Args, CommandFactory, Parser, Subcommand};
use indicatif::{ProgressBar, ProgressStyle};
use service::{KnownGroups, become_service};
use tracing_subscriber::EnvFilter;

use crate::archive::store::{Options, Store, StoreUrl};
use crate::archive::{Archive, Partition, Topic, Topics};
use crate::config::{Config, LogFormat};
use crate::error::{Error, ErrorKind, Result};
use crate::format::{PartitionIndex, Timestamp};
use crate::runtime::Ambient;
use crate::shred::Keys;
use crate::wire::Address;
use crate::words::count;

/// Enough for commands that read each chunk once, and a few requests ahead.
pub(crate) const SMALL_CACHE: u64 = 128 << 20;

const KEY_STORE_PREFIX: &str = "FROSTLINE_KEY_STORE_";

/// Years of Kafka history in object storage, with no broker plugin
#[derive(Parser)]
#[command(name = "frostline", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    shared: Shared,
}

#[derive(Args)]
#[command(next_help_heading = "Options for every command")]
struct Shared {
    /// A TOML file; flags override it
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// s3://, gs:// or az://BUCKET/PREFIX, or file:///DIRECTORY
    #[arg(long, global = true, value_name = "URL")]
    store: Option<StoreUrl>,
    /// Where pins, the cache and other local state go [default: frostline-data]
    #[arg(long, global = true, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Where a running role shows its status page, metrics and health, and where `status` asks
    #[arg(long, global = true, value_name = "ADDR")]
    admin: Option<Address>,
    /// How to write logs, which go to standard error
    #[arg(long, global = true, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
}

#[derive(Subcommand)]
enum Command {
    /// Do the whole job on sample data, with no set-up
    Demo,
    /// Run every role in the config; with none, a one-node log that tiers itself
    Run(run::Arguments),
    /// Upload a broker's committed segments to the store
    Offload(offload::Arguments),
    /// Serve the archive to Kafka clients, alone or in front of a cluster
    Serve(serve::Arguments),
    /// Apply retention, compact, merge, and delete unlisted objects
    Maintain(maintain::Arguments),
    /// Try the config, the stores and the log dirs before a first start
    Check(check::Arguments),
    /// Show how far each partition is archived; exits 1 on problems
    Status(status::Arguments),
    /// Estimate disk and cost, with and without tiering
    Size(size::Arguments),
    /// List the archived partitions
    Ls(ls::Arguments),
    /// Check manifests against objects; exits 1 on damage or gaps
    Verify(verify::Arguments),
    /// Rebuild lost or damaged manifests, indexes and topic files; a dry run without --yes
    Repair(repair::Arguments),
    /// Write partitions back as Kafka log directories
    Restore(restore::Arguments),
    /// Move a partition's start forward in the archive
    Trim(trim::Arguments),
    /// Let readers pass offsets that are lost, and keep what lies before them
    AcceptGap(accept_gap::Arguments),
    /// Delete all that the archive holds of a topic
    Remove(remove::Arguments),
    /// Destroy one subject's key, and so its records in every shredded topic
    Erase(shred::Erase),
    /// Wrap the key store under the current master key
    RotateKey,
    /// Print a local or remote segment
    Dump(dump::Arguments),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    if matches!(cli.command, Command::Offload(_)) {
        // Thousands of partitions would start hundreds of threads, whose heaps outlast them.
        builder.max_blocking_threads(16);
    }
    let result = builder.enable_all().build().map_err(Error::unavailable).and_then(|runtime| {
        // Spawned, because disk work may block a worker thread but not this one.
        let result = runtime.block_on(runtime.spawn(cli.run()));
        runtime.shutdown_background();
        result.map_err(Error::unavailable)?
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {error}");
            ExitCode::from(if error.kind() == ErrorKind::Usage { 2 } else { 1 })
        }
    }
}

impl Cli {
    async fn run(self) -> Result<()> {
        let Shared { config, store, data_dir, admin, log_format } = self.shared;
        let mut config = config.map_or(Ok(Config::default()), |path| Config::load(&path))?;
        config.store = store.or(config.store);
        config.data_dir = data_dir.or(config.data_dir);
        config.admin.listen = admin.or(config.admin.listen);
        if matches!(self.command, Command::Demo) {
            config.logging.level.get_or_insert("warn".into());
        }
        start_logging(
            log_format.unwrap_or(config.logging.format),
            config.logging.level.as_deref(),
        )?;
        match self.command {
            Command::Demo => demo::run().await,
            Command::Run(arguments) => arguments.run(config).await,
            Command::Offload(arguments) => arguments.run(config).await,
            Command::Serve(arguments) => arguments.run(config).await,
            Command::Maintain(arguments) => arguments.run(config).await,
            Command::Remove(arguments) => arguments.run(&config).await,
            Command::Erase(arguments) => arguments.run(&config).await,
            Command::RotateKey => shred::rotate_key(&config).await,
            Command::Check(arguments) => arguments.run(config).await,
            Command::Status(arguments) => arguments.run(&config).await,
            Command::Size(arguments) => arguments.run(),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "frostline", &mut script);
                say(String::from_utf8_lossy(&script).trim_end())
            }
            Command::Ls(arguments) => arguments.run(&config).await,
            Command::Verify(arguments) => arguments.run(&config).await,
            Command::Repair(arguments) => arguments.run(config).await,
            Command::Restore(arguments) => arguments.run(&config).await,
            Command::Trim(arguments) => arguments.run(&config).await,
            Command::AcceptGap(arguments) => arguments.run(&config).await,
            Command::Dump(arguments) => arguments.run(&config).await,
        }
    }
}

fn start_logging(format: LogFormat, level: Option<&str>) -> Result<()> {
    let level: tracing::Level = level
        .unwrap_or("info")
        .parse()
        .map_err(|_| Error::usage("logging.level must be error, warn, info, debug or trace"))?;
    // Libraries stay at warnings, since their debug output can hold request signatures.
    let filter = EnvFilter::new(format!("{},frostline={level}", level.min(tracing::Level::WARN)));
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    match format {
        LogFormat::Text => {
            logger.with_target(false).with_ansi(std::io::stderr().is_terminal()).try_init()
        }
        LogFormat::Json => logger.json().flatten_event(true).try_init(),
    }
    .map_err(Error::usage)
}

fn variables() -> Vec<(String, String)> {
    let all = std::env::vars_os();
    all.filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok())).collect()
}

fn open_store(url: &StoreUrl, options: &Options) -> Result<Store> {
    Store::open(url, &variables(), options)
}

pub(crate) fn open_archive(config: &Config, cache_bytes: u64) -> Result<Archive> {
    Ok(Archive::new(
        open_store(config.store()?, &config.storage()?)?,
        Ambient::system(),
        cache_bytes,
    ))
}

pub(crate) fn open_keys(config: &Config) -> Result<Option<Arc<Keys>>> {
    let Some(settings) = config.keys()? else { return Ok(None) };
    // The archive's class and encryption key may not exist in the key store's cloud.
    let options = Options { storage_class: None, encryption_key: None, ..config.storage()? };
    // If it has any variables of its own it takes no others, so that two identities never mix.
    let own = variables()
        .into_iter()
        .filter_map(|(name, value)| Some((name.strip_prefix(KEY_STORE_PREFIX)?.to_owned(), value)));
    let store = match Vec::from_iter(own) {
        own if own.is_empty() => open_store(&settings.store, &options)?,
        own => Store::open(&settings.store, &own, &options).map_err(|error| {
            error
                .remedy(format_args!("for the key store, each name begins with {KEY_STORE_PREFIX}"))
        })?,
    };
    Ok(Some(Keys::new(store, Ambient::system(), settings.masters, settings.erase_delay)))
}

/// The topic of that name, or all of them.
async fn choose_topics(config: &Config, name: Option<&str>) -> Result<(Archive, Topics)> {
    let archive = open_archive(config, SMALL_CACHE)?;
    archive.require().await?;
    let topics = match name {
        None => archive.topics().await?,
        Some(name) => {
            let topic = archive.topic(name).await?.ok_or_else(|| no_topic(name))?;
            Topics { found: vec![topic], unreadable: Vec::new() }
        }
    };
    Ok((archive, topics))
}

fn no_topic(name: &str) -> Error {
    Error::refused(format_args!("the archive has no topic {name}; `frostline ls` lists them"))
}

/// For a command that has done what it could for the other topics.
fn fail_with(errors: impl IntoIterator<Item = Error>) -> Result<()> {
    let messages: Vec<String> = errors.into_iter().map(|error| error.to_string()).collect();
    if messages.is_empty() { Ok(()) } else { Err(Error::refused(messages.join("\nerror: "))) }
}

async fn choose_partition(config: &Config, topic: &str, index: i32) -> Result<Partition> {
    let (archive, topics) = choose_topics(config, Some(topic)).await?;
    let id = topics
        .found
        .iter()
        .flat_map(Topic::archived_ids)
        .find(|id| id.index == PartitionIndex(index));
    id.map(|id| archive.partition(id))
        .ok_or_else(|| Error::refused(format_args!("{topic} has no partition {index}")))
}

/// Writes a line of the command's output. A reader that has seen enough ends the process quietly.
fn say(line: impl std::fmt::Display) -> Result<()> {
    match writeln!(std::io::stdout().lock(), "{line}") {
        Err(cause) if cause.kind() == std::io::ErrorKind::BrokenPipe => std::process::exit(141),
        written => written.map_err(|cause| Error::unavailable(cause).at("cannot write the output")),
    }
}

fn say_json(value: &impl serde::Serialize) -> Result<()> {
    say(serde_json::to_string_pretty(value).map_err(Error::unavailable)?)
}

/// Drawn only on a terminal.
fn progress_bar(template: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(0).with_style(style).with_finish(indicatif::ProgressFinish::AndClear)
}

/// In UTC, rounded up to the second.
fn date(time: Timestamp) -> String {
    jiff::Timestamp::from_second(time.0.saturating_add(999) / 1000)
        .map_or_else(|_| time.to_string(), |at| at.to_string())
}
