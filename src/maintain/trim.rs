//! Moves a partition's start forward. `frostline trim`, DeleteRecords through the proxy and the
//! expiry of a deleted embedded topic all come here.

use std::sync::Arc;

use crate::archive::{Change, Manifest, Partition};
use crate::base::Result;
use crate::format::Offset;

/// Drops the offsets below `before` for good, and returns the new manifest. A partition without a
/// manifest gets one, so that a sidecar that is behind never uploads those records.
pub async fn trim(partition: &Partition, before: Offset) -> Result<Arc<Manifest>> {
    trim_if(partition, before, None).await
}

/// Like `trim`, for DeleteRecords on a broker. Fails if another cluster has adopted the archive.
pub async fn trim_for_broker(partition: &Partition, before: Offset) -> Result<Arc<Manifest>> {
    let topic_id = partition.id.topic_id;
    let manifest = trim_if(partition, before, Some(Change::RequireTopicId(topic_id))).await?;
    manifest.check_not_fenced(topic_id).map(|()| manifest)
}

async fn trim_if(
    partition: &Partition,
    before: Offset,
    condition: Option<Change>,
) -> Result<Arc<Manifest>> {
    // Under a mistyped prefix, a new archive would be trimmed in place of the real one.
    partition.archive.require().await?;
    partition.archive.probe_once().await?;
    let changes = condition.into_iter().chain([Change::Trim { before }]).collect();
    partition.amend(changes, before.max(Offset::ZERO)).await
}
