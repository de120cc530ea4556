//! A manifest's entries form a tree: the newest segments inline, older ones in pages, and pages
//! in pages. A commit therefore stays small, and a seek costs one read for each level.

use std::ops::Range;

use super::{Extent, ObjectName, Page};
use crate::archive::{ManifestEntry, Partition, Segment};
use crate::base::Result;
use crate::format::Offset;

/// Yields, in order, the entries whose extent passes a filter. Other pages are not read.
pub struct EntryWalk<'a, F> {
    partition: &'a Partition,
    /// The entries still to yield, with the next on top.
    stack: Vec<ManifestEntry>,
    filter: F,
}

impl<F: Fn(&Extent) -> bool> EntryWalk<'_, F> {
    fn push(&mut self, entries: &[ManifestEntry]) {
        let passing = entries.iter().rev().filter(|entry| (self.filter)(&entry.extent()));
        self.stack.extend(passing.cloned());
    }

    /// The next segment, or the next page before its contents. After an error the walk goes on
    /// past the page that caused it.
    pub async fn next_entry(&mut self) -> Result<Option<ManifestEntry>> {
        let entry = self.stack.pop();
        if let Some(ManifestEntry::Page(page)) = &entry {
            let entries = self.partition.page(page).await?;
            self.push(&entries);
        }
        Ok(entry)
    }

    pub async fn next(&mut self) -> Result<Option<Segment>> {
        while let Some(entry) = self.next_entry().await? {
            if let ManifestEntry::Segment(segment) = entry {
                return Ok(Some(segment));
            }
        }
        Ok(None)
    }
}

impl Partition {
    pub fn walk<F: Fn(&Extent) -> bool>(
        &self,
        entries: &[ManifestEntry],
        filter: F,
    ) -> EntryWalk<'_, F> {
        let mut walk = EntryWalk { partition: self, stack: Vec::new(), filter };
        walk.push(entries);
        walk
    }

    pub async fn segments(&self, entries: &[ManifestEntry]) -> Result<Vec<Segment>> {
        let mut walk = self.walk(entries, |_| true);
        let mut all = Vec::new();
        while let Some(segment) = walk.next().await? {
            all.push(segment);
        }
        Ok(all)
    }

    pub async fn segment_at(
        &self,
        entries: &[ManifestEntry],
        offset: Offset,
    ) -> Result<Option<Segment>> {
        self.walk(entries, move |extent| extent.offsets.contains(&offset)).next().await
    }

    /// Replaces the pages that span `offset` by their contents, so that an edit can reach it.
    /// Returns the index of the first entry that ends after `offset`.
    pub(in crate::archive) async fn expand_pages_at(
        &self,
        entries: &mut Vec<ManifestEntry>,
        offset: Offset,
    ) -> Result<usize> {
        loop {
            let at = entries.partition_point(|entry| entry.extent().offsets.end <= offset);
            match entries.get(at) {
                Some(ManifestEntry::Page(page)) if page.extent.offsets.start <= offset => {
                    let contents = self.page(page).await?;
                    entries.splice(at..=at, contents.iter().cloned());
                }
                _ => return Ok(at),
            }
        }
    }

    /// Writes pages until few enough entries are left.
    pub(in crate::archive) async fn move_into_pages(
        &self,
        entries: &mut Vec<ManifestEntry>,
        revision: u64,
    ) -> Result<()> {
        loop {
            let levels: Vec<u8> = entries.iter().map(ManifestEntry::level).collect();
            let Some(run) = next_page_contents(&levels, self.archive.page_len) else {
                return Ok(());
            };
            let contents = &entries[run.clone()];
            let Some(extent) = Extent::of(contents) else { return Ok(()) };
            let name = ObjectName::new(None, revision, &self.archive.system.token());
            self.write_page(&name, &contents.to_vec()).await?;
            let level = levels[run.start].saturating_add(1);
            entries.splice(run, [ManifestEntry::Page(Page { name, level, extent })]);
        }
    }
}

/// The entries to move into a page next, given each entry's level. Levels should fall towards the
/// end of the list.
fn next_page_contents(levels: &[u8], page_len: usize) -> Option<Range<usize>> {
    let mut start = 0;
    for run in levels.chunk_by(PartialEq::eq) {
        let end = start + run.len();
        let left_by_an_edit = levels.get(end).is_some_and(|&next| next > run[0]);
        // Some segments stay inline for readers at the end. Pages wait longer, to save a level.
        let limit = page_len + if run[0] == 0 { page_len / 8 } else { page_len };
        if left_by_an_edit || run.len() > limit {
            return Some(start..end.min(start + page_len));
        }
        start = end;
    }
    None
}
