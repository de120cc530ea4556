//! Checks a partition's manifest against its objects.

use std::ops::Range;

use futures::StreamExt;
use serde::Serialize;

use crate::archive::TimeSpan;
use crate::archive::{
    GARBAGE_NOTE, GapCause, Manifest, ManifestEntry, Partition, PartitionObjects, Segment,
    SegmentIndex,
};
use crate::base::{Error, ErrorKind, Result, Timestamp};
use crate::format::{Malformed, Offset, TransactionSummary, batches};

const PARALLEL_READS: usize = 8;
const ATTEMPTS: usize = 3;

/// One thing that `verify` noticed. Each `offsets` is a first offset and an exclusive end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Finding {
    Damage {
        offsets: Option<(Offset, Offset)>,
        message: String,
    },
    /// Offsets that the archive has lost, and whose loss nobody has accepted.
    Gap {
        offsets: (Offset, Offset),
        cause: GapCause,
        /// If the gap is in an earlier history, the topic name of that history.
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
        /// The offsets lie before the archive's start, where no gap shows that they are missing.
        hidden: bool,
    },
    /// A gap that an operator lets readers pass.
    AcceptedGap {
        offsets: (Offset, Offset),
    },
    /// A segment of an earlier history, set aside because a newer leader reused its offsets.
    Superseded {
        offsets: (Offset, Offset),
        object: String,
        /// The topic name under which the segment can be read.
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
    /// Whether an operator should act on it. The other findings are for information.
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
pub struct VerifyReport {
    pub segments: u64,
    pub bytes: u64,
    pub findings: Vec<Finding>,
}

struct Verifier<'a> {
    partition: &'a Partition,
    deep: bool,
    /// The partition's objects, less those found in the manifest so far.
    unlisted: PartitionObjects,
    /// False if a page could not be read. Its segments then remain in `unlisted`, though they are
    /// no orphans.
    read_all_pages: bool,
    report: VerifyReport,
}

/// Damage is returned as a finding; an error means that the check could not be made. With `deep`,
/// every segment is read in full.
pub async fn verify(partition: &Partition, deep: bool) -> Result<VerifyReport> {
    let partition = &partition.current();
    for _ in 1..ATTEMPTS {
        match verify_once(partition, deep).await {
            Err(error) if error.kind() == ErrorKind::Conflict => {}
            other => return other,
        }
    }
    verify_once(partition, deep).await
}

async fn verify_once(partition: &Partition, deep: bool) -> Result<VerifyReport> {
    let unlisted = PartitionObjects::default();
    let mut verifier = Verifier {
        partition,
        deep,
        unlisted,
        read_all_pages: true,
        report: VerifyReport::default(),
    };
    // The manifest is read before the objects are listed, so the listing includes all that it
    // names.
    match verifier.catch_damage(None, partition.checked_manifest().await)? {
        None => {}
        Some(None) => verifier.report.findings.push(Finding::NoManifest),
        Some(Some(manifest)) => {
            verifier.unlisted = partition.objects().await?;
            verifier.verify_manifest(&manifest).await?;
            let is_damage = |finding: &Finding| matches!(finding, Finding::Damage { .. });
            if verifier.report.findings.iter().any(is_damage) {
                partition.check_not_collected(&manifest).await?;
            }
            if verifier.read_all_pages {
                verifier.report_unlisted(&manifest).await?;
            }
        }
    }
    Ok(verifier.report)
}

impl Verifier<'_> {
    fn url(&self, key: &str) -> String {
        self.partition.archive.store.url_of(key)
    }

    fn add_damage(&mut self, offsets: Option<&Range<Offset>>, error: &Error) {
        let offsets = offsets.map(|range| (range.start, range.end));
        self.report.findings.push(Finding::Damage { offsets, message: error.to_string() });
    }

    /// Turns a `Damaged` error into a finding, and then returns `None`.
    fn catch_damage<T>(
        &mut self,
        offsets: Option<&Range<Offset>>,
        result: Result<T>,
    ) -> Result<Option<T>> {
        match result {
            Err(error) if error.kind() == ErrorKind::Damaged => {
                self.add_damage(offsets, &error);
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    async fn report_unlisted(&mut self, manifest: &Manifest) -> Result<()> {
        let partition = self.partition;
        for (name, offsets) in partition.recoverable(manifest, &self.unlisted).await? {
            // An object past the archive's end is most likely an upload that is about to be
            // committed.
            if offsets.start < manifest.next_offset {
                let Some((format, _)) = self.unlisted.segment(&name) else { continue };
                self.unlisted.0.remove(&name);
                self.report.findings.push(Finding::Recoverable {
                    offsets: (offsets.start, offsets.end),
                    object: self.url(&partition.key(&name, format.extension())),
                    hidden: offsets.start < manifest.start_offset,
                });
            }
        }
        for (name, objects) in std::mem::take(&mut self.unlisted.0) {
            for (extension, object) in objects.into_iter().filter(|(it, _)| *it != GARBAGE_NOTE) {
                let url = self.url(&partition.key(&name, extension));
                self.report.findings.push(Finding::Orphan { object: url, bytes: object.len });
            }
        }
        Ok(())
    }

    async fn verify_manifest(&mut self, manifest: &Manifest) -> Result<()> {
        let mut covered = self.verify_entries(&manifest.entries, None).await?;
        self.report_gaps(manifest, None);
        let findings = &mut self.report.findings;
        let missed_tombstones =
            manifest.unaccepted_missed_tombstones_below().map(|end| (manifest.start_offset, end));
        findings.extend(missed_tombstones.map(|offsets| Finding::MissedTombstones { offsets }));
        let accepted = manifest.accepted();
        findings.extend(accepted.map(|gap| Finding::AcceptedGap { offsets: (gap.start, gap.end) }));
        // Segments and gaps together must cover each offset exactly once.
        covered.extend(manifest.gaps.iter().map(|gap| gap.offsets.clone()));
        covered.sort_by_key(|range| range.start);
        let mut next_offset = manifest.start_offset;
        for range in covered.into_iter().chain([manifest.next_offset..Offset::MAX]) {
            let start = range.start.max(manifest.start_offset);
            if start != next_offset {
                let fault = if start > next_offset {
                    "are in no segment and no gap"
                } else {
                    "are listed twice"
                };
                let error = Error::damaged(format_args!("these offsets {fault}"))
                    .at(self.url(&self.partition.directory));
                self.add_damage(Some(&(start.min(next_offset)..start.max(next_offset))), &error);
            }
            next_offset = range.end;
        }
        for divergence in &manifest.divergences {
            let read_as = divergence.public_name(&self.partition.id);
            if let Some(history) = &divergence.manifest {
                self.report_gaps(history, Some(&read_as));
            }
            self.verify_entries(&divergence.entries, Some(read_as)).await?;
        }
        Ok(())
    }

    fn report_gaps(&mut self, manifest: &Manifest, read_as: Option<&String>) {
        for gap in &manifest.gaps {
            let findings = manifest.unaccepted_in(gap).into_iter().map(|part| Finding::Gap {
                offsets: (part.start, part.end),
                cause: gap.cause,
                read_as: read_as.cloned(),
            });
            self.report.findings.extend(findings);
        }
    }

    /// Checks every page and segment under `entries`, and returns the offsets that they cover.
    /// `read_as` is the topic name of an earlier history, if the entries belong to one.
    async fn verify_entries(
        &mut self,
        entries: &[ManifestEntry],
        read_as: Option<String>,
    ) -> Result<Vec<Range<Offset>>> {
        let mut unvisited: Vec<_> = entries.iter().rev().cloned().collect();
        let mut covered = Vec::new();
        let partition = self.partition;
        let mut segments = Vec::new();
        while let Some(entry) = unvisited.pop() {
            match entry {
                ManifestEntry::Segment(segment) => segments.push(segment),
                ManifestEntry::Page(page) => {
                    self.unlisted.0.remove(&page.name);
                    let contents = partition.page(&page).await;
                    match self.catch_damage(Some(&page.extent.offsets), contents)? {
                        Some(contents) => unvisited.extend(contents.iter().rev().cloned()),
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
            // An object that is gone or cut short takes its index with it, which is one fault.
            let len = self.unlisted.of_segment(&segment).map(|object| object.len);
            let index = match segment.stored {
                Some(stored) if len != Some(stored.bytes) => None,
                _ => self.catch_damage(Some(&segment.offsets), index)?,
            };
            self.verify_segment(&segment, index.as_deref()).await?;
            if let Some(read_as) = read_as.clone() {
                let object = self.url(&partition.segment_key(&segment));
                let offsets = (segment.offsets.start, segment.offsets.end);
                self.report.findings.push(Finding::Superseded { offsets, object, read_as });
            }
            covered.push(segment.offsets);
        }
        Ok(covered)
    }

    async fn verify_segment(
        &mut self,
        segment: &Segment,
        index: Option<&SegmentIndex>,
    ) -> Result<()> {
        self.report.segments += 1;
        self.report.bytes += segment.bytes;
        let len = self.unlisted.of_segment(segment).map(|object| object.len);
        self.unlisted.0.remove(&segment.name);
        let key = self.partition.segment_key(segment);
        let fault = match (len, index) {
            (None, _) => Some("the manifest lists it, but it does not exist".to_owned()),
            (Some(len), _) if len != segment.stored_bytes() => Some(format!(
                "it has {len} bytes, and the manifest says {}",
                segment.stored_bytes()
            )),
            (_, Some(index)) if self.deep => {
                self.verify_bytes(segment, index).await?.map(|cause| cause.to_string())
            }
            _ => None,
        };
        if let Some(fault) = fault {
            self.add_damage(
                Some(&segment.offsets),
                &self.partition.archive.error_at(&key, Error::damaged(fault)),
            );
        }
        Ok(())
    }

    /// Reads the whole segment, and returns the first way in which its batches disagree with the
    /// index. A chunk that fails its checksum becomes a finding of its own.
    async fn verify_bytes(
        &mut self,
        segment: &Segment,
        index: &SegmentIndex,
    ) -> Result<Option<Malformed>> {
        let partition = self.partition;
        let mut reads = partition.scan(segment, index, 0..index.chunks.len()).enumerate();
        let mut transactions = TransactionSummary::default();
        let mut all_chunks_read = true;
        let mut start = segment.offsets.start;
        while let Some((at, bytes)) = reads.next().await {
            let chunk = &index.chunks[at];
            let offsets = std::mem::replace(&mut start, chunk.next_offset)..chunk.next_offset;
            let Some(bytes) = self.catch_damage(Some(&offsets), bytes)? else {
                all_chunks_read = false;
                continue;
            };
            let mut next_offset = offsets.start;
            let result = batches(bytes).try_for_each(|batch| {
                let batch = batch?;
                batch.check_crc()?;
                let before = std::mem::replace(&mut next_offset, batch.header.next_offset());
                let times = chunk.record_times;
                // Bounds that were not worked out cannot be wrong.
                let has_other_times =
                    times.earliest != Timestamp::NONE && times.with(TimeSpan::of(&batch)) != times;
                if next_offset <= before
                    || batch.header.max_timestamp > chunk.max_timestamp
                    || has_other_times
                {
                    return Err(Malformed::invalid("a batch disagrees with the index"));
                }
                transactions.append(&batch)
            });
            if result.is_err() || next_offset != chunk.next_offset {
                return Ok(result
                    .err()
                    .or(Some(Malformed::invalid("a chunk disagrees with the index"))));
            }
        }
        let differs = all_chunks_read && transactions != index.transactions;
        Ok(differs.then(|| Malformed::invalid("its transactions disagree with the index")))
    }
}
