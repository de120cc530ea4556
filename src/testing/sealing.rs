//! Seals batches as a sidecar does for a shredded topic.

use std::sync::Arc;

use super::orders;
use crate::base::Result;
use crate::format::Batch;
use crate::shred::{KeyStore, Sealed, Sealer, ShredBy, ShredRule, WithoutSubject};

pub const BY_KEY: ShredRule = ShredRule { by: ShredBy::Key, without_subject: WithoutSubject::Seal };

/// Seals for `orders(0)`. New subjects' keys are stored only when the returned sealer is finished.
pub async fn seal(
    keys: &Arc<KeyStore>,
    rule: ShredRule,
    batches: &[Batch],
) -> Result<(Sealer, Vec<Batch>)> {
    let mut sealer = Sealer::new(keys, rule, orders(0)).await?;
    let mut sealed = Vec::new();
    while let Some(batch) = batches.get(sealed.len()) {
        match sealer.seal(batch)? {
            Sealed::Batch(batch) => sealed.push(batch),
            Sealed::NeedsShards => sealer.load().await?,
            Sealed::Unusable(cause) => panic!("{cause}"),
        }
    }
    Ok((sealer, sealed))
}
