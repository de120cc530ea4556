//! The embedded log as the hot tier.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use kafka_protocol::ResponseError;

use super::StandaloneSession;
use crate::archive::PartitionId;
use crate::base::{Error, ErrorKind, Result, Timestamp, blocking};
use crate::embedded::{Embedded, LocalPartition};
use crate::format::{LeaderEpoch, Offset};
use crate::log::SelectedBatches;
use crate::replay::{FetchedBatches, Isolation, OffsetAndTime, ReadLimit};
use crate::serve::tiered::{
    EARLIEST, HotBatches, HotCleaner, HotOffsetAnswer, HotOffsets, HotTier, LATEST, MAX_TIMESTAMP,
    error_code,
};

impl LocalPartition {
    pub(super) fn leader_epoch(&self) -> LeaderEpoch {
        self.epochs.latest().unwrap_or_default()
    }

    pub(super) fn offsets(&self) -> HotOffsets {
        // Read in this order, each offset is at most the next, even if the log moves meanwhile.
        let deleted_to = self.log.trimmed_to();
        let start = self.log.offsets().start;
        let last_stable = self.log.last_stable_offset();
        HotOffsets { deleted_to, start, last_stable, high_watermark: self.log.offsets().end }
    }

    fn log_read_error(&self, error: &Error) -> ResponseError {
        tracing::error!(partition = %self.id, %error, "cannot read the embedded log");
        error_code(error)
    }

    /// Reads batches from the local disk. OFFSET_OUT_OF_RANGE means that the offset has just been
    /// evicted.
    pub(super) fn read(
        &self,
        offset: Offset,
        isolation: Isolation,
        limit: ReadLimit,
    ) -> Result<FetchedBatches, ResponseError> {
        let offsets = offset..self.offsets().end(isolation);
        match blocking(|| self.log.select_batches(&offsets, limit.bytes, limit.at_least_one)) {
            Ok(Some(SelectedBatches { piece, next_offset, .. })) if piece.len() > 0 => {
                Ok(FetchedBatches {
                    records: vec![piece],
                    next_offset,
                    aborted: self.log.aborted(offset..next_offset),
                    withheld: 0,
                })
            }
            // The first batch is larger than the limit.
            Ok(Some(selected)) if selected.next_offset < offsets.end => {
                Ok(FetchedBatches::default())
            }
            // Compaction has left no batch there.
            Ok(_) => Ok(FetchedBatches::filler(offsets)),
            Err(error) if error.kind() == ErrorKind::Missing => {
                Err(ResponseError::OffsetOutOfRange)
            }
            Err(error) => Err(self.log_read_error(&error)),
        }
    }

    /// Answers one ListOffsets query from the local disk alone.
    pub(super) fn list_offset(
        &self,
        time: i64,
        isolation: Isolation,
    ) -> Result<HotOffsetAnswer, ResponseError> {
        let at = |offset, timestamp| OffsetAndTime {
            offset,
            timestamp,
            leader_epoch: self.epochs.epoch_at(offset).unwrap_or(LeaderEpoch::NONE),
        };
        let seek = |time| {
            blocking(|| self.log.seek_offset(time)).map_err(|error| self.log_read_error(&error))
        };
        let found = match time {
            LATEST | EARLIEST => None,
            MAX_TIMESTAMP => seek(self.log.max_timestamp())?,
            0.. => seek(Timestamp(time))?,
            _ => return Err(ResponseError::UnsupportedVersion),
        };
        let offsets = self.offsets();
        let found = match time {
            LATEST => Some(at(offsets.end(isolation), Timestamp::NONE)),
            EARLIEST => Some(at(offsets.start, Timestamp::NONE)),
            _ => found
                .map(|(offset, timestamp)| at(offset, timestamp))
                .filter(|found| found.offset < offsets.end(isolation)),
        };
        Ok(HotOffsetAnswer { found, start: offsets.start, deleted_to: offsets.deleted_to })
    }
}

#[async_trait]
impl HotTier for &Embedded {
    async fn read(
        &mut self,
        id: &PartitionId,
        offset: Offset,
        isolation: Isolation,
        max_bytes: u64,
    ) -> Result<Result<HotBatches, ResponseError>> {
        let Some(local) = self.partition(id) else {
            return Ok(Err(ResponseError::UnknownTopicOrPartition));
        };
        let high_watermark = local.offsets().high_watermark;
        let read =
            local.read(offset, isolation, ReadLimit { bytes: max_bytes, at_least_one: true });
        Ok(read.map(|fetched| HotBatches { fetched, high_watermark }))
    }

    fn evicted(&self, id: &PartitionId) -> Range<Offset> {
        self.partition(id).map(|local| local.evicted()).unwrap_or_default()
    }

    async fn cleaner(&mut self, _: &PartitionId) -> Result<HotCleaner> {
        Ok(HotCleaner::Own)
    }
}

impl StandaloneSession<'_> {
    /// Looks up a partition of the embedded log, and checks the client's leader epoch. Returns
    /// `None` on a bucket-only listener.
    pub(super) fn local_partition(
        &self,
        id: &PartitionId,
        client_epoch: LeaderEpoch,
    ) -> Result<Option<Arc<LocalPartition>>, ResponseError> {
        let Some(embedded) = &self.server.embedded else { return Ok(None) };
        let local = embedded.partition(id).ok_or(ResponseError::UnknownTopicOrPartition)?;
        super::epochs::check(client_epoch, local.leader_epoch()).map(|()| Some(local))
    }
}
