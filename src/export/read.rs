//! Passes a partition's selected records to a callback, in order.

use std::ops::{ControlFlow, Range};

use futures::TryStreamExt;
use roaring::RoaringTreemap;

use super::latest::LatestOffsets;
use super::plan::overlap;
use super::{Export, PARALLEL_PARTITIONS, Progress, Source};
use crate::base::words::count;
use crate::base::{Error, ErrorKind, Result, blocking};
use crate::format::{Offset, Record};
use crate::replay::Isolation;

/// How far a read got.
pub(super) struct ReadEnd {
    /// The offset of the record that the callback declined.
    pub declined: Option<Offset>,
    /// How many records were left out because their transaction's outcome is unknown.
    pub withheld: u64,
}

impl Export {
    /// Calls `on_record` for each record in `offsets` that has the selected time and key, until it
    /// breaks. It may block.
    pub(super) async fn read(
        &self,
        source: &Source,
        offsets: &Range<Offset>,
        mut on_record: impl FnMut(Record) -> Result<ControlFlow<()>>,
    ) -> Result<ReadEnd> {
        let id = &source.history.partition.id;
        let read_ahead = self.archive.read_ahead_capacity() / PARALLEL_PARTITIONS as u64;
        let mut end = ReadEnd { declined: None, withheld: 0 };
        for run in source.runs.iter().filter_map(|run| overlap(run, offsets)) {
            let history = source.history.clone();
            let mut reads = history.visible_batches_with(run, Isolation::ReadCommitted, read_ahead);
            while let Some(visible) = reads.try_next().await? {
                end.withheld += visible.withheld;
                let len = visible.batches.iter().map(|batch| batch.bytes.len()).sum();
                Progress::add(&self.progress.bytes_read, len);
                let if_selected = |record| match self.selection.matches_time_and_key(&record) {
                    true => on_record(record),
                    false => Ok(ControlFlow::Continue(())),
                };
                end.declined = blocking(|| visible.for_each_record(id, if_selected))?;
                if end.declined.is_some() {
                    return Ok(end);
                }
            }
        }
        Ok(end)
    }

    /// Calls `on_record` for each selected record in `offsets`.
    pub(super) async fn read_selected(
        &self,
        source: &Source,
        offsets: &Range<Offset>,
        mut on_record: impl FnMut(&Record) -> Result<()>,
    ) -> Result<()> {
        let id = &source.history.partition.id;
        let find = || self.find_current_values(source);
        let current = match self.selection.latest {
            true => Some(source.current_values.get_or_try_init(find).await?),
            false => None,
        };
        let mut found = 0;
        let end = self.read(source, offsets, |record| {
            if current.is_none_or(|current| current.contains(record.offset.0 as u64)) {
                found += 1;
                if self.selection.matches_headers(&record) {
                    on_record(&record)?;
                }
            }
            Ok(ControlFlow::Continue(()))
        });
        self.progress.note_withheld(id, end.await?.withheld);
        if current.is_some_and(|current| current.len() != found) {
            let error = Error::new(ErrorKind::Conflict, "records were removed during the export");
            return Err(error.remedy("run it again").at(id));
        }
        Ok(())
    }

    async fn find_current_values(&self, source: &Source) -> Result<RoaringTreemap> {
        let mut latest = LatestOffsets::default();
        let mut without_key = 0;
        self.read(source, &source.offsets, |record| {
            match &record.key {
                Some(key) => latest.set(key, record.value.is_some().then_some(record.offset))?,
                None => without_key += 1,
            }
            Ok(ControlFlow::Continue(()))
        })
        .await?;
        if without_key > 0 {
            let note = format!("left out {} without a key", count(without_key, "record"));
            self.progress.note(&source.history.partition.id, note);
        }
        blocking(|| latest.into_offsets())
    }
}
