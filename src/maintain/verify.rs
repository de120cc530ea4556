//! Checks a partition's manifest against its objects.

use std::ops::Range;

use futures::StreamExt;
use serde::Serialize;

use crate::archive::{
    Entry, GARBAGE_NOTE, GapCause, Manifest, Partition, PartitionObjects, Segment, SegmentIndex,
};
use crate::base::{Error, ErrorKind, Result};
use crate::format::{Malformed, Offset, TransactionSummary, batches};

const PARALLEL_READS: usize = 8;
const ATTEMPTS: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Finding {
    Damage {
        offsets: Option<(Offset, Offset)>,
        message: String,
    },
    /// The first offset missing, and the next one present.
    Gap {
        offsets: (Offset, Offset),
        cause: GapCause,
        /// Present if it is in an earlier history.
        #[serde(skip_serializing_if = "Option::is_none")]
        read_as: Option<String>,
    },
    /// Records at these offsets may belong to keys that the broker has deleted.
    MissedTombstones {
        offsets: (Offset, Offset),
    },
    /// No manifest lists this object, though it holds offsets that the archive lacks.
    Recoverable {
        offsets: (Offset, Offset),
        object: String,
        /// It lies before the archive's start, where no gap shows that anything is missing.
        hidden: bool,
    },
    /// A gap that an operator lets readers pass.
    AcceptedGap {
        offsets: (Offset, Offset),
    },
    /// Set aside for a newer leader's records, and kept.
    Superseded {
        offsets: (Offset, Offset),
        object: String,
        /// The topic name that reads it.
        read_as: String,
    },
    /// In no manifest: replaced, being uploaded, or left by a failed upload.
    Orphan {
        object: String,
        bytes: u64,
    },
    /// No sidecar has recorded the partition.
    NoManifest,
}

impl Finding {
    pub fn is_problem(&self) -> bool {
        matches!(
            self,
            Self::Damage { .. }
                | Self::Gap { .. }
                | Self::MissedTombstones { .. }
                | Self::Recoverable { hidden: true, .. }
        )
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub segments: u64,
    pub bytes: u64,
    pub findings: Vec<Finding>,
}

struct Check<'a> {
    partition: &'a Partition,
    deep: bool,
    /// Objects that nothing has claimed yet.
    unclaimed: PartitionObjects,
    /// False if a page could not be read, so that its segments are among the unclaimed.
    read_all_pages: bool,
    report: Report,
}

/// Damage is a finding. An error means that the check could not be made.
pub async fn verify(partition: &Partition, deep: bool) -> Result<Report> {
    let partition = &partition.current();
    for _ in 1..ATTEMPTS {
        match verify_once(partition, deep).await {
            Err(error) if error.kind() == ErrorKind::Conflict => {}
            other => return other,
        }
    }
    verify_once(partition, deep).await
}

async fn verify_once(partition: &Partition, deep: bool) -> Result<Report> {
    let unclaimed = PartitionObjects::default();
    let mut check =
        Check { partition, deep, unclaimed, read_all_pages: true, report: Report::default() };
    // The manifest is read first, so all that it names was there before the listing began.
    match check.note(None, partition.checked_manifest().await)? {
        None => {}
        Some(None) => check.report.findings.push(Finding::NoManifest),
        Some(Some(manifest)) => {
            check.unclaimed = partition.objects().await?;
            check.manifest(&manifest).await?;
            if check.report.findings.iter().any(|finding| matches!(finding, Finding::Damage { .. }))
            {
                partition.check_not_collected(&manifest).await?;
            }
            if check.read_all_pages {
                check.unlisted(&manifest).await?;
            }
        }
    }
    Ok(check.report)
}

impl Check<'_> {
    fn url(&self, key: &str) -> String {
        self.partition.archive.store.url_of(key)
    }

    fn damage(&mut self, offsets: Option<&Range<Offset>>, error: &Error) {
        let offsets = offsets.map(|range| (range.start, range.end));
        self.report.findings.push(Finding::Damage { offsets, message: error.to_string() });
    }

    fn note<T>(&mut self, offsets: Option<&Range<Offset>>, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.kind() == ErrorKind::Damaged => {
                self.damage(offsets, &error);
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    async fn unlisted(&mut self, manifest: &Manifest) -> Result<()> {
        let partition = self.partition;
        for (name, offsets) in partition.recoverable(manifest, &self.unclaimed).await? {
            // Past the end, it is most likely an upload that is about to be committed.
            if offsets.start < manifest.next_offset {
                self.unclaimed.0.remove(&name);
                self.report.findings.push(Finding::Recoverable {
                    offsets: (offsets.start, offsets.end),
                    object: self.url(&partition.key(&name, "log")),
                    hidden: offsets.start < manifest.start_offset,
                });
            }
        }
        for (name, objects) in std::mem::take(&mut self.unclaimed.0) {
            for (extension, object) in objects.into_iter().filter(|(it, _)| *it != GARBAGE_NOTE) {
                let url = self.url(&partition.key(&name, extension));
                self.report.findings.push(Finding::Orphan { object: url, bytes: object.len });
            }
        }
        Ok(())
    }

    async fn manifest(&mut self, manifest: &Manifest) -> Result<()> {
        let mut covered = self.entries(&manifest.entries, None).await?;
        self.gaps(manifest, None);
        let findings = &mut self.report.findings;
        let doubted = manifest.doubted_below().map(|end| (manifest.start_offset, end));
        findings.extend(doubted.map(|offsets| Finding::MissedTombstones { offsets }));
        let accepted = manifest.accepted();
        findings.extend(accepted.map(|gap| Finding::AcceptedGap { offsets: (gap.start, gap.end) }));
        covered.extend(manifest.gaps.iter().map(|gap| gap.offsets.clone()));
        covered.sort_by_key(|range| range.start);
        let mut reached = manifest.start_offset;
        for range in covered.into_iter().chain([manifest.next_offset..Offset::MAX]) {
            let start = range.start.max(manifest.start_offset);
            if start != reached {
                let fault = if start > reached {
                    "are in no segment and no gap"
                } else {
                    "are listed twice"
                };
                let error = Error::damaged(format_args!("these offsets {fault}"))
                    .at(self.url(&self.partition.directory));
                self.damage(Some(&(start.min(reached)..start.max(reached))), &error);
            }
            reached = range.end;
        }
        for divergence in &manifest.divergences {
            let read_as = divergence.public_name(&self.partition.id);
            if let Some(history) = &divergence.manifest {
                self.gaps(history, Some(&read_as));
            }
            self.entries(&divergence.entries, Some(read_as)).await?;
        }
        Ok(())
    }

    fn gaps(&mut self, manifest: &Manifest, read_as: Option<&String>) {
        for gap in &manifest.gaps {
            let findings = manifest.unaccepted_in(gap).into_iter().map(|part| Finding::Gap {
                offsets: (part.start, part.end),
                cause: gap.cause,
                read_as: read_as.cloned(),
            });
            self.report.findings.extend(findings);
        }
    }

    /// Checks every segment, and returns the offsets that the entries stand for.
    async fn entries(
        &mut self,
        entries: &[Entry],
        read_as: Option<String>,
    ) -> Result<Vec<Range<Offset>>> {
        let (mut pending, mut covered): (Vec<_>, _) =
            (entries.iter().rev().cloned().collect(), Vec::new());
        let (partition, mut segments) = (self.partition, Vec::new());
        while let Some(entry) = pending.pop() {
            match entry {
                Entry::Segment(segment) => segments.push(segment),
                Entry::Page(page) => {
                    self.unclaimed.0.remove(&page.name);
                    match self.note(Some(&page.extent.offsets), partition.page(&page).await)? {
                        Some(contents) => pending.extend(contents.iter().rev().cloned()),
                        None => {
                            self.read_all_pages = false;
                            covered.push(page.extent.offsets);
                        }
                    }
                }
            }
        }
        let indexes = segments
            .into_iter()
            .map(|segment| async move { (partition.index(&segment).await, segment) });
        let mut indexes = futures::stream::iter(indexes).buffered(PARALLEL_READS);
        while let Some((index, segment)) = indexes.next().await {
            let index = self.note(Some(&segment.offsets), index)?;
            self.segment(&segment, index.as_deref()).await?;
            if let Some(read_as) = read_as.clone() {
                let object = self.url(&partition.key(&segment.name, "log"));
                let offsets = (segment.offsets.start, segment.offsets.end);
                self.report.findings.push(Finding::Superseded { offsets, object, read_as });
            }
            covered.push(segment.offsets);
        }
        Ok(covered)
    }

    async fn segment(&mut self, segment: &Segment, index: Option<&SegmentIndex>) -> Result<()> {
        self.report.segments += 1;
        self.report.bytes += segment.bytes;
        let len = self.unclaimed.get(&segment.name, "log").map(|object| object.len);
        self.unclaimed.0.remove(&segment.name);
        let key = self.partition.key(&segment.name, "log");
        let fault = match (len, index) {
            (None, _) => Some("the manifest lists it, but it does not exist".to_owned()),
            (Some(len), _) if len != segment.bytes => {
                Some(format!("it has {len} bytes, and the manifest says {}", segment.bytes))
            }
            (_, Some(index)) if self.deep => {
                self.read_all(segment, index).await?.map(|cause| cause.to_string())
            }
            _ => None,
        };
        if let Some(fault) = fault {
            self.damage(
                Some(&segment.offsets),
                &self.partition.archive.error_at(&key, Error::damaged(fault)),
            );
        }
        Ok(())
    }

    /// Reads every byte, and works out again what the index says.
    async fn read_all(
        &mut self,
        segment: &Segment,
        index: &SegmentIndex,
    ) -> Result<Option<Malformed>> {
        let partition = self.partition;
        let mut reads = partition.scan(segment, index, 0..index.chunks.len()).enumerate();
        let (mut transactions, mut whole, mut start) =
            (TransactionSummary::default(), true, segment.offsets.start);
        while let Some((at, bytes)) = reads.next().await {
            let chunk = &index.chunks[at];
            let offsets = std::mem::replace(&mut start, chunk.next_offset)..chunk.next_offset;
            let Some(bytes) = self.note(Some(&offsets), bytes)? else {
                whole = false;
                continue;
            };
            let mut reached = offsets.start;
            let checked = batches(bytes).try_for_each(|batch| {
                let batch = batch?;
                batch.check_crc()?;
                let before = std::mem::replace(&mut reached, batch.header.next_offset());
                if reached <= before || batch.header.max_timestamp > chunk.max_timestamp {
                    return Err(Malformed::invalid("a batch disagrees with the index"));
                }
                transactions.append(&batch)
            });
            if checked.is_err() || reached != chunk.next_offset {
                return Ok(checked
                    .err()
                    .or(Some(Malformed::invalid("a chunk disagrees with the index"))));
            }
        }
        let differs = whole && transactions != index.transactions;
        Ok(differs.then(|| Malformed::invalid("its transactions disagree with the index")))
    }
}
