//! What an uploader needs of its source: a view of one partition, and that partition's batches.

use std::ops::{ControlFlow, Range};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use tokio::sync::watch;

use super::gauges::ReplicaGauges;
use super::plan::{SegmentKey, SourceSegment, View};
use crate::archive::{Manifest, PartitionId};
use crate::base::{Error, Position, ReadAt, Result, Timestamp, blocking};
use crate::format::{Batch, Offset};
use crate::log::ReadStep;

/// One partition as a source has it: in a log dir, or on a cluster's brokers. The methods that are
/// not async may block on a disk.
#[async_trait]
pub trait Replica: Send + Sync {
    fn shared(&self) -> &SharedState;
    /// `None` if the records come over the protocol.
    fn log_dir(&self) -> Option<&Path>;
    fn cluster_id(&self) -> Result<Option<String>>;
    fn gauges(&self) -> ReplicaGauges;
    /// The manifest as the uploader last read it. Until then it is empty.
    fn manifest(&self) -> Arc<Manifest>;
    fn set_manifest(&self, manifest: &Arc<Manifest>) -> Result<()>;
    /// Looks at the log again, and publishes a new view.
    async fn refresh(&self) -> Result<()>;
    /// Excludes this replica from archiving.
    fn decline(&self) -> Result<()>;
    fn new_archive_start(&self, view: &View) -> Result<Offset>;
    fn read(&self, request: ReadRequest<'_>) -> Result<Box<dyn SegmentReader>>;
    /// Where a segment is, for messages.
    fn describe(&self, source: &SourceSegment) -> String;
    /// What an operator must know of this replica, beside the failure of an upload.
    fn problems(&self) -> Vec<String>;
    /// The offset that the broker's cleaner has reached by now, if the source can tell.
    fn cleaned_to(&self) -> Result<Option<Offset>>;

    /// Opens the broker's own file, pinned or not, so that the cleaner cannot take it away. `None`
    /// if the source has no files.
    fn open_live(&self, _source: &SourceSegment) -> Result<Option<Arc<dyn ReadAt>>> {
        Ok(None)
    }

    /// Records that a pinned file's batches end at `end`, earlier than was assumed.
    fn shorten(&self, _key: SegmentKey, _end: Offset) -> Result<()> {
        Ok(())
    }

    /// Tells a source that remembers nothing across restarts that its pending records may have
    /// waited since `time`. Frequent restarts would otherwise put their upload off for good.
    fn note_pending_since(&self, _time: Timestamp) {}

    /// Whether the records from `offset` on are too new for the cleaner to have removed a tombstone
    /// or a marker among them.
    fn keeps_tombstones_from(&self, _offset: Offset) -> bool {
        false
    }
}

/// What a source, its uploader and the status page all see of a replica.
pub struct SharedState {
    pub id: PartitionId,
    pub created_at: Timestamp,
    pub view: watch::Sender<Arc<View>>,
    /// Why the uploader's last round failed, if it did.
    pub failure: Mutex<Option<Error>>,
    /// Differs from `id` for a topic that was first archived without an id.
    pub archived_as: Mutex<PartitionId>,
    /// Whether the uploader must read the manifest again.
    stale: AtomicBool,
}

impl SharedState {
    pub fn new(id: PartitionId, created_at: Timestamp) -> Self {
        Self {
            archived_as: Mutex::new(id.clone()),
            id,
            created_at,
            view: watch::Sender::default(),
            failure: Mutex::default(),
            stale: AtomicBool::new(false),
        }
    }

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    /// Wakes the uploader only if the view has changed.
    pub fn publish(&self, view: View) {
        self.view.send_if_modified(|old| *std::mem::replace(old, Arc::new(view)) != **old);
    }

    /// Wakes the uploader, and makes it read the manifest again.
    pub fn mark_stale(&self) {
        self.stale.store(true, Relaxed);
        self.view.send_modify(|_| {});
    }

    pub fn take_stale(&self) -> bool {
        self.stale.swap(false, Relaxed)
    }
}

pub struct ReadRequest<'a> {
    pub source: &'a SourceSegment,
    /// A reader may also yield batches outside these.
    pub offsets: Range<Offset>,
    pub purpose: ReadPurpose,
    /// What `Replica::open_live` returned. If `None`, a file is read through its pin.
    pub file: Option<Arc<dyn ReadAt>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadPurpose {
    /// The reader may end early, where an archived segment should. `resume` is a hint of the first
    /// batch's position in a file, which saves reading up to it.
    Upload { resume: Option<Position> },
    /// The reader yields all the offsets, or fails.
    Scan,
}

/// Yields a segment's checked batches in order.
#[async_trait]
pub trait SegmentReader: Send {
    /// May block on a disk. `None` means that `receive` must be called first.
    fn step(&mut self) -> Result<Option<ReadStep>>;
    /// Waits for more batches, if `step` has none.
    async fn receive(&mut self) -> Result<()>;
    /// The position in the file where the next batch starts, and the offset after the previous one.
    fn cursor(&self) -> (Position, Offset);
    /// After `ReadStep::End`: whether the segment certainly has no further batch at the offsets.
    fn is_exhausted(&self) -> bool;
}

impl dyn Replica + '_ {
    pub fn id(&self) -> &PartitionId {
        &self.shared().id
    }

    pub fn view(&self) -> Arc<View> {
        self.shared().view()
    }

    /// Calls `on_batch` for each committed batch that overlaps `offsets`, segment by segment.
    /// Returns the value that it breaks with, if any. Damaged batches are skipped.
    pub async fn scan<T>(
        &self,
        offsets: Range<Offset>,
        mut on_batch: impl FnMut(&SourceSegment, &Batch) -> ControlFlow<T>,
    ) -> Result<Option<T>> {
        let view = self.view();
        for source in view.segments.iter().filter(|source| source.overlaps(&offsets)) {
            let mut reader = blocking(|| {
                let file = if source.is_live { self.open_live(source)? } else { None };
                self.read(ReadRequest {
                    source,
                    offsets: offsets.clone(),
                    purpose: ReadPurpose::Scan,
                    file,
                })
            })?;
            let mut read_received =
                |reader: &mut dyn SegmentReader| -> Result<ControlFlow<Option<T>>> {
                    while let Some(step) = reader.step()? {
                        match step {
                            ReadStep::Good(batch) if batch.header.base_offset < offsets.end => {
                                if batch.header.next_offset() > offsets.start
                                    && view.is_committed(source, &batch.header)
                                    && let ControlFlow::Break(found) = on_batch(source, &batch)
                                {
                                    return Ok(ControlFlow::Break(Some(found)));
                                }
                            }
                            ReadStep::Good(_) | ReadStep::End => {
                                return Ok(ControlFlow::Break(None));
                            }
                            ReadStep::Bad(_) => {}
                        }
                    }
                    Ok(ControlFlow::Continue(()))
                };
            loop {
                match blocking(|| read_received(&mut *reader))? {
                    ControlFlow::Break(None) => break,
                    ControlFlow::Break(found) => return Ok(found),
                    ControlFlow::Continue(()) => reader.receive().await?,
                }
            }
        }
        Ok(None)
    }
}
