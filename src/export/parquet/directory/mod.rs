//! A directory of Parquet files by topic and date, which each run makes equal to the archive.

mod columns;
mod file_records;
mod files;
mod partition;
mod state;

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::StreamExt;

pub use self::files::OutputDirectory;
use self::files::TopicDirectory;
use self::partition::{PartitionExport, Run};
use self::state::{Checksum, Settings};
use crate::base::{Error, Result, blocking};
use crate::export::decode::{Decoder, SchemaId, SeenTypes};
use crate::export::{Export, PARALLEL_PARTITIONS, PARALLEL_PLANS};

const SETTINGS: &str = "settings";

impl Export {
    /// A partition that fails does not stop the others. Returns the errors of those.
    pub async fn to_parquet_directory(
        self: &Arc<Self>,
        output: OutputDirectory,
    ) -> Result<Vec<Error>> {
        let directory = TopicDirectory { output, name: self.topic.public_name() };
        let ids = self.partition_ids()?;
        let has_contents = directory.has_contents().await?;
        let (earlier, version) = directory.load::<Settings>(SETTINGS).await?.unzip();
        let formats = self.decoders.each_ref().map(|it| it.as_ref().map(|it| it.format));
        let mut settings = Settings::new(self.topic.id, &self.selection, formats);
        if let Some(earlier) = &earlier {
            settings.check_continues(earlier).map_err(|error| error.at(directory.url()))?;
            settings.types = earlier.types.clone();
            for (decoder, ids) in self.decoders.iter().zip(&earlier.missing_schemas) {
                decoder.iter().try_for_each(|decoder| blocking(|| decoder.look_up(ids)))?;
            }
            let has_found_any = self.missing_schemas() != earlier.missing_schemas;
            settings.schemas_found = earlier.schemas_found + u64::from(has_found_any);
        } else if has_contents {
            let error = Error::refused("it has files, and no record of an export");
            return Err(error.remedy("empty it, or choose another output").at(directory.url()));
        }
        let erasures = match self.keys.as_ref().filter(|_| self.topic.shredding.is_some()) {
            Some(keys) => keys.erasures().await?,
            None => 0,
        };
        let schemas_found = settings.schemas_found;
        let run_with = |types: [SeenTypes; 2]| {
            let decoders = self.decoders.each_ref().map(|it| it.as_ref().map(|it| it.identity()));
            let written = types.each_ref().map(|it| it.column_type().as_written());
            let columns = Checksum::of(&(written, decoders, schemas_found));
            Arc::new(Run { directory: directory.clone(), types, columns, erasures })
        };

        let mut found = directory.list().await?;
        let with_files =
            ids.into_iter().map(|id| (found.remove(&id.index).unwrap_or_default(), id));
        let open = |export, (present, id)| {
            let directory = directory.clone();
            async move { PartitionExport::open(export, &directory, id, present).await }
        };
        let opened: Vec<_> =
            self.spawn_each(with_files.collect(), PARALLEL_PLANS, open).collect().await;
        let mut errors = Vec::new();
        let partitions =
            opened.into_iter().filter_map(|it| it.map_err(|error| errors.push(error)).ok());
        let partitions = Vec::from_iter(partitions);

        let as_before = run_with(settings.types.clone());
        settings.types = self.update_types(&as_before, &partitions).await?;
        settings.missing_schemas = self.missing_schemas();
        if earlier.as_ref() != Some(&settings) {
            directory.save(SETTINGS, &settings, version).await?;
        }

        let run = run_with(settings.types);
        if run.columns != as_before.columns && !found.is_empty() {
            self.progress.note(
                &self.topic.public_name(),
                "the columns have changed; export the other partitions again before you query it",
            );
        }
        let update = |_, partition: PartitionExport| {
            let run = run.clone();
            async move { partition.update(&run).await }
        };
        let updated: Vec<_> =
            self.spawn_each(partitions, PARALLEL_PARTITIONS, update).collect().await;
        errors.extend(updated.into_iter().filter_map(Result::err));
        Ok(errors)
    }

    fn missing_schemas(&self) -> [BTreeSet<SchemaId>; 2] {
        self.decoders.each_ref().map(|it| it.iter().flat_map(Decoder::missing_schemas).collect())
    }
}
