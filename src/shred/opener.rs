//! Turns sealed batches back into the broker's batches, without the records of erased subjects.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::envelope;
use super::keys::{KeyStore, LoadedShards};
use super::shard::{SubjectEntry, SubjectId};
use crate::archive::PartitionId;
use crate::base::{Error, Result, blocking};
use crate::format::{
    Batch, BatchBuilder, BatchHeader, BlockingLease, CODEC_MEMORY, Codec, Compression, Malformed,
};

/// Covers the window of the decoder for one sealed record.
const RECORD_DECODER_MEMORY: usize = 1 << 20;
/// Batches can be far larger open than sealed. Opening stops once they have grown by this much.
const MAX_GROWTH: usize = 1 << 20;

enum OpenOutcome {
    Batch(Batch),
    /// The loaded shards have neither an erasure mark for this subject, nor the key that one of its
    /// records needs.
    MissingKey(SubjectId),
}

fn subjects(batches: &[Batch]) -> Result<Vec<SubjectId>, Malformed> {
    let mut subjects = Vec::new();
    for batch in batches.iter().filter(|batch| !batch.header.has(BatchHeader::CONTROL)) {
        for record in batch.records()? {
            subjects.extend(envelope::subject(&record?)?);
        }
    }
    Ok(subjects)
}

/// Starts the opened copy of a batch, after waiting for the memory to compress it again.
fn start_batch(
    sealed: &Batch,
    codec: Codec,
) -> Result<(BatchBuilder, BlockingLease<'static>), Malformed> {
    let lease = CODEC_MEMORY.lease(match codec {
        Codec::None => 0,
        _ => Compression::from(codec).memory() + RECORD_DECODER_MEMORY + 2 * sealed.bytes.len(),
    });
    Ok((BatchBuilder::new(sealed.header.with_codec(codec))?, lease))
}

/// A batch whose records are all erased is returned empty, so that a consumer still advances past
/// it.
fn open_batch(
    partition: &PartitionId,
    batch: &Batch,
    shards: &LoadedShards,
) -> Result<OpenOutcome, Malformed> {
    if batch.header.has(BatchHeader::CONTROL) || batch.header.count == 0 {
        return Ok(OpenOutcome::Batch(batch.clone()));
    }
    // The batch's own codec is known only once a record is open.
    let mut output = None;
    'records: for record in batch.records()? {
        let record = record?;
        let Some(subject) = envelope::subject(&record)? else { continue };
        for entry in shards
            .get(&subject.shard())
            .into_iter()
            .flat_map(|shard| shard.contents.entries(subject))
        {
            let SubjectEntry::Key(key) = entry else { continue 'records };
            if let Some(contents) = envelope::open(partition, &record, &key)? {
                let (builder, _) = match &mut output {
                    Some(output) => output,
                    None => output.insert(start_batch(batch, contents.codec)?),
                };
                contents.push_to(builder, &record)?;
                continue 'records;
            }
        }
        return Ok(OpenOutcome::MissingKey(subject));
    }
    let (builder, _lease) = output.map_or_else(|| start_batch(batch, Codec::None), Ok)?;
    builder.finish().map(OpenOutcome::Batch)
}

impl KeyStore {
    /// Opens batches in order until they have grown by `MAX_GROWTH`, and always at least one. If
    /// fewer batches are returned than were given, the caller continues after the last returned.
    pub async fn open(
        self: &Arc<Self>,
        partition: &PartitionId,
        batches: &[Batch],
    ) -> Result<Vec<Batch>> {
        let unreadable = |cause: Malformed| {
            Error::damaged(format_args!("a sealed batch is unreadable: {cause}"))
                .caused_by(cause)
                .at(partition)
        };
        let all_subjects = subjects(batches).map_err(unreadable)?;
        let subjects = || all_subjects.iter().copied();
        let mut shards = self.load(subjects().map(SubjectId::shard).collect(), false).await?;
        // A subject may be newer than its cached shard.
        let unknown = |subject: &SubjectId| {
            shards[&subject.shard()].contents.entries(*subject).next().is_none()
        };
        let mut reloaded: BTreeSet<_> = subjects().filter(unknown).map(SubjectId::shard).collect();
        shards.extend(self.load(reloaded.clone(), true).await?);

        let mut opened = Vec::with_capacity(batches.len());
        let mut bytes_left =
            batches.iter().map(|batch| batch.bytes.len()).sum::<usize>() + MAX_GROWTH;
        loop {
            let missing_key = blocking(|| {
                while let Some(batch) = batches.get(opened.len()).filter(|_| bytes_left > 0) {
                    match open_batch(partition, batch, &shards)? {
                        OpenOutcome::Batch(batch) => {
                            bytes_left = bytes_left.saturating_sub(batch.bytes.len());
                            opened.push(batch);
                        }
                        OpenOutcome::MissingKey(subject) => return Ok(Some(subject)),
                    }
                }
                Ok(None)
            });
            let Some(subject) = missing_key.map_err(unreadable)? else { return Ok(opened) };
            if !reloaded.insert(subject.shard()) {
                let error = Error::refused(format_args!(
                    "it has no key for subject {subject} of {partition}, which was not erased; check \
                     shred.key_store, or put it back from a backup"
                ));
                return Err(self.error_at(&subject.shard().object_name(), error));
            }
            shards.extend(self.load([subject.shard()].into(), true).await?);
        }
    }
}
