//! Committed records out of the bucket, as JSON Lines or Parquet.

#[cfg(feature = "parquet")]
pub mod decode;
mod json_lines;
mod latest;
mod output_file;
#[cfg(feature = "parquet")]
mod parquet;
mod plan;
mod read;
mod selection;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use futures::{Stream, StreamExt, TryStreamExt};
use tokio_util::task::AbortOnDropHandle;

pub use self::output_file::OutputFile;
#[cfg(feature = "parquet")]
pub use self::parquet::OutputDirectory;
use self::plan::Source;
pub use self::selection::Selection;
use crate::archive::{Archive, PartitionId, Topic};
use crate::base::{Error, Result, lock};
use crate::format::{PartitionIndex, Record};
use crate::shred::KeyStore;

/// How many partitions are read at once. Each has its own buffers, so this bounds memory.
const PARALLEL_PARTITIONS: usize = 4;
/// Planning holds no records, and mostly waits for the store.
const PARALLEL_PLANS: usize = 32;

/// Why a key or value was not decoded.
#[derive(Debug)]
#[cfg_attr(not(feature = "parquet"), allow(dead_code))]
pub enum DecodeError {
    /// The bytes are at fault. The record is exported with them, and with this reason.
    Record(String),
    /// Nothing is known to be wrong with the record, so the export must stop.
    Export(Error),
}

impl<T: Into<String>> From<T> for DecodeError {
    fn from(reason: T) -> Self {
        Self::Record(reason.into())
    }
}

#[cfg(feature = "parquet")]
pub use self::decode::Decoder;

/// A build without the decoders has none.
#[cfg(not(feature = "parquet"))]
pub enum Decoder {}

#[cfg(not(feature = "parquet"))]
impl Decoder {
    fn write_json(&self, _: &[u8], _: &mut Vec<u8>) -> Result<(), DecodeError> {
        match *self {}
    }
}

/// The parts of a record that can be decoded. Arrays of two follow this order.
const FIELDS: [&str; 2] = ["key", "value"];

fn fields_of(record: &Record) -> [Option<&[u8]>; 2] {
    [record.key.as_deref(), record.value.as_deref()]
}

/// What an export has done so far.
#[derive(Default)]
pub struct Progress {
    pub records: AtomicU64,
    /// Of batches, as Kafka stores them.
    pub bytes_read: AtomicU64,
    /// Keys and values that were exported as raw bytes, with an error.
    pub undecoded: AtomicU64,
    pub files_written: AtomicU64,
    pub files_removed: AtomicU64,
    notes: Mutex<Vec<String>>,
}

impl Progress {
    pub fn note(&self, subject: &impl std::fmt::Display, note: impl std::fmt::Display) {
        lock(&self.notes).push(format!("{subject}: {note}"));
    }

    /// What the user should know about records that the export lacks.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = lock(&self.notes).clone();
        notes.sort();
        notes.dedup();
        notes
    }

    fn note_withheld(&self, partition: &PartitionId, records: u64) {
        if records > 0 {
            let records = crate::base::words::count(records, "record");
            self.note(
                partition,
                format!("left out {records} of transactions with no known outcome"),
            );
        }
    }

    fn add(counter: &AtomicU64, amount: usize) {
        counter.fetch_add(amount as u64, Relaxed);
    }
}

/// One question to one topic's archive.
pub struct Export {
    pub archive: Archive,
    pub keys: Option<Arc<KeyStore>>,
    pub topic: Topic,
    /// `None` for all.
    pub partition: Option<PartitionIndex>,
    pub selection: Selection,
    /// For the key and the value. `None` leaves the bytes as they are.
    pub decoders: [Option<Decoder>; 2],
    pub progress: Progress,
}

impl Export {
    fn is_selected(&self, id: &PartitionId) -> bool {
        self.partition.is_none_or(|index| index == id.index)
    }

    fn partition_ids(&self) -> Result<Vec<PartitionId>> {
        let ids = Vec::from_iter(self.topic.archived_ids().filter(|id| self.is_selected(id)));
        match self.partition.filter(|_| ids.is_empty()) {
            None => Ok(ids),
            Some(index) => Err(Error::refused(format_args!(
                "{} has no partition {index}; `frostline ls` lists them",
                self.topic.public_name()
            ))),
        }
    }

    /// Plans every partition, so that a gap stops the export before it has written anything.
    async fn plan_all(self: &Arc<Self>) -> Result<Vec<Arc<Source>>> {
        let plan = async |export: Arc<Self>, id| {
            let source = export.plan(id).await?;
            source.gap.clone().map_or(Ok(Arc::new(source)), Err)
        };
        self.spawn_each(self.partition_ids()?, PARALLEL_PLANS, plan).try_collect().await
    }

    /// Runs `work` for each item on a task of its own, and yields the results as they come.
    fn spawn_each<I, T, F, W>(
        self: &Arc<Self>,
        items: Vec<I>,
        parallel: usize,
        work: W,
    ) -> impl Stream<Item = Result<T>> + use<I, T, F, W>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
        W: Fn(Arc<Self>, I) -> F,
    {
        let export = self.clone();
        let spawn = move |item| AbortOnDropHandle::new(tokio::spawn(work(export.clone(), item)));
        futures::stream::iter(items).map(spawn).buffer_unordered(parallel).map(|joined| joined?)
    }
}

#[cfg(test)]
mod tests;
