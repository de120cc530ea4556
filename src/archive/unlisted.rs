//! A partition's objects as the store lists them, and those among them that no manifest lists.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{INDEXES, Manifest, ManifestEntry, ObjectName, Partition, Segment};
use crate::base::Result;
use crate::format::{Offset, SegmentFormat};
use crate::store::Object;

/// The extension of the maintainer's note of which objects were unlisted, and when.
pub const GARBAGE_NOTE: &str = "garbage";
pub const PAGE_COPY: &str = "page-copy";

/// Every extension that a partition's objects have.
fn extensions() -> impl Iterator<Item = &'static str> {
    let segments = SegmentFormat::ALL.map(SegmentFormat::extension);
    segments.into_iter().chain([INDEXES, "page", PAGE_COPY, GARBAGE_NOTE])
}

/// `None` for a name that Frostline does not make.
fn parse_name(name: &str) -> Option<(ObjectName, &'static str)> {
    let (name, extension) = name.split_once('.')?;
    let name = ObjectName::try_from(name.to_owned()).ok().filter(|it| it.revision().is_some());
    name.zip(extensions().find(|it| *it == extension))
}

/// A partition's objects, by name and then by extension.
#[derive(Clone, Debug, Default)]
pub struct PartitionObjects(pub BTreeMap<ObjectName, BTreeMap<&'static str, Object>>);

impl PartitionObjects {
    /// The highest revision in any object's name. The manifest must have reached it.
    pub fn latest_revision(&self) -> u64 {
        self.0.keys().filter_map(ObjectName::revision).max().unwrap_or(0)
    }

    pub fn get(&self, name: &ObjectName, extension: &str) -> Option<&Object> {
        self.0.get(name)?.get(extension)
    }

    /// The object that holds a listed segment's batches.
    pub fn of_segment(&self, segment: &Segment) -> Option<&Object> {
        self.get(&segment.name, segment.format().extension())
    }

    /// The segment's object of this name, in whichever format it has.
    pub fn segment(&self, name: &ObjectName) -> Option<(SegmentFormat, &Object)> {
        SegmentFormat::ALL.into_iter().find_map(|it| Some((it, self.get(name, it.extension())?)))
    }
}

impl Partition {
    /// Lists the partition's objects. Names that Frostline does not make are left out, so that they
    /// are never reported or deleted.
    pub async fn objects(&self) -> Result<PartitionObjects> {
        let mut objects = PartitionObjects::default();
        for object in self.archive.store.list(&self.directory).await?.objects {
            if let Some((name, extension)) = parse_name(&object.name) {
                objects.0.entry(name).or_default().insert(extension, object);
            }
        }
        Ok(objects)
    }

    /// The highest revision in the names of the first segments from `offset` on. Unlike `objects`,
    /// it takes one request wherever the store can start a listing at a name.
    pub(super) async fn latest_revision_from(&self, offset: Offset) -> Result<u64> {
        let names =
            self.archive.store.names_after(&self.directory, &format!("{offset:020}")).await?;
        let revision = |name: &String| parse_name(name)?.0.revision();
        Ok(names.iter().filter_map(revision).max().unwrap_or(0))
    }

    /// Takes out of `objects` what `manifest` lists, in any of its histories.
    pub async fn remove_listed(
        &self,
        manifest: &Manifest,
        objects: &mut PartitionObjects,
    ) -> Result<()> {
        let superseded = manifest.divergences.iter().map(|divergence| &divergence.entries);
        for entries in superseded.chain([&manifest.entries]).collect::<Vec<_>>() {
            let mut walk = self.walk(entries, |_| true);
            while let Some(entry) = walk.next_entry().await? {
                objects.0.remove(match &entry {
                    ManifestEntry::Segment(segment) => &segment.name,
                    ManifestEntry::Page(page) => &page.name,
                });
            }
        }
        Ok(())
    }

    /// The `unlisted` segments that hold offsets which `manifest` lacks, each with the first range
    /// of such offsets. These segments may be the records' last copy.
    pub async fn recoverable(
        &self,
        manifest: &Manifest,
        unlisted: &PartitionObjects,
    ) -> Result<Vec<(ObjectName, Range<Offset>)>> {
        let wanted = manifest.wanted();
        let mut found = Vec::new();
        for name in unlisted.0.keys() {
            let Some((base, (format, object))) = name.base().zip(unlisted.segment(name)) else {
                continue;
            };
            // A segment that begins among the last archived offsets was replaced, or lost a race.
            let next = wanted.iter().find(|range| range.end > base);
            let Some(lacking) = next.filter(|it| it.start <= base || it.end < Offset::MAX) else {
                continue;
            };
            let index = self.find_index(name, format, object.len).await?.map(|found| found.index);
            let end = index.map_or(Some(base + 1), |it| Some(it.chunks.last()?.next_offset));
            let recoverable = base.max(lacking.start)..end.unwrap_or(base).min(lacking.end);
            if !recoverable.is_empty() && !manifest.is_overtaken(name, end.unwrap_or(base)) {
                found.push((name.clone(), recoverable));
            }
        }
        Ok(found)
    }
}
