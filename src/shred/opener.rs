//! Turns sealed batches back into what the broker had, less the records of erased subjects.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::envelope;
use super::keys::{Keys, Shards};
use super::shard::{Entry, SubjectId};
use crate::archive::PartitionId;
use crate::error::{Error, Result};
use crate::format::{Batch, BatchHeader, Codec, Malformed, Record};
use crate::runtime::blocking;

enum Opened {
    Batch(Batch),
    /// The shards have neither a mark for this subject, nor the key that one of its records needs.
    Lacking(SubjectId),
}

fn sealed_records(batch: &Batch) -> Result<Vec<(SubjectId, Record)>, Malformed> {
    let mut sealed = Vec::new();
    if !batch.header.has(BatchHeader::CONTROL) {
        for record in batch.records()? {
            let record = record?;
            sealed.extend(envelope::subject(&record)?.map(|subject| (subject, record)));
        }
    }
    Ok(sealed)
}

/// A batch that loses all of its records stays as an empty one, which moves a consumer on.
fn open(
    partition: &PartitionId,
    batch: &Batch,
    sealed: &[(SubjectId, Record)],
    shards: &Shards,
) -> Result<Opened, Malformed> {
    if batch.header.has(BatchHeader::CONTROL) || batch.header.count == 0 {
        return Ok(Opened::Batch(batch.clone()));
    }
    let (mut records, mut codec) = (Vec::with_capacity(sealed.len()), Codec::None);
    'records: for (subject, record) in sealed {
        for entry in shards
            .get(&subject.shard())
            .into_iter()
            .flat_map(|shard| shard.contents.entries(*subject))
        {
            let Entry::Key(key) = entry else { continue 'records };
            if let Some((opened, its_codec)) = envelope::open(partition, record, &key)? {
                records.push(opened);
                codec = its_codec;
                continue 'records;
            }
        }
        return Ok(Opened::Lacking(*subject));
    }
    batch.header.with_codec(codec).fill(&records).map(Opened::Batch)
}

impl Keys {
    pub async fn open(
        self: &Arc<Self>,
        partition: &PartitionId,
        batches: &[Batch],
    ) -> Result<Vec<Batch>> {
        let unreadable = |cause| {
            Error::damaged(format_args!("a sealed batch is unreadable: {cause}")).at(partition)
        };
        let sealed = batches
            .iter()
            .map(sealed_records)
            .collect::<Result<Vec<_>, _>>()
            .map_err(unreadable)?;
        let subjects = || sealed.iter().flatten().map(|&(subject, _)| subject);
        let mut shards = self.load(subjects().map(SubjectId::shard).collect(), false).await?;
        // A subject may be newer than its cached shard.
        let unknown = |subject: &SubjectId| {
            shards[&subject.shard()].contents.entries(*subject).next().is_none()
        };
        let mut reloaded: BTreeSet<_> = subjects().filter(unknown).map(SubjectId::shard).collect();
        shards.extend(self.load(reloaded.clone(), true).await?);

        let mut opened = Vec::with_capacity(batches.len());
        loop {
            let lacking = blocking(|| {
                for (batch, records) in batches.iter().zip(&sealed).skip(opened.len()) {
                    match open(partition, batch, records, &shards)? {
                        Opened::Batch(batch) => opened.push(batch),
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
                return Err(self.blame(&subject.shard().name(), error));
            }
            shards.extend(self.load([subject.shard()].into(), true).await?);
        }
    }
}
