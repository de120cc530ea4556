//! Turns sealed batches back into what the broker had, less the records of erased subjects.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::envelope;
use super::keys::{Keys, Shards};
use super::shard::{Entry, SubjectId};
use crate::archive::PartitionId;
use crate::base::{Error, Result, blocking};
use crate::format::{
    Batch, BatchBuilder, BatchHeader, BlockingLease, CODEC_MEMORY, Codec, Compression, Malformed,
};

/// Covers the window of the decoder for one sealed record.
const RECORD_DECODER_MEMORY: usize = 1 << 20;
/// Batches can be far larger open than sealed. Opening stops once they have grown by this much.
const MAX_GROWTH: usize = 1 << 20;

enum Opened {
    Batch(Batch),
    /// The shards have neither a mark for this subject, nor the key that one of its records needs.
    Lacking(SubjectId),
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

/// Waits for the memory that compressing the batch again takes.
fn begin(
    sealed: &Batch,
    codec: Codec,
) -> Result<(BatchBuilder, BlockingLease<'static>), Malformed> {
    let lease = CODEC_MEMORY.lease(match codec {
        Codec::None => 0,
        _ => Compression::from(codec).memory() + RECORD_DECODER_MEMORY + 2 * sealed.bytes.len(),
    });
    Ok((BatchBuilder::new(sealed.header.with_codec(codec))?, lease))
}

/// A batch that loses all of its records stays as an empty one, which moves a consumer on.
fn open(partition: &PartitionId, batch: &Batch, shards: &Shards) -> Result<Opened, Malformed> {
    if batch.header.has(BatchHeader::CONTROL) || batch.header.count == 0 {
        return Ok(Opened::Batch(batch.clone()));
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
            let Entry::Key(key) = entry else { continue 'records };
            if let Some(contents) = envelope::open(partition, &record, &key)? {
                let (builder, _) = match &mut output {
                    Some(output) => output,
                    None => output.insert(begin(batch, contents.codec)?),
                };
                contents.push_to(builder, &record)?;
                continue 'records;
            }
        }
        return Ok(Opened::Lacking(subject));
    }
    let (builder, _lease) = output.map_or_else(|| begin(batch, Codec::None), Ok)?;
    builder.finish().map(Opened::Batch)
}

impl Keys {
    /// Opens the first batch, and those after it until they have grown too much. A caller that is
    /// given fewer than it offered goes on after the last.
    pub async fn open(
        self: &Arc<Self>,
        partition: &PartitionId,
        batches: &[Batch],
    ) -> Result<Vec<Batch>> {
        let unreadable = |cause| {
            Error::damaged(format_args!("a sealed batch is unreadable: {cause}")).at(partition)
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
        let mut room = batches.iter().map(|batch| batch.bytes.len()).sum::<usize>() + MAX_GROWTH;
        loop {
            let lacking = blocking(|| {
                while let Some(batch) = batches.get(opened.len()).filter(|_| room > 0) {
                    match open(partition, batch, &shards)? {
                        Opened::Batch(batch) => {
                            room = room.saturating_sub(batch.bytes.len());
                            opened.push(batch);
                        }
                        Opened::Lacking(subject) => return Ok(Some(subject)),
                    }
                }
                Ok(None)
            });
            let Some(subject) = lacking.map_err(unreadable)? else { return Ok(opened) };
            if !reloaded.insert(subject.shard()) {
                let error = Error::refused(format_args!(
                    "it has no key for subject {subject} of {partition}, which was not erased; check \
                     shred.key_store, or put it back from a backup"
                ));
                return Err(self.error_at(&subject.shard().name(), error));
            }
            shards.extend(self.load([subject.shard()].into(), true).await?);
        }
    }
}
