//! Seals one segment's batches. New subjects' keys are stored once for the whole segment.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};

use super::envelope::{self, Packer};
use super::keys::{Keys, PARALLEL_CALLS, Shards};
use super::master::Key;
use super::shard::{Entry, Naming, Shard, ShardId, SubjectId};
use super::{Rule, WithoutSubject};
use crate::archive::PartitionId;
use crate::base::{Error, Result, lock};
use crate::format::{Batch, BatchBuilder, BatchHeader, Codec, MAX_BATCH_LEN, Malformed, Record};

const MAX_NEW_KEYS: usize = 500_000;
/// After this many waits for the key store, the next loads all the rest.
const PIECEMEAL_LOADS: usize = 8;

pub enum Sealed {
    Batch(Batch),
    /// Call `load`, and offer the batch again.
    WantsKeys,
    Unusable(Malformed),
}

pub struct Sealer {
    keys: Arc<Keys>,
    naming: Arc<Naming>,
    rule: Rule,
    partition: PartitionId,
    packer: Packer,
    shards: Shards,
    /// Shards that were read for this segment, so that a subject they lack is really new.
    latest: BTreeSet<ShardId>,
    wanted: BTreeSet<ShardId>,
    loads: usize,
    new: HashMap<SubjectId, Key>,
    /// Records that were sealed under the shared key.
    without_subject: u64,
}

impl Sealer {
    pub async fn new(keys: &Arc<Keys>, rule: Rule, partition: PartitionId) -> Result<Self> {
        let (naming, packer) = (keys.prepared().await?, Packer::new()?);
        let (shards, latest, wanted, new) = Default::default();
        Ok(Self {
            keys: keys.clone(),
            naming,
            rule,
            partition,
            packer,
            shards,
            latest,
            wanted,
            loads: 0,
            new,
            without_subject: 0,
        })
    }

    /// Whether the segment should end here.
    pub fn is_full(&self) -> bool {
        self.new.len() >= MAX_NEW_KEYS
    }

    pub fn seal(&mut self, batch: &Batch) -> Result<Sealed> {
        if batch.header.has(BatchHeader::CONTROL) || batch.header.count == 0 {
            // Only an empty batch's header is kept, in case bytes that were never parsed follow it.
            let empty =
                (batch.header.count == 0).then(|| batch.header.with_codec(Codec::None).encode(&[]));
            return Ok(Sealed::Batch(empty.unwrap_or_else(|| batch.clone())));
        }
        Ok(self.seal_records(batch)?.unwrap_or_else(Sealed::Unusable))
    }

    /// The inner error is the batch's own fault.
    fn seal_records(&mut self, batch: &Batch) -> Result<Result<Sealed, Malformed>> {
        let begin = || {
            let builder = BatchBuilder::new(batch.header.with_codec(Codec::None))?;
            Ok((batch.header.codec()?, batch.records_in_turn()?, builder))
        };
        let (codec, (records, _lease), mut builder) = match begin() {
            Ok(begun) => begun,
            Err(cause) => return Ok(Err(cause)),
        };
        let mut without_subject = 0;
        for record in records {
            let record = match record {
                Ok(record) => record,
                Err(cause) => return Ok(Err(cause)),
            };
            let sealed = match self.key_of(&record)? {
                // The rest is read only to learn which other shards it needs.
                _ if !self.wanted.is_empty() => continue,
                Some(key) => {
                    without_subject += u64::from(self.rule.by.subject(&record).is_none());
                    self.packer.seal(&self.partition, &record, codec, key)?
                }
                None => envelope::blank(&record),
            };
            if let Err(cause) = builder.push(&sealed) {
                return Ok(Err(cause));
            }
            if builder.len() > MAX_BATCH_LEN {
                return Ok(Err(Malformed::invalid("it would be too large once sealed")));
            }
        }
        Ok(match self.wanted.is_empty() {
            true => builder
                .finish()
                .inspect(|_| self.without_subject += without_subject)
                .map(Sealed::Batch),
            false => Ok(Sealed::WantsKeys),
        })
    }

    /// `None` if the record is left out, or if its shard has been added to `wanted`.
    fn key_of(&mut self, record: &Record) -> Result<Option<(SubjectId, Key)>> {
        let id = match (self.rule.by.subject(record), self.rule.without_subject) {
            (None, WithoutSubject::Drop) => return Ok(None),
            (None, WithoutSubject::Refuse) => {
                return Err(Error::refused(format_args!(
                    "the record at offset {} has no {}; set without_subject to \"seal\" or \"drop\" to go on",
                    record.offset, self.rule.by
                )));
            }
            (subject, _) => self.naming.subject(subject),
        };
        let stored =
            self.shards.get(&id.shard()).and_then(|shard| shard.contents.entries(id).next());
        let key = match (stored, self.new.get(&id)) {
            (Some(Entry::Erased(_)), _) => return Ok(None),
            (Some(Entry::Key(key)), _) | (None, Some(&key)) => key,
            (None, None) if self.latest.contains(&id.shard()) => {
                let key = *lock(&self.keys.provisional).entry(id).or_insert(Key::generate()?);
                *self.new.entry(id).or_insert(key)
            }
            (None, None) => {
                self.wanted.insert(id.shard());
                return Ok(None);
            }
        };
        Ok(Some((id, key)))
    }

    /// A cached shard is tried first, and read again if it lacks a subject.
    pub async fn load(&mut self) -> Result<()> {
        let (mut stale, mut absent): (BTreeSet<_>, BTreeSet<_>) = std::mem::take(&mut self.wanted)
            .into_iter()
            .partition(|id| self.shards.contains_key(id));
        self.loads += 1;
        if self.loads > PIECEMEAL_LOADS {
            absent.extend(ShardId::all().filter(|id| !self.shards.contains_key(id)));
        }
        if self.loads > 2 * PIECEMEAL_LOADS {
            stale.extend(ShardId::all().filter(|id| !self.latest.contains(id)));
        }
        self.shards.extend(self.keys.load(absent, false).await?);
        self.shards.extend(self.keys.load(stale.clone(), true).await?);
        self.latest.extend(stale);
        Ok(())
    }

    /// Stores the new keys, and returns how many records have no subject. This must succeed before a
    /// manifest lists the segment.
    pub async fn finish(self) -> Result<u64> {
        let mut by_shard: BTreeMap<ShardId, Vec<_>> = BTreeMap::new();
        self.new
            .iter()
            .for_each(|(&id, &key)| by_shard.entry(id.shard()).or_default().push((id, key)));
        let (keys, shards) = (&self.keys, &self.shards);
        let writes = by_shard.into_iter().map(|(id, new)| async move {
            let add = |shard: &mut Shard| shard.add(&new);
            keys.shards
                .put(id, keys.update(&id.name(), shards.get(&id).cloned(), false, add).await?);
            Ok(())
        });
        futures::stream::iter(writes.collect::<Vec<_>>())
            .buffer_unordered(PARALLEL_CALLS)
            .try_collect()
            .await
            .map(|()| self.without_subject)
    }
}

impl Drop for Sealer {
    fn drop(&mut self) {
        let provisional = &mut lock(&self.keys.provisional);
        provisional.retain(|id, _| !self.new.contains_key(id));
        provisional.shrink_to_fit();
    }
}
