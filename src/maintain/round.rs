//! Visits every partition in the bucket, again and again.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use metrics::{counter, gauge};
use tokio::time::sleep;

use super::Action;
use super::visit::Visit;
use crate::archive::{Archive, PartitionId, Topic, UploadSettings, Uploads};
use crate::cleanup::{Merging, Policy};
use crate::error::{Error, ErrorKind, Result};
use crate::format::{Offset, Timestamp};
use crate::globs::Rules;
use crate::log::Disk;

const PARALLEL_PARTITIONS: usize = 8;

#[derive(Clone, Debug)]
pub struct Settings {
    pub policies: Rules<Policy>,
    pub interval: Duration,
    /// How long an object stays after it was found to be in no manifest.
    pub delete_grace: Duration,
    pub merging: Merging,
    pub cleaner_memory: u64,
    pub dry_run: bool,
    pub uploads: UploadSettings,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            policies: Rules::default(),
            interval: Duration::from_secs(300),
            delete_grace: Duration::from_secs(3600),
            merging: Merging { below: 16 << 20, up_to: 128 << 20 },
            cleaner_memory: 384 << 20,
            dry_run: false,
            uploads: UploadSettings::default(),
        }
    }
}

/// What became of one partition in one round, or of a topic that could not be read.
#[derive(Debug, Default)]
pub struct Outcome {
    pub name: String,
    pub partition: Option<PartitionId>,
    pub actions: Vec<Action>,
    pub warnings: Vec<&'static str>,
    pub errors: Vec<Error>,
    pub(super) unreconciled: bool,
}

/// A partition's start and generation. When either moves, objects were let go.
type Mark = (Offset, u64);

pub struct Maintainer {
    pub archive: Archive,
    pub(super) settings: Settings,
    pub(super) uploads: Arc<Uploads>,
    /// Held while compacting or merging, so that one partition at a time takes the memory.
    pub(super) rewriting: tokio::sync::Mutex<()>,
    /// When each partition's objects are next worth listing, unless its mark moves.
    pub(super) sweep_at: Mutex<HashMap<PartitionId, (Timestamp, Mark)>>,
}

impl Maintainer {
    /// `journal` is a directory for this process alone.
    pub fn new(
        archive: Archive,
        disk: Arc<dyn Disk>,
        journal: PathBuf,
        settings: Settings,
    ) -> Result<Self> {
        let uploads = Uploads::open(archive.clone(), &settings.uploads, disk, journal)?;
        Ok(Self {
            archive,
            settings,
            uploads,
            rewriting: Default::default(),
            sweep_at: Default::default(),
        })
    }

    /// Returns only if the store can never be used.
    pub async fn run(&self) -> Result<()> {
        let mut warned = HashSet::new();
        self.note_round();
        loop {
            let log = |outcome: Outcome| {
                let partition = &outcome.name;
                outcome.actions.iter().for_each(|action| tracing::info!(%partition, "{action}"));
                for warning in outcome
                    .warnings
                    .iter()
                    .filter(|&&warning| warned.insert((partition.clone(), warning)))
                {
                    tracing::warn!(%partition, "{warning}");
                }
                outcome
                    .errors
                    .iter()
                    .for_each(|error| tracing::error!(%partition, %error, "will try again"));
                Ok(())
            };
            match self.round(log).await {
                Err(error) if error.kind() == ErrorKind::Unsupported => return Err(error),
                Err(error) => {
                    counter!("frostline_maintain_errors_total").increment(1);
                    tracing::warn!(%error, "cannot maintain the archive yet");
                }
                Ok(()) => {}
            }
            sleep(self.archive.ambient.jitter(self.settings.interval)).await;
        }
    }

    /// One partition's failure is in its outcome, and holds up no other.
    pub async fn round(&self, mut report: impl FnMut(Outcome) -> Result<()>) -> Result<()> {
        self.archive.require().await?;
        if !self.settings.dry_run {
            self.archive.probe().await?;
        }
        let mut partitions = Vec::new();
        for name in self.archive.topic_names().await? {
            match self.archive.topics_named(&name).await {
                Ok(topics) => partitions.extend(
                    topics
                        .iter()
                        .flat_map(|topic| topic.partition_ids().map(|id| (topic.clone(), id))),
                ),
                Err(error) => {
                    counter!("frostline_maintain_errors_total").increment(1);
                    report(Outcome {
                        name: name.to_string(),
                        errors: vec![error],
                        ..Outcome::default()
                    })?;
                }
            }
        }
        let visits = futures::stream::iter(partitions).map(|(topic, id)| self.visit(topic, id));
        let (mut outcomes, mut unreconciled) = (visits.buffered(PARALLEL_PARTITIONS).boxed(), 0);
        while let Some(outcome) = outcomes.next().await {
            if !self.settings.dry_run {
                outcome.actions.iter().for_each(Action::record);
            }
            counter!("frostline_maintain_errors_total").increment(outcome.errors.len() as u64);
            unreconciled += u32::from(outcome.unreconciled);
            report(outcome)?;
        }
        gauge!("frostline_unreconciled_partitions").set(unreconciled);
        self.note_round();
        if self.settings.dry_run { Ok(()) } else { self.uploads.abort_abandoned().await }
    }

    fn note_round(&self) {
        gauge!("frostline_maintain_last_round_timestamp_seconds")
            .set(self.archive.ambient.now().0 as f64 / 1000.0);
    }

    async fn visit(&self, topic: Topic, id: PartitionId) -> Outcome {
        let name = format!("{}-{}", topic.public_name(), id.index);
        let mut outcome = Outcome { name, partition: Some(id.clone()), ..Outcome::default() };
        let (partition, policy) =
            (self.archive.partition(id), self.settings.policies.of(&topic.name));
        match partition.load().await {
            Ok(Some(snapshot)) => {
                let visit =
                    Visit { maintainer: self, partition, snapshot, policy, outcome: &mut outcome };
                visit.run(topic.shredding.is_some()).await;
            }
            Ok(None) => {}
            Err(error) => outcome.errors.push(error),
        }
        outcome
    }
}
