//! Moves a partition's start forward. `frostline trim`, DeleteRecords through the proxy and the
//! expiry of a deleted embedded topic all come here.

use std::sync::Arc;

use crate::archive::{Change, Manifest, Partition};
use crate::base::Result;
use crate::format::Offset;

/// Drops the offsets below `before` for good, and returns the new manifest. A partition without a
/// manifest gets one, so that a sidecar that is behind never uploads those records.
pub async fn trim(partition: &Partition, before: Offset) -> Result<Arc<Manifest>> {
    // Under a mistyped prefix, a new archive would be trimmed in place of the real one.
    partition.archive.require().await?;
    partition.archive.probe_once().await?;
    partition.amend(Change::Trim { before }, before.max(Offset::ZERO)).await
}
