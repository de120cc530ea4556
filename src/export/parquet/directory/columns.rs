//! Finds the columns that a directory needs after a run, and reads as little as it can for that.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::partition::{PartitionExport, Run};
use crate::base::Result;
use crate::export::Export;
use crate::export::decode::SeenTypes;
use crate::export::plan::outside;

impl Export {
    /// Widens the types of `earlier` for the records that are to be written, and drops each JSON
    /// field that no record has any more.
    pub(super) async fn update_types(
        self: &Arc<Self>,
        earlier: &Run,
        partitions: &[PartitionExport],
    ) -> Result<[SeenTypes; 2]> {
        let mut pending = Vec::new();
        let mut unchanged = BTreeMap::new();
        for partition @ PartitionExport { source, .. } in partitions {
            let ranges = partition.pending(earlier);
            let others = outside(&ranges, &source.offsets);
            unchanged.insert(partition.index(), (source.clone(), others));
            pending.push((source.clone(), ranges));
        }
        // The files of a partition that is not in this run stay as they are.
        let may_be_gone = |index, offset| {
            let ranges = unchanged.get(&index).map(|(_, ranges)| ranges);
            ranges.is_some_and(|ranges| !ranges.iter().any(|range| range.contains(&offset)))
        };
        let remaining = earlier.types.clone().map(|it| it.forget_records(may_be_gone));
        let has_lost_origins = remaining != earlier.types;
        let mut types = self.widen_types(remaining, pending).await?;
        if types.iter().any(SeenTypes::has_unknown_origins) {
            types = self.widen_types(types, unchanged.into_values().collect()).await?;
        }
        let types = types.map(SeenTypes::without_unknown_origins);
        // Newer origins alone are not worth a write, which would fail the runs of other partitions.
        let shape = |types: &[SeenTypes; 2]| types.clone().map(|it| it.forget_records(|_, _| true));
        let is_same = !has_lost_origins && shape(&types) == shape(&earlier.types);
        Ok(if is_same { earlier.types.clone() } else { types })
    }
}
