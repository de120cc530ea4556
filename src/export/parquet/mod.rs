//! Parquet, as one file or as a directory that later runs keep up to date.

mod arrays;
mod directory;
mod rows;

use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use arrow_array::RecordBatch;
use futures::TryStreamExt;
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::errors::ParquetError;
use parquet::file::properties::WriterProperties;

pub use self::directory::OutputDirectory;
use self::rows::Rows;
use super::decode::{Origin, SeenTypes, TypeSurvey};
use super::{Export, OutputFile, PARALLEL_PARTITIONS, Source, fields_of};
use crate::base::{Error, IoContext, Result, blocking, lock};
use crate::format::{Offset, PartitionIndex, Record};

/// A row group stays in memory until it is complete.
const ROW_GROUP_MEMORY: usize = 64 << 20;

struct ParquetWriter<W: Write + Send> {
    writer: ArrowWriter<W>,
    name: PathBuf,
    /// Of a row group, once it is encoded.
    row_group_len: usize,
}

fn parquet_error(cause: ParquetError, name: &Path) -> Error {
    let cause = match cause {
        ParquetError::External(cause) => cause.downcast::<std::io::Error>(),
        other => Err(other.into()),
    };
    let cause = cause.map_or_else(std::io::Error::other, |cause| *cause);
    Err::<Error, _>(cause).doing("write", name).unwrap_or_else(|error| error)
}

impl<W: Write + Send> ParquetWriter<W> {
    fn new(
        out: W,
        name: &Path,
        export: &Export,
        types: &[SeenTypes; 2],
        row_group_len: usize,
    ) -> Result<Self> {
        let schema = Rows::new(export, types, PartitionIndex(0)).take()?.schema();
        let properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_column_dictionary_enabled("offset".into(), false)
            .set_column_encoding("offset".into(), Encoding::DELTA_BINARY_PACKED);
        let writer = ArrowWriter::try_new(out, schema, Some(properties.build()));
        Ok(Self {
            writer: writer.map_err(|cause| parquet_error(cause, name))?,
            name: name.to_owned(),
            row_group_len,
        })
    }

    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let mut written = self.writer.write(batch);
        let is_full = self.writer.memory_size() > ROW_GROUP_MEMORY
            || self.writer.in_progress_size() > self.row_group_len;
        if written.is_ok() && is_full {
            written = self.writer.flush();
        }
        written.map_err(|cause| parquet_error(cause, &self.name))
    }

    fn finish(&mut self) -> Result<()> {
        self.writer.finish().map(drop).map_err(|cause| parquet_error(cause, &self.name))
    }
}

impl Export {
    pub async fn to_parquet_file(self: &Arc<Self>, output: &OutputFile) -> Result<()> {
        let sources = self.plan_all().await?;
        let everything = sources.iter().map(|it| (it.clone(), vec![it.offsets.clone()]));
        let types = Arc::new(self.widen_types(Default::default(), everything.collect()).await?);
        let writer =
            ParquetWriter::new(output.writer()?, output.name(), self, &types, ROW_GROUP_MEMORY)?;
        let writer = Arc::new(Mutex::new(writer));
        let write_partition = |export: Arc<Self>, source: Arc<Source>| {
            let (writer, types) = (writer.clone(), types.clone());
            async move {
                let mut rows = Rows::new(&export, &types, source.history.partition.id.index);
                let on_record = |record: &Record| {
                    rows.push(record)?.map_or(Ok(()), |batch| lock(&writer).write(&batch))
                };
                export.read_selected(&source, &source.offsets, on_record).await?;
                blocking(|| lock(&writer).write(&rows.take()?))
            }
        };
        self.spawn_each(sources, PARALLEL_PARTITIONS, write_partition).try_collect::<()>().await?;
        blocking(|| lock(&writer).finish())
    }

    /// Widens `types` to hold the records at the given offsets. A Parquet file's columns are fixed
    /// before its first row, so this may take a pass of its own over them.
    async fn widen_types(
        self: &Arc<Self>,
        mut types: [SeenTypes; 2],
        parts: Vec<(Arc<Source>, Vec<Range<Offset>>)>,
    ) -> Result<[SeenTypes; 2]> {
        let fixed = self.decoders.each_ref().map(|it| it.as_ref().and_then(|it| it.fixed_type()));
        let is_open = [0, 1].map(|nth| self.decoders[nth].is_some() && fixed[nth].is_none());
        let survey_partition = move |export: Arc<Self>, part: (Arc<Source>, Vec<_>)| async move {
            let (source, ranges) = part;
            let index = source.history.partition.id.index;
            let mut surveys: [TypeSurvey; 2] = Default::default();
            for offsets in ranges.iter().filter(|_| is_open.contains(&true)) {
                let on_record = |record: &Record| {
                    let origin = Origin::Record(index, record.offset);
                    (0..2).filter(|&nth| is_open[nth]).try_for_each(|nth| {
                        let both = export.decoders[nth].as_ref().zip(fields_of(record)[nth]);
                        both.map_or(Ok(()), |(it, bytes)| {
                            it.survey(bytes, origin, &mut surveys[nth])
                        })
                    })
                };
                export.read_selected(&source, offsets, on_record).await?;
            }
            Ok((index, surveys))
        };
        let mut found: Vec<_> =
            self.spawn_each(parts, PARALLEL_PARTITIONS, survey_partition).try_collect().await?;
        found.sort_by_key(|(index, _)| *index);
        let mut all = fixed.map(Option::unwrap_or_default);
        for (_, surveys) in found {
            all.iter_mut().zip(surveys).for_each(|(all, survey)| all.merge(survey));
        }
        all.into_iter().zip(&mut types).for_each(|(survey, seen)| survey.add_to(seen));
        Ok(types)
    }
}
