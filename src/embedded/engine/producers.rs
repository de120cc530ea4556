//! Recognises an idempotent producer's repeats, from its last five batches as a broker does.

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
    /// First sequence, next sequence and base offset.
    recent: VecDeque<(i32, i32, Offset)>,
}

/// Sequences wrap to zero.
fn sequences(batch: &BatchHeader) -> (i32, i32) {
    (
        batch.base_sequence,
        batch.base_sequence.wrapping_add(batch.last_offset_delta).wrapping_add(1) & i32::MAX,
    )
}

impl Producers {
    /// Where the batch already is, if it is a repeat.
    pub fn check(&self, batch: &BatchHeader) -> Result<Option<Offset>, AppendError> {
        let Some(known) = self.0.get(&batch.producer_id) else { return Ok(None) };
        if batch.producer_epoch < known.epoch {
            return Err(AppendError::StaleProducer);
        }
        let mut recent = known.recent.iter().filter(|_| batch.producer_epoch == known.epoch);
        let expected = recent.clone().next_back().map_or(0, |&(_, next, _)| next);
        match recent.find(|&&(first, next, _)| (first, next) == sequences(batch)) {
            None if batch.base_sequence != expected => Err(AppendError::OutOfOrder),
            repeat => Ok(repeat.map(|&(.., offset)| offset)),
        }
    }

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
            let quietest =
                self.0.iter().min_by_key(|(_, producer)| producer.recent.back().map(|last| last.2));
            quietest.map(|(&id, _)| id).and_then(|id| self.0.remove(&id));
        }
    }
}
