//! Detects an idempotent producer's duplicates from its last five batches, as a broker does.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::AppendError;
use crate::format::{BatchHeader, Offset, ProducerId};

const REMEMBERED_BATCHES: usize = 5;
const MAX_PRODUCERS: usize = 10_000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Producers(BTreeMap<ProducerId, Producer>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Producer {
    epoch: i16,
    /// For each recent batch: its first sequence, the sequence after it, and its base offset.
    recent: VecDeque<(i32, i32, Offset)>,
}

/// The batch's first sequence, and the sequence after its last. Sequences wrap to zero.
fn sequences(batch: &BatchHeader) -> (i32, i32) {
    (
        batch.base_sequence,
        batch.base_sequence.wrapping_add(batch.last_offset_delta).wrapping_add(1) & i32::MAX,
    )
}

impl Producers {
    /// Returns the original's base offset if `batch` is a duplicate. Fails if its producer epoch is
    /// stale or its sequence is out of order.
    pub fn check_sequence(&self, batch: &BatchHeader) -> Result<Option<Offset>, AppendError> {
        let Some(producer) = self.0.get(&batch.producer_id) else { return Ok(None) };
        if batch.producer_epoch < producer.epoch {
            return Err(AppendError::StaleProducer);
        }
        let mut recent = producer.recent.iter().filter(|_| batch.producer_epoch == producer.epoch);
        let expected = recent.clone().next_back().map_or(0, |&(_, next, _)| next);
        match recent.find(|&&(first, next, _)| (first, next) == sequences(batch)) {
            None if batch.base_sequence != expected => Err(AppendError::OutOfOrder),
            duplicate => Ok(duplicate.map(|&(.., offset)| offset)),
        }
    }

    /// Remembers an appended batch.
    pub fn note(&mut self, batch: &BatchHeader) {
        if batch.producer_id.0 < 0 || batch.base_sequence < 0 {
            return;
        }
        let producer = self.0.entry(batch.producer_id).or_default();
        if std::mem::replace(&mut producer.epoch, batch.producer_epoch) != batch.producer_epoch {
            producer.recent.clear();
        }
        let (first, next) = sequences(batch);
        producer.recent.push_back((first, next, batch.base_offset));
        producer.recent.drain(..producer.recent.len().saturating_sub(REMEMBERED_BATCHES));
        if self.0.len() > MAX_PRODUCERS {
            let least_recent =
                self.0.iter().min_by_key(|(_, producer)| producer.recent.back().map(|last| last.2));
            least_recent.map(|(&id, _)| id).and_then(|id| self.0.remove(&id));
        }
    }
}
