//! A directory of Parquet files by topic and date, which each run makes equal to the archive.

mod columns;
mod file_records;
mod files;
mod partition;
mod state;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};

pub use self::files::OutputDirectory;
use self::files::TopicDirectory;
use self::partition::{PartitionExport, Run};
use self::state::{Checksum, PartitionState, Settings};
use crate::archive::PartitionId;
use crate::base::{Error, ErrorKind, Result, blocking};
use crate::export::decode::{Decoder, SchemaId};
use crate::export::{Export, PARALLEL_PARTITIONS, PARALLEL_PLANS};
use crate::store::Version;

const SETTINGS: &str = "settings";
/// The runs of single partitions share a directory, and begin again if another changes its columns.
const ATTEMPTS_FOR_ONE_PARTITION: u32 = 10;
const MAX_BACKOFF: Duration = Duration::from_secs(10);

impl Export {
    /// A partition that fails does not stop the others. Returns the errors of those.
    pub async fn to_parquet_directory(
        self: &Arc<Self>,
        output: OutputDirectory,
    ) -> Result<Vec<Error>> {
        let directory = TopicDirectory { output, name: self.topic.public_name() };
        let is_conflict = |error: &Error| error.kind() == ErrorKind::Conflict;
        let mut attempts = 1;
        loop {
            let result = self.update_directory(&directory).await;
            let has_conflict =
                result.as_ref().map_or_else(is_conflict, |it| it.iter().any(is_conflict));
            if !has_conflict || self.partition.is_none() || attempts == ATTEMPTS_FOR_ONE_PARTITION {
                return result;
            }
            tokio::time::sleep(self.archive.system.backoff(attempts, MAX_BACKOFF)).await;
            attempts += 1;
        }
    }

    async fn update_directory(self: &Arc<Self>, directory: &TopicDirectory) -> Result<Vec<Error>> {
        let mut ids = self.partition_ids()?;
        let (mut settings, earlier) = self.load_settings(directory).await?;
        let erasures = match self.keys.as_ref().filter(|_| self.topic.shredding.is_some()) {
            Some(keys) => keys.erasures().await?,
            None => 0,
        };
        let run_with = |settings: &Settings| {
            let (types, columns) = (settings.types.clone(), self.columns(settings));
            Arc::new(Run { directory: directory.clone(), types, columns, erasures })
        };
        let as_before = run_with(&settings);
        ids.extend(self.unselected_with_other_columns(&as_before).await?);
        let (partitions, mut errors) = self.open_partitions(&as_before, ids).await?;
        settings.types = self.update_types(&as_before, &partitions).await?;
        settings.missing_schemas = self.missing_schemas();
        let (earlier, version) = earlier.unzip();
        if earlier.as_ref() != Some(&settings) {
            directory.save(SETTINGS, &settings, version).await?;
        }

        let run = run_with(&settings);
        let update = |_, partition: PartitionExport| {
            let run = run.clone();
            async move { partition.update(&run).await }
        };
        let updated: Vec<_> =
            self.spawn_each(partitions, PARALLEL_PARTITIONS, update).collect().await;
        errors.extend(updated.into_iter().filter_map(Result::err));
        // Of two runs with different columns, at least one sees that here, and begins again.
        let latest = directory.load::<Settings>(SETTINGS).await?;
        if latest.is_none_or(|(latest, _)| self.columns(&latest) != run.columns)
            || errors.is_empty() && !self.unselected_with_other_columns(&run).await?.is_empty()
        {
            return Err(directory.in_use());
        }
        Ok(errors)
    }

    /// Returns the settings that this run begins with, and those that are stored.
    async fn load_settings(
        &self,
        directory: &TopicDirectory,
    ) -> Result<(Settings, Option<(Settings, Version)>)> {
        let has_contents = directory.has_contents().await?;
        let stored = directory.load::<Settings>(SETTINGS).await?;
        let formats = self.decoders.each_ref().map(|it| it.as_ref().map(|it| it.format));
        let mut settings = Settings::new(self.topic.id, &self.selection, formats);
        if let Some((earlier, _)) = &stored {
            settings.check_continues(earlier).map_err(|error| error.at(directory.url()))?;
            settings.types = earlier.types.clone();
            for (decoder, ids) in self.decoders.iter().zip(&earlier.missing_schemas) {
                decoder.iter().try_for_each(|decoder| blocking(|| decoder.look_up(ids)))?;
            }
            let mut both = earlier.missing_schemas.iter().zip(self.missing_schemas());
            let has_found_any = both.any(|(before, now)| !before.is_subset(&now));
            settings.schemas_found = earlier.schemas_found + u64::from(has_found_any);
        } else if has_contents {
            let error = Error::refused("it has files, and no record of an export");
            return Err(error.remedy("empty it, or choose another output").at(directory.url()));
        }
        Ok((settings, stored))
    }

    /// The partitions that this run must write again, though it does not select them.
    async fn unselected_with_other_columns(&self, run: &Run) -> Result<Vec<PartitionId>> {
        let others = Vec::from_iter(self.topic.archived_ids().filter(|id| !self.is_selected(id)));
        let if_outdated = |id: PartitionId| async move {
            let found = run.directory.load::<PartitionState>(&id.index.to_string()).await?;
            Ok(found.is_some_and(|(state, _)| state.columns != run.columns).then_some(id))
        };
        let checked = futures::stream::iter(others).map(if_outdated).buffered(PARALLEL_PLANS);
        checked.try_filter_map(|id| std::future::ready(Ok(id))).try_collect().await
    }

    /// Also returns the errors of those that cannot be opened.
    async fn open_partitions(
        self: &Arc<Self>,
        run: &Arc<Run>,
        ids: Vec<PartitionId>,
    ) -> Result<(Vec<PartitionExport>, Vec<Error>)> {
        let mut found = run.directory.list().await?;
        let with_files =
            ids.into_iter().map(|id| (found.remove(&id.index).unwrap_or_default(), id));
        let open = |export, (present, id)| {
            let run = run.clone();
            async move { PartitionExport::open(export, &run, id, present).await }
        };
        let opened: Vec<_> =
            self.spawn_each(with_files.collect(), PARALLEL_PLANS, open).collect().await;
        let mut errors = Vec::new();
        let opened =
            opened.into_iter().filter_map(|it| it.map_err(|error| errors.push(error)).ok());
        Ok((opened.collect(), errors))
    }

    /// Is equal for two runs that turn the same records into the same rows.
    fn columns(&self, settings: &Settings) -> Checksum {
        let decoders = self.decoders.each_ref().map(|it| it.as_ref().map(|it| it.identity()));
        let written = settings.types.each_ref().map(|it| it.column_type().as_written());
        Checksum::of(&(written, decoders, settings.schemas_found))
    }

    fn missing_schemas(&self) -> [BTreeSet<SchemaId>; 2] {
        self.decoders.each_ref().map(|it| it.iter().flat_map(Decoder::missing_schemas).collect())
    }
}
