//! `frostline restore`, in its three forms.

mod adopt;
mod cluster;
mod directories;

use std::path::PathBuf;

use super::ClusterFlag;
use crate::base::{Error, Result, Timestamp};
use crate::config::{Config, Size, Span, parse_time};
use crate::format::TopicId;
use crate::restore::cluster::{ConfigOverride, Rename};

const DIRECTORIES: &str = "Into a log dir";
const ADOPTION: &str = "To adopt the archive";
const CLUSTER: &str = "Into a running cluster";
/// Clap drops a `requires` whose target conflicts with a flag that was given. So each flag also names
/// those conflicts itself, or it would be ignored.
const NOT_WITH_ADOPT: [&str; 8] = [
    "cluster",
    "topic",
    "partitions",
    "topic_id",
    "to_time",
    "from_offset",
    "to_offset",
    "keep_epochs",
];

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Part {
    Topics,
    Acls,
    Records,
    Groups,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    login: ClusterFlag,
    /// Where the partition directories go
    #[arg(long, value_name = "DIR", conflicts_with = "cluster")]
    into: Option<PathBuf>,
    /// Only this topic. Into a cluster, it may be a pattern, and may be repeated
    #[arg(id = "topic", long, value_name = "NAME", allow_hyphen_values = true)]
    topics: Vec<String>,
    /// Start at the first record at or after this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    from_time: Option<Timestamp>,
    /// Stop before the first record at or after this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    to_time: Option<Timestamp>,

    /// Only this partition; may be repeated
    #[arg(long = "partition", value_name = "N", requires_all = ["topic", "into"], conflicts_with = "cluster", help_heading = DIRECTORIES)]
    partitions: Vec<i32>,
    /// The id that the new cluster gave the topic
    #[arg(long, value_name = "ID", requires_all = ["topic", "into"], conflicts_with = "cluster", allow_hyphen_values = true, help_heading = DIRECTORIES)]
    topic_id: Option<TopicId>,
    /// Start at the batch that holds this offset
    #[arg(long, value_name = "OFFSET", requires = "into", conflicts_with = "cluster", help_heading = DIRECTORIES)]
    from_offset: Option<i64>,
    /// Stop before this offset
    #[arg(long, value_name = "OFFSET", requires = "into", conflicts_with = "cluster", help_heading = DIRECTORIES)]
    to_offset: Option<i64>,
    /// Keep leader epochs, for a cluster whose controller survived
    #[arg(long, requires = "into", conflicts_with = "cluster", help_heading = DIRECTORIES)]
    keep_epochs: bool,
    /// The size of each segment file, and of the steps that a restore resumes at
    #[arg(long, value_name = "SIZE", default_value = "256MiB", requires = "into", conflicts_with = "cluster", help_heading = DIRECTORIES)]
    segment_bytes: Size,

    /// Make a stopped broker's empty partitions continue the archive, and fence the old cluster
    #[arg(long, requires = "into", conflicts_with_all = NOT_WITH_ADOPT, help_heading = ADOPTION)]
    adopt: bool,
    /// Do it; without this, only print the plan
    #[arg(long, requires = "adopt", conflicts_with_all = NOT_WITH_ADOPT, help_heading = ADOPTION)]
    yes: bool,
    /// How long to watch for the old cluster's writes [default: until its next upload is overdue]
    #[arg(long, value_name = "DURATION", requires = "adopt", conflicts_with_all = NOT_WITH_ADOPT, help_heading = ADOPTION)]
    watch: Option<Span>,

    /// The parts to restore, separated by commas [default: all]
    #[arg(long, value_name = "PARTS", value_delimiter = ',', conflicts_with = "into", help_heading = CLUSTER)]
    only: Vec<Part>,
    /// Only the groups that match this pattern; may be repeated
    #[arg(long = "group", value_name = "GLOB", conflicts_with = "into", help_heading = CLUSTER)]
    groups: Vec<String>,
    /// Such as orders=orders-copy or '*=old.*'; may be repeated
    #[arg(long = "rename", value_name = "OLD=NEW", conflicts_with = "into", allow_hyphen_values = true, help_heading = CLUSTER)]
    renames: Vec<Rename>,
    /// For the topics that are created [default: as it was]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i16).range(1..), conflicts_with = "into", help_heading = CLUSTER)]
    replication_factor: Option<i16>,
    /// For the topics that are created, in place of the saved config; may be repeated
    #[arg(long = "topic-config", value_name = "KEY=VALUE", conflicts_with = "into", help_heading = CLUSTER)]
    topic_configs: Vec<ConfigOverride>,
    /// The most bytes to produce in a second
    #[arg(long, value_name = "SIZE", conflicts_with = "into", help_heading = CLUSTER)]
    rate: Option<Size>,
    /// Use the topics, ACLs and groups as they were saved by this time [default: the newest]
    #[arg(long, value_name = "TIME", value_parser = parse_time, conflicts_with = "into", help_heading = CLUSTER)]
    metadata_time: Option<Timestamp>,
    /// Only print the plan. An adoption does so unless it has --yes
    #[arg(long, conflicts_with = "into", help_heading = CLUSTER)]
    dry_run: bool,
    /// Print the summary as JSON
    #[arg(long, conflicts_with = "into", help_heading = CLUSTER)]
    json: bool,
}

impl Arguments {
    pub async fn run(self, mut config: Config) -> Result<()> {
        let backwards =
            |from: Option<i64>, to: Option<i64>| from.zip(to).is_some_and(|(from, to)| from > to);
        if backwards(self.from_offset, self.to_offset)
            || backwards(self.from_time.map(|t| t.0), self.to_time.map(|t| t.0))
        {
            return Err(Error::usage("the range to restore ends before it starts"));
        }
        match &self.into {
            Some(into) if self.adopt => self.adopt(&config, into).await,
            Some(into) => self.write_directories(&config, into).await,
            // A config's brokers are usually the old cluster's, so they are never the default.
            None if self.login.cluster.is_empty() => {
                Err(Error::usage("say where to restore: --cluster ADDR, or --into DIR"))
            }
            None => {
                config.set_bootstrap(self.login.cluster.clone());
                self.restore_cluster(&config).await
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;

    #[test]
    fn a_flag_is_refused_in_every_form_that_would_ignore_it() {
        let forms = ["--cluster a:1", "--into d --topic t", "--into d --adopt"];
        let only_in = [
            ("--only topics|--group g|--rename a=b|--replication-factor 1|--topic-config a=b", 0),
            ("--rate 1MiB|--metadata-time 0|--dry-run|--json", 0),
            ("--partition 0|--from-offset 0|--to-offset 1|--keep-epochs", 1),
            ("--topic-id ZnJvc3RsaW5lLXRlc3RzIQ", 1),
            ("--yes|--watch 1s", 2),
        ];
        let parses = |line: String| {
            let command = Arguments::augment_args(clap::Command::new("restore"));
            command.no_binary_name(true).try_get_matches_from(line.split(' ')).is_ok()
        };
        for (flags, own) in only_in {
            for flag in flags.split('|') {
                let accepted = forms.map(|form| parses(format!("{form} {flag}")));
                assert_eq!(accepted, [0, 1, 2].map(|form| form == own), "{flag}");
            }
        }
        for flag in ["--adopt", "--segment-bytes 1MiB", "--topic t --partition 0"] {
            assert!(!parses(format!("--cluster a:1 {flag}")), "{flag}");
        }
    }
}
