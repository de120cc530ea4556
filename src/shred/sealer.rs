//! Seals one segment's batches. New subjects' keys are stored once for the whole segment.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};

use super::envelope::{self, RecordSealer};
use super::keys::{KeyStore, LoadedShards, PARALLEL_CALLS};
use super::shard::{IdGenerator, Shard, ShardId, SubjectEntry, SubjectId};
use super::{ShredRule, WithoutSubject};
use crate::archive::Key;
use crate::archive::PartitionId;
use crate::base::{Error, Result, lock};
use crate::format::{Batch, BatchBuilder, BatchHeader, Codec, MAX_BATCH_LEN, Malformed, Record};

const MAX_NEW_KEYS: usize = 500_000;
/// After this many calls of `load`, the next loads every remaining shard, to save round trips.
const MAX_PARTIAL_LOADS: usize = 8;

/// The outcome of sealing one batch.
pub enum Sealed {
    Batch(Batch),
    /// The batch needs shards that are not loaded. Call `Sealer::load`, then seal it again.
    NeedsShards,
    /// The batch is malformed, or would be too large once sealed.
    Unusable(Malformed),
}

/// Seals the batches of one segment upload.
pub struct Sealer {
    keys: Arc<KeyStore>,
    id_generator: Arc<IdGenerator>,
    rule: ShredRule,
    partition: PartitionId,
    record_sealer: RecordSealer,
    shards: LoadedShards,
    /// Shards that were read from the store for this segment. A subject that they lack is really
    /// new.
    fresh_shards: BTreeSet<ShardId>,
    /// The shards that the next `load` must read.
    needed_shards: BTreeSet<ShardId>,
    loads: usize,
    /// New subjects' keys, which `finish` stores.
    new_keys: HashMap<SubjectId, Key>,
    /// Records that were sealed under the shared key.
    without_subject: u64,
}

impl Sealer {
    pub async fn new(
        keys: &Arc<KeyStore>,
        rule: ShredRule,
        partition: PartitionId,
    ) -> Result<Self> {
        let id_generator = keys.prepared_id_generator().await?;
        Ok(Self {
            keys: keys.clone(),
            id_generator,
            rule,
            partition,
            record_sealer: RecordSealer::new()?,
            shards: LoadedShards::new(),
            fresh_shards: BTreeSet::new(),
            needed_shards: BTreeSet::new(),
            loads: 0,
            new_keys: HashMap::new(),
            without_subject: 0,
        })
    }

    /// Whether the segment has so many new keys that it should end here.
    pub fn is_full(&self) -> bool {
        self.new_keys.len() >= MAX_NEW_KEYS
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

    /// The inner error means a bad batch. The outer error is any other failure.
    fn seal_records(&mut self, batch: &Batch) -> Result<Result<Sealed, Malformed>> {
        let begin = || {
            let builder = BatchBuilder::new(batch.header.with_codec(Codec::None))?;
            Ok((batch.header.codec()?, batch.records_within_budget()?, builder))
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
                // A shard is missing. Later records are read only to find what else to load.
                _ if !self.needed_shards.is_empty() => continue,
                Some(key) => {
                    without_subject += u64::from(self.rule.by.subject(&record).is_none());
                    self.record_sealer.seal(&self.partition, &record, codec, key)?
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
        Ok(match self.needed_shards.is_empty() {
            true => builder
                .finish()
                .inspect(|_| self.without_subject += without_subject)
                .map(Sealed::Batch),
            false => Ok(Sealed::NeedsShards),
        })
    }

    /// The subject's id and key. `None` if the record is erased or dropped, or if its shard has
    /// been added to `needed_shards`.
    fn key_of(&mut self, record: &Record) -> Result<Option<(SubjectId, Key)>> {
        let id = match (self.rule.by.subject(record), self.rule.without_subject) {
            (None, WithoutSubject::Drop) => return Ok(None),
            (None, WithoutSubject::Refuse) => {
                return Err(Error::refused(format_args!(
                    "the record at offset {} has no {}; set without_subject to \"seal\" or \"drop\" to go on",
                    record.offset, self.rule.by
                )));
            }
            (subject, _) => self.id_generator.subject_id(subject),
        };
        let stored =
            self.shards.get(&id.shard()).and_then(|shard| shard.contents.entries(id).next());
        let key = match (stored, self.new_keys.get(&id)) {
            (Some(SubjectEntry::Erased(_)), _) => return Ok(None),
            (Some(SubjectEntry::Key(key)), _) | (None, Some(&key)) => key,
            (None, None) if self.fresh_shards.contains(&id.shard()) => {
                let key = *lock(&self.keys.unstored_keys).entry(id).or_insert(Key::generate()?);
                *self.new_keys.entry(id).or_insert(key)
            }
            (None, None) => {
                self.needed_shards.insert(id.shard());
                return Ok(None);
            }
        };
        Ok(Some((id, key)))
    }

    /// Loads the shards that `seal` needed. A shard comes from the cache at first, and from the
    /// store if the cached copy lacked a subject.
    pub async fn load(&mut self) -> Result<()> {
        let (mut stale, mut absent): (BTreeSet<_>, BTreeSet<_>) =
            std::mem::take(&mut self.needed_shards)
                .into_iter()
                .partition(|id| self.shards.contains_key(id));
        self.loads += 1;
        if self.loads > MAX_PARTIAL_LOADS {
            absent.extend(ShardId::all().filter(|id| !self.shards.contains_key(id)));
        }
        if self.loads > 2 * MAX_PARTIAL_LOADS {
            stale.extend(ShardId::all().filter(|id| !self.fresh_shards.contains(id)));
        }
        self.shards.extend(self.keys.load(absent, false).await?);
        self.shards.extend(self.keys.load(stale.clone(), true).await?);
        self.fresh_shards.extend(stale);
        Ok(())
    }

    /// Stores the new keys, and returns how many records have no subject. This must succeed before a
    /// manifest lists the segment.
    pub async fn finish(self) -> Result<u64> {
        let mut by_shard: BTreeMap<ShardId, Vec<_>> = BTreeMap::new();
        self.new_keys
            .iter()
            .for_each(|(&id, &key)| by_shard.entry(id.shard()).or_default().push((id, key)));
        let keys = &self.keys;
        let shards = &self.shards;
        let writes = by_shard.into_iter().map(|(id, new)| async move {
            let add = |shard: &mut Shard| shard.add(&new);
            keys.shards.put(
                id,
                keys.update(&id.object_name(), shards.get(&id).cloned(), false, add).await?,
            );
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
        let unstored_keys = &mut lock(&self.keys.unstored_keys);
        unstored_keys.retain(|id, _| !self.new_keys.contains_key(id));
        unstored_keys.shrink_to_fit();
    }
}
