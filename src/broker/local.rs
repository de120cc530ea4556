//! Reading a partition of the embedded log, whose older records may be only in the archive.

use std::sync::Arc;

use kafka_protocol::ResponseError;

use super::{EARLIEST, LATEST, MAX_TIMESTAMP, Outcome, Session, failure, find};
use crate::archive::PartitionId;
use crate::embedded::LocalPartition;
use crate::error::{ErrorKind, Result};
use crate::format::{LeaderEpoch, Offset, Timestamp};
use crate::log::Cut;
use crate::replay::{Fetched, Found, History, Isolation, Limit};
use crate::runtime::blocking;

impl LocalPartition {
    pub(super) fn leader_epoch(&self) -> LeaderEpoch {
        self.epochs.latest().unwrap_or_default()
    }

    pub(super) fn end(&self, isolation: Isolation) -> Offset {
        if isolation == Isolation::ReadCommitted {
            self.log.last_stable_offset()
        } else {
            self.log.offsets().end
        }
    }

    pub(super) fn read(&self, offset: Offset, isolation: Isolation, limit: Limit) -> Outcome {
        let offsets = offset..self.end(isolation);
        let read = || {
            Ok::<_, crate::error::Error>(
                match self.log.cut(&offsets, limit.bytes, limit.at_least_one)? {
                    Some(Cut { piece, next_offset, .. }) if piece.len() > 0 => Fetched {
                        records: vec![piece],
                        next_offset,
                        aborted: self.log.aborted(offset..next_offset),
                        withheld: 0,
                    },
                    Some(cut) if cut.next_offset < offsets.end => Fetched::default(),
                    // Compaction has left no batch there.
                    _ => Fetched::skipping(offsets.clone()),
                },
            )
        };
        match blocking(read) {
            Ok(fetched) => Outcome::Fetched(fetched),
            // It was evicted a moment ago, and the next fetch finds it in the archive.
            Err(error) if error.kind() == ErrorKind::Missing => Outcome::Later,
            Err(error) => Outcome::Failed(failure(&error)),
        }
    }
}

impl Session<'_> {
    /// `None` on a bucket-only listener.
    pub(super) fn local(
        &self,
        id: &PartitionId,
        client_epoch: LeaderEpoch,
    ) -> Result<Option<Arc<LocalPartition>>, ResponseError> {
        let Some(embedded) = &self.broker.embedded else { return Ok(None) };
        let local = embedded.partition(id).ok_or(ResponseError::UnknownTopicOrPartition)?;
        super::check_epoch(client_epoch, local.leader_epoch()).map(|()| Some(local))
    }

    /// The archive, if the partition has records that are not on disk. It reaches the local log
    /// and starts no earlier than the partition, which may have moved since the manifest was written.
    pub(super) async fn evicted(
        &self,
        local: &LocalPartition,
    ) -> Result<Option<History>, ResponseError> {
        let (archived, start, trimmed_to) =
            (&self.broker.archived, local.log.offsets().start, local.log.trimmed_to());
        if start <= trimmed_to {
            return Ok(None);
        }
        let mut history = archived.history(&local.id, archived.catalog.relaxed()).await?;
        if history.manifest.next_offset < start {
            archived.catalog.forget(&local.id);
            history = archived.history(&local.id, archived.catalog.recent()).await?;
        }
        if history.manifest.start_offset < trimmed_to {
            Arc::make_mut(&mut history.manifest).start_offset = trimmed_to;
        }
        Ok(Some(history).filter(|history| {
            history.manifest.start_offset < start && history.manifest.revision > 0
        }))
    }

    pub(super) async fn find_in_both_tiers(
        &self,
        local: &LocalPartition,
        query: i64,
        isolation: Isolation,
    ) -> Result<Option<Found>, ResponseError> {
        let at = |offset, timestamp| Found {
            offset,
            timestamp,
            leader_epoch: local.epochs.epoch_at(offset).unwrap_or(LeaderEpoch::NONE),
        };
        let seek = |time| blocking(|| local.log.seek_offset(time)).map_err(|error| failure(&error));
        // The local log is searched first. What it evicts meanwhile is then found in the archive.
        let on_disk = match query {
            LATEST => return Ok(Some(at(local.end(isolation), Timestamp::NONE))),
            EARLIEST => Some(at(local.log.offsets().start, Timestamp::NONE)),
            MAX_TIMESTAMP | 0.. => {
                let found =
                    seek(if query < 0 { local.log.max_timestamp() } else { Timestamp(query) })?;
                found
                    .filter(|&(offset, _)| offset < local.end(isolation))
                    .map(|(offset, timestamp)| at(offset, timestamp))
            }
            _ => return Err(ResponseError::UnsupportedVersion),
        };
        let Some(history) = self.evicted(local).await? else { return Ok(on_disk) };
        let both = find(&history, query, isolation).await?.into_iter().chain(on_disk);
        Ok(both.min_by_key(|found| {
            (if query == MAX_TIMESTAMP { -found.timestamp.0 } else { 0 }, found.offset)
        }))
    }
}
