//! Brings one partition's files up to date, a slice at a time.
//!
//! Each slice is first recorded in the state, then the files that it replaces are deleted, and then
//! its own are written. A kill at any point leaves records missing at worst, and never twice.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use super::file_records::FileRecords;
use super::files::TopicDirectory;
use super::state::{Checksum, Day, PartitionState, Slice};
use crate::archive::{PartitionId, Segment};
use crate::base::{Error, ErrorKind, Result, blocking};
use crate::export::decode::SeenTypes;
use crate::export::{Export, Progress, Source};
use crate::format::{Offset, PartitionIndex};
use crate::replay::History;
use crate::store::Version;

/// A slice's records are held in memory, so that only one of its files is open at a time.
pub const SLICE_BYTES: usize = if cfg!(test) { 8 << 10 } else { 16 << 20 };

/// What is the same for all partitions of a run.
pub struct Run {
    pub directory: TopicDirectory,
    pub types: [SeenTypes; 2],
    /// Of the types and the decoders.
    pub columns: Checksum,
    /// How many subjects had been erased before the run read anything.
    pub erasures: u64,
}

/// Adds to a partition's error what follows from it for erased subjects.
fn with_erasures(error: Error, state: &PartitionState, run: &Run) -> Error {
    match state.slices.is_empty() || state.erasures == run.erasures {
        true => error,
        false => error.remedy("until a run succeeds, its files may hold erased subjects"),
    }
}

pub struct PartitionExport {
    export: Arc<Export>,
    pub source: Arc<Source>,
    segments: Vec<Segment>,
    state: PartitionState,
    version: Option<Version>,
    /// The paths of the files that exist.
    present: BTreeSet<String>,
}

impl PartitionExport {
    /// `present` must have been listed before this call, so that the state has each of those files
    /// that is still wanted. The state in turn is read before the archive, so that it is never the
    /// newer of the two.
    ///
    /// A partition that has a gap, or is not selected, gets no further records.
    pub async fn open(
        export: Arc<Export>,
        run: &Run,
        id: PartitionId,
        present: BTreeSet<String>,
    ) -> Result<Self> {
        let (state, version) = run.directory.load(&id.index.to_string()).await?.unzip();
        let state: PartitionState = state.unwrap_or_default();
        let is_selected = export.is_selected(&id);
        let plan = async {
            let source = export.plan(id).await?;
            let History { partition, manifest, .. } = &source.history;
            Ok((partition.segments(&manifest.entries).await?, source))
        };
        let (segments, mut source) = plan.await.map_err(|it| with_erasures(it, &state, run))?;
        if source.gap.is_some() || !is_selected {
            let Range { start, end } = source.offsets;
            source.offsets.end = state.end().map_or(start, |exported| exported.clamp(start, end));
        }
        let source = Arc::new(source);
        Ok(Self { export, source, segments, state, version, present })
    }

    pub fn index(&self) -> PartitionIndex {
        self.source.history.partition.id.index
    }

    /// The generation stands for changes elsewhere in the log, which can decide a transaction here.
    fn inputs(&self, run: &Run, offsets: &Range<Offset>) -> Checksum {
        let first = self.segments.partition_point(|it| it.offsets.end <= offsets.start);
        let segments =
            self.segments[first..].iter().take_while(|it| it.offsets.start < offsets.end);
        let to_time = self.export.selection.to_time;
        let segments = Vec::from_iter(segments.map(|it| {
            let cut_at = to_time.filter(|&end| end <= it.record_times().latest);
            (&it.name, it.sealed.then_some(run.erasures), cut_at)
        }));
        let start = offsets.start.max(self.source.offsets.start);
        Checksum::of(&(start, segments, self.source.history.manifest.generation, run.columns))
    }

    pub fn pending(&self, run: &Run) -> Vec<Range<Offset>> {
        self.state.pending(&self.source.offsets, |slice| {
            slice.inputs == self.inputs(run, &slice.offsets)
                && slice.paths(self.index()).all(|path| self.present.contains(&path))
        })
    }

    pub async fn update(mut self, run: &Run) -> Result<()> {
        // A partition that is not selected is here only to get the run's columns.
        let is_selected = self.export.is_selected(&self.source.history.partition.id);
        let gap = self.source.gap.clone().filter(|_| is_selected);
        // The files may have the only copy of a gap's records, so they stay unless they must go.
        if let Some(gap) = gap.clone().filter(|_| self.has_columns_and_erasures(run)) {
            return Err(gap);
        }
        match self.write_pending(run).await {
            Ok(()) => gap.map_or(Ok(()), Err),
            Err(error) if error.kind() == ErrorKind::Conflict => {
                // The other export may not have seen the last files that this one wrote.
                let found = run.directory.load(&self.index().to_string()).await?;
                self.state = found.map(|(state, _)| state).unwrap_or_default();
                self.delete_unwanted(run).await?;
                Err(error)
            }
            Err(error) => Err(with_erasures(error, &self.state, run)),
        }
    }

    fn has_columns_and_erasures(&self, run: &Run) -> bool {
        (self.state.columns, self.state.erasures) == (run.columns, run.erasures)
    }

    fn take_columns_and_erasures(&mut self, run: &Run) {
        (self.state.columns, self.state.erasures) = (run.columns, run.erasures);
    }

    async fn write_pending(&mut self, run: &Run) -> Result<()> {
        let slices = self.state.slices.len();
        self.state.retain_within(&self.source.offsets);
        if self.version.is_none() {
            self.take_columns_and_erasures(run);
        }
        if self.state.slices.len() < slices {
            self.save(run).await?;
        }
        self.delete_unwanted(run).await?;
        let pending = self.pending(run);
        for mut offsets in pending.iter().cloned() {
            while !offsets.is_empty() {
                offsets.start = self.write_slice(run, &offsets).await?;
            }
        }
        if !self.has_columns_and_erasures(run) {
            self.take_columns_and_erasures(run);
            self.save(run).await?;
        } else if !pending.is_empty() {
            let found = run.directory.load::<PartitionState>(&self.index().to_string()).await?;
            if found.is_none_or(|(state, _)| state != self.state) {
                return Err(run.directory.in_use());
            }
        }
        Ok(())
    }

    async fn save(&mut self, run: &Run) -> Result<()> {
        let name = self.index().to_string();
        self.version = Some(run.directory.save(&name, &self.state, self.version.clone()).await?);
        Ok(())
    }

    async fn delete_unwanted(&mut self, run: &Run) -> Result<()> {
        let unwanted = &self.present - &self.state.paths(self.index());
        self.delete(run, unwanted).await
    }

    async fn delete(&mut self, run: &Run, paths: BTreeSet<String>) -> Result<()> {
        for path in paths {
            run.directory.delete(&path).await?;
            Progress::add(&self.export.progress.files_removed, self.present.remove(&path).into());
        }
        Ok(())
    }

    /// Exports as much of `offsets` as makes a slice, and returns where that ends.
    async fn write_slice(&mut self, run: &Run, offsets: &Range<Offset>) -> Result<Offset> {
        let (export, index) = (self.export.clone(), self.index());
        let mut files = BTreeMap::<Day, FileRecords>::new();
        let mut memory = 0;
        let read = export.read(&self.source, offsets, |record| {
            if export.selection.matches_headers(&record) {
                if memory >= SLICE_BYTES {
                    return Ok(ControlFlow::Break(()));
                }
                memory += files.entry(Day::of(record.timestamp)).or_default().push(&record);
            }
            Ok(ControlFlow::Continue(()))
        });
        let read = read.await?;
        export.progress.note_withheld(&self.source.history.partition.id, read.withheld);

        let offsets = offsets.start..read.declined.unwrap_or(offsets.end);
        let checksums = files.iter().map(|(day, records)| (*day, records.checksum(run.columns)));
        let inputs = self.inputs(run, &offsets);
        let slice = Slice { offsets: offsets.clone(), inputs, files: checksums.collect() };
        let paths = Vec::from_iter(slice.paths(index));
        let replaced = self.state.slices.insert(offsets.start, slice);
        self.save(run).await?;
        let outdated =
            replaced.iter().flat_map(|it| it.paths(index)).filter(|it| !paths.contains(it));
        self.delete(run, outdated.collect()).await?;
        for (path, records) in paths.into_iter().zip(files.into_values()) {
            if self.present.insert(path.clone()) {
                let bytes = blocking(|| records.into_parquet(&export, &run.types, index))?;
                run.directory.put(index, &path, bytes).await?;
                Progress::add(&export.progress.files_written, 1);
            }
        }
        Ok(offsets.end)
    }
}
