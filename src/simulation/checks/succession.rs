//! The promises that relate a manifest to the revision before it.

use std::collections::BTreeSet;

use super::{Checker, offsets_of};
use crate::archive::{Divergence, Manifest, ManifestEntry};
use crate::format::{Batch, Offset};

impl Checker {
    /// Checks that `after` lost nothing of `before` without a reason, and counts what changed.
    pub(super) fn check_succession(
        &mut self,
        before: &Manifest,
        served_before: &[Batch],
        after: &Manifest,
        offsets_after: &BTreeSet<Offset>,
    ) {
        if self.scenario.loses_manifests && after.revision > before.revision + 1 {
            // A repaired manifest skips revisions. It may lack a commit that was made after the
            // damage and not copied yet.
            let lost = offsets_of(served_before)
                .into_iter()
                .find(|it| *it >= after.trimmed_to && !offsets_after.contains(it));
            return assert!(
                lost.is_none() || self.scenario.keys || self.scenario.unclean_elections,
                "a repair lost offset {lost:?}"
            );
        }
        assert_eq!(
            after.revision,
            before.revision + 1,
            "a write was not based on the one before it"
        );
        if before.has_older_history()
            && before.broker_compacts
            && self.scenario.follows_broker
            && !self.scenario.bucket_compacts
        {
            let older = after.trimmed_to..before.broker_cleaning.map_or(Offset::MAX, |it| it.from);
            let lost = offsets_of(served_before)
                .into_iter()
                .find(|it| older.contains(it) && !offsets_after.contains(it));
            assert!(lost.is_none(), "older history lost offset {lost:?} by default");
            self.count("older history kept", after.cleaning.is_some());
        }
        // An election can also revive an older history, which disputes offsets below the trim.
        let first_disputed =
            before.epochs.disputes(&after.lineage).first().map(|it| it.offsets.start);
        let restart = (before.restart_under(&after.lineage))
            .or(first_disputed.filter(|&it| it < before.trimmed_to && after.trimmed_to == it));
        self.count("restart", restart.is_some());
        assert!(
            restart.is_none() || self.scenario.unclean_elections,
            "a restart after clean elections"
        );
        if restart.is_some() {
            let kept = after.divergences.last().map(|last| &last.entries);
            return assert!(
                before.entries.is_empty() || kept == Some(&before.entries),
                "a history is lost"
            );
        }
        assert!(after.leader_epoch >= before.leader_epoch && after.trimmed_to >= before.trimmed_to);
        let is_new = |new: &&Divergence| before.divergences.iter().all(|old| old.id() != new.id());
        let diverged = after.divergences.last().filter(is_new);
        assert!(
            diverged.is_none() || self.scenario.unclean_elections,
            "a divergence after clean elections"
        );
        let kept =
            after.trimmed_to..diverged.map_or(Offset::MAX, |divergence| divergence.offsets.start);
        let lost = offsets_of(served_before)
            .into_iter()
            .find(|offset| kept.contains(offset) && !offsets_after.contains(offset));
        assert!(
            lost.is_none() || self.scenario.keys,
            "offset {lost:?} disappeared between {before:?} and {after:?}"
        );
        let kept_tombstones = |manifest: &Manifest| {
            manifest.cleaning.as_ref().map_or(0, |done| done.tombstones.len())
        };
        let same_records =
            (after.generation, after.trimmed_to) == (before.generation, before.trimmed_to);
        self.count(
            "tombstone removed",
            same_records && kept_tombstones(after) < kept_tombstones(before),
        );
        self.count(
            "mirrored",
            self.scenario.compaction
                && after.generation > before.generation
                && after.next_offset > before.next_offset,
        );
        let offsets_in_gaps = |manifest: &Manifest| {
            manifest.gaps.iter().map(|gap| gap.offsets.end - gap.offsets.start).sum::<i64>()
        };
        self.count("divergence", diverged.is_some());
        self.count("gap", offsets_in_gaps(after) > offsets_in_gaps(before));
        self.count(
            "gap filled",
            offsets_in_gaps(after) < offsets_in_gaps(before)
                && after.trimmed_to == before.trimmed_to,
        );
        self.count("takeover", after.writer != before.writer);
        self.count("trim", after.trimmed_to > before.trimmed_to);
        self.count("page", after.entries.iter().any(|entry| entry.level() > 1));
        self.count(
            "cleaned",
            after
                .entries
                .iter()
                .any(|entry| matches!(entry, ManifestEntry::Segment(segment) if segment.cleaned)),
        );
    }
}
