//! The command line. Exit 0: done. 1: failed, or found a problem. 2: bad usage or config.

mod accept_gap;
mod check;
mod demo;
mod dump;
mod erase;
mod export;
mod ls;
mod maintain;
mod offload;
mod output;
mod remove;
mod repair;
mod restore;
mod rotate_key;
mod run;
mod serve;
mod size;
mod status;
mod trim;
mod verify;

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, Parser, Subcommand};
use tracing_subscriber::EnvFilter;

use crate::base::{Error, ErrorKind, IoContext, Result, blocking, start_background_threads};
use crate::config::{Config, LogFormat};
use crate::protocol::Address;
use crate::store::StoreUrl;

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

/// For the commands that can use Frostline's own login.
#[derive(Args)]
struct ClusterFlag {
    /// The cluster's brokers, separated by commas; the login is under [cluster] in the config
    #[arg(long, value_name = "ADDR", value_delimiter = ',')]
    cluster: Vec<Address>,
}

#[derive(Subcommand)]
enum Command {
    /// Do the whole job on sample data, with no set-up
    Demo,
    /// Run every role in the config; with none, a one-node log that tiers itself
    Run(run::Arguments),
    /// Upload committed records to the store, from a broker's disk or from a cluster
    Offload(offload::Arguments),
    /// Serve the archive to Kafka clients, alone or in front of a cluster
    Serve(serve::Arguments),
    /// Apply retention, compact and merge; with --cluster, also evict from the brokers
    Maintain(maintain::Arguments),
    /// Try the config, the stores, the login and the log dirs before a first start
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
    /// Recover topics, ACLs, records and groups, into a cluster or a log dir
    Restore(Box<restore::Arguments>),
    /// Write a topic's committed records as JSON Lines or Parquet, by key and time
    Export(Box<export::Arguments>),
    /// Move a partition's start forward in the archive
    Trim(trim::Arguments),
    /// Let readers pass offsets that are lost, and keep what lies before them
    AcceptGap(accept_gap::Arguments),
    /// Delete all that the archive holds of a topic
    Remove(remove::Arguments),
    /// Destroy one subject's key, and so its records in every shredded topic
    Erase(erase::Erase),
    /// Wrap the archive's keys and the key store under the current master keys
    RotateKey,
    /// Print a local or remote segment
    Dump(dump::Arguments),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command into a directory
    ManPages { dir: PathBuf },
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let result = cli.command.runtime().enable_all().build().map_err(Error::unavailable).and_then(
        |runtime| {
            // Spawned, so that the command and its `blocking` disk work run on a worker thread.
            let result = runtime.block_on(runtime.spawn(cli.run()));
            runtime.shutdown_background();
            result?
        },
    );
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {error}");
            ExitCode::from(if error.kind() == ErrorKind::Usage { 2 } else { 1 })
        }
    }
}

impl Command {
    fn runtime(&self) -> tokio::runtime::Builder {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        if matches!(self, Self::Offload(_)) {
            // Thousands of partitions would start hundreds of threads, and the allocator keeps
            // their memory after they end.
            builder.max_blocking_threads(16);
        }
        builder
    }

    /// Whether it is a role that may share a machine with a broker.
    fn has_background_work(&self) -> bool {
        matches!(self, Self::Run(_) | Self::Offload(_) | Self::Serve(_) | Self::Maintain(_))
    }
}

impl Cli {
    async fn run(self) -> Result<()> {
        let Shared { config, store, data_dir, admin, log_format } = self.shared;
        let mut config =
            config.map_or(Ok(Config::default()), |path| blocking(|| Config::load(&path)))?;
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
        if self.command.has_background_work() {
            start_background_threads(self.command.runtime(), config.background_nice()?)?;
        }
        match self.command {
            Command::Demo => demo::run().await,
            Command::Run(arguments) => arguments.run(config).await,
            Command::Offload(arguments) => arguments.run(config).await,
            Command::Serve(arguments) => arguments.run(config).await,
            Command::Maintain(arguments) => arguments.run(config).await,
            Command::Remove(arguments) => arguments.run(&config).await,
            Command::Erase(arguments) => arguments.run(&config).await,
            Command::RotateKey => rotate_key::run(&config).await,
            Command::Check(arguments) => arguments.run(config).await,
            Command::Status(arguments) => arguments.run(config).await,
            Command::Size(arguments) => arguments.run(),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "frostline", &mut script);
                output::print_line(String::from_utf8_lossy(&script).trim_end())
            }
            Command::ManPages { dir } => {
                let written = std::fs::create_dir_all(&dir)
                    .and_then(|()| clap_mangen::generate_to(Self::command(), &dir));
                written.doing("write to", &dir)
            }
            Command::Ls(arguments) => arguments.run(&config).await,
            Command::Verify(arguments) => arguments.run(&config).await,
            Command::Repair(arguments) => arguments.run(config).await,
            Command::Restore(arguments) => arguments.run(config).await,
            Command::Export(arguments) => arguments.run(&config).await,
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
    .map_err(|cause| Error::usage(cause.to_string()).caused_by(cause))
}
