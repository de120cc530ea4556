//! Tries what a sidecar needs of the broker's machine.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};

use super::{Report, Verdict};
use crate::archive::GapCause;
use crate::base::globs::{TopicChoice, repartition_note};
use crate::base::words::count;
use crate::base::{
    Disk, Error, ErrorKind, IfPresent, IoContext, OsDisk, Position, Result, System, TopicName,
};
use crate::config::{Size, Span};
use crate::format::names::{self, Stage};
use crate::format::{HEADER_LEN, Malformed, Offset, describe_offsets, old_message};
use crate::log::{BatchReader, LogDir, ReadStep, SegmentFile};
use crate::offload::{Settings, check_log_dir};
use crate::shred;

const MAX_OBSTACLES: usize = 20;
const WATCH_LIMIT: &str = "/proc/sys/fs/inotify/max_user_watches";

#[derive(Default)]
struct Survey {
    partitions: u64,
    topics: BTreeSet<TopicName>,
    repartition_topics: BTreeSet<TopicName>,
    /// What will keep records out of the archive.
    obstacles: BTreeSet<String>,
    /// A segment to try a link on.
    sample: Option<PathBuf>,
    /// Among partitions that retention has reached, the one whose oldest segment closed last.
    shortest: Option<(Duration, String)>,
}

pub fn check(settings: &Settings, local_retention: Option<Span>, report: &mut Report) {
    let (mut partitions, mut shortest) = (0, None);
    let mut topics = BTreeSet::new();
    for (number, path) in settings.log_dirs.iter().enumerate() {
        let log_dir = LogDir::new(Arc::new(OsDisk), path.clone());
        let survey = match survey(settings, &log_dir) {
            Ok(survey) => survey,
            Err(error) => {
                report.note("log dir", Verdict::Fail, error);
                continue;
            }
        };
        report.note(
            "log dir",
            Verdict::Ok,
            format_args!(
                "{} has {} to archive",
                path.display(),
                count(survey.partitions, "partition")
            ),
        );
        if survey.partitions > 0 && log_dir.watermarks().is_ok_and(|found| found.file.is_none()) {
            report.note("log dir", Verdict::Warn, "it has no replication-offset-checkpoint, so nothing counts as committed; for a copy, use --assume-committed");
        }
        for obstacle in survey.obstacles.iter().take(MAX_OBSTACLES) {
            report.note("records", Verdict::Fail, obstacle);
        }
        if let Some(more) =
            survey.obstacles.len().checked_sub(MAX_OBSTACLES).filter(|&more| more > 0)
        {
            report.note("records", Verdict::Fail, format_args!("and {more} more"));
        }
        if let Some(note) = repartition_note(&survey.repartition_topics) {
            report.note("topics", Verdict::Warn, note);
        }
        let own_file = Some(path.join(names::META_PROPERTIES)).filter(|file| file.exists());
        match survey.sample.or(own_file) {
            Some(file) => drop(report.judge(
                "hard links",
                Verdict::Fail,
                link(&file, &settings.pin_dir(number)),
            )),
            None => report.note(
                "hard links",
                Verdict::Warn,
                "there is no file to try one on; check again once the broker has a topic",
            ),
        }
        report.judge("free space", Verdict::Warn, free_space(settings, path));
        partitions += survey.partitions;
        topics.extend(survey.topics);
        shortest = shortest.into_iter().chain(survey.shortest).min();
    }
    for note in shred::unmatched_rules(&settings.shredding, &topics) {
        report.note("shredding", Verdict::Warn, note);
    }
    let watches = std::fs::read_to_string(WATCH_LIMIT).doing("read", Path::new(WATCH_LIMIT));
    let watches = watches.and_then(|text| text.trim().parse().map_err(Error::refused));
    report.judge(
        "watch limit",
        Verdict::Warn,
        watches.and_then(|limit| {
            within(partitions, limit, "watches", "fs.inotify.max_user_watches with sysctl")
        }),
    );
    let files = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    report.judge(
        "open files",
        Verdict::Warn,
        within(partitions, files, "open files", "the hard limit, which is LimitNOFILE to systemd"),
    );
    retention(
        settings,
        local_retention.map(|span| (span.0, "the broker".to_owned())).or(shortest),
        report,
    );
}

fn survey(settings: &Settings, log_dir: &LogDir) -> Result<Survey> {
    check_log_dir(settings, &OsDisk, log_dir)?;
    let (mut survey, now) = (Survey::default(), System::real().now());
    for partition in log_dir.partitions()? {
        match settings.topics.choice(&partition.0) {
            TopicChoice::Chosen => {}
            TopicChoice::Excluded => continue,
            TopicChoice::Repartition => {
                survey.repartition_topics.insert(partition.0);
                continue;
            }
        }
        survey.partitions += 1;
        survey.topics.insert(partition.0.clone());
        let files = log_dir.partition(&partition.0, partition.1).segments()?.unwrap_or_default();
        survey.obstacles.extend(
            shred::ShredChoice::of(&partition.0, &settings.shredding)
                .err()
                .map(|it| it.to_string()),
        );
        let Some(first) = files.first() else { continue };
        let dir = log_dir.partition(&partition.0, partition.1);
        survey.obstacles.extend(old_format(&files)?);
        if let Some(start) = log_dir.remote_from(dir.identity()?.epochs.start(), &files)? {
            let cause = GapCause::KafkaTieredStorage;
            survey.obstacles.insert(format!(
                "{}: {} {cause}, so they become a gap unless they are archived already",
                dir.path.display(),
                describe_offsets(&(start..first.base))
            ));
        }
        let file = match OsDisk.open(&first.path).doing("open", &first.path) {
            Err(error) if error.kind() == ErrorKind::Missing => continue,
            other => other?,
        };
        // A broker deletes a segment by the time of its last record.
        let closed_at = file.stat().doing("read", &first.path)?.modified;
        if first.base > Offset::ZERO && files.len() > 1 && !log_dir.is_compacted(&partition)? {
            let kept = Duration::from_secs(now.since(closed_at).as_secs());
            survey.shortest = survey
                .shortest
                .into_iter()
                .chain([(kept, format!("{}-{}", partition.0, partition.1))])
                .min();
        }
        // The newest is the one least likely to be deleted meanwhile.
        survey.sample = files.last().map(|last| last.path.clone());
    }
    Ok(survey)
}

/// A topic's format changes seldom, so each file's first message tells enough.
fn old_format(files: &[SegmentFile]) -> Result<Option<String>> {
    let mut found: Option<(&Path, Range<Offset>)> = None;
    for file in files.iter().filter(|file| file.stage == Stage::Live) {
        let Some(opened) = OsDisk.open(&file.path).doing("open", &file.path).if_present()? else {
            continue;
        };
        if old_message(&opened.read_at(Position(0), HEADER_LEN).doing("read", &file.path)?)
            .is_some()
            && let ReadStep::Bad(bad) =
                BatchReader::new(opened, Position(0), file.base).step().doing("read", &file.path)?
            && matches!(bad.cause, Malformed::LegacyMagic(_))
        {
            found.get_or_insert((&file.path, bad.offsets.clone())).1.end = bad.offsets.end;
        }
    }
    Ok(found.map(|(path, offsets)| {
        format!(
            "{}: {} {}, so they become a gap; copy them with a consumer if you need them",
            path.display(),
            describe_offsets(&offsets),
            GapCause::OldFormat
        )
    }))
}

/// Uses the nearest directory that exists, so that it creates none under the wrong owner.
fn link(file: &Path, pin_dir: &Path) -> Result<String> {
    let parent = pin_dir.ancestors().find(|dir| dir.is_dir()).unwrap_or(pin_dir);
    let scratch = tempfile::Builder::new()
        .prefix(".frostline-check")
        .tempdir_in(parent)
        .doing("write in", parent)?;
    OsDisk.link(file, &scratch.path().join("pin")).map_err(|cause| {
        Error::refused(format_args!(
            "cannot link {} into {}: {cause}; put data_dir or offload.pin_dirs on the log dir's mount, make that writable, and run as the broker's user",
            file.display(),
            parent.display()
        ))
    })?;
    Ok(format!("pins work under {}", parent.display()))
}

fn free_space(settings: &Settings, dir: &Path) -> Result<String> {
    let disk = OsDisk.space(dir).doing("measure", dir)?;
    let room = settings.pin_room(disk, 0);
    let facts = format!("{} is free, and pins may take {}", Size(disk.free), Size(room));
    match settings.pin_limit {
        _ if room == 0 => Err(Error::refused(facts)
            .remedy("an outage would lose records; free space, or lower min_free_space")),
        Some(limit) if room < limit => Err(Error::refused(facts)
            .remedy("an outage would drop pins before pin_limit; free space, or lower that")),
        _ => Ok(facts),
    }
}

/// Leaves as much again for the broker's growth and for others.
fn within(partitions: u64, limit: u64, what: &str, setting: &str) -> Result<String> {
    let (facts, wanted) =
        (format!("{limit} {what} for {}", count(partitions, "partition")), 2 * partitions + 256);
    if limit >= wanted {
        Ok(facts)
    } else {
        Err(Error::refused(facts).remedy(format_args!("raise {setting} to at least {wanted}")))
    }
}

fn retention(settings: &Settings, shortest: Option<(Duration, String)>, report: &mut Report) {
    let needed = Span(settings.longest_wait());
    let (verdict, message) = match shortest {
        None => (
            Verdict::Ok,
            format!(
                "no partition shows its retention yet; keep it well above {needed}, or try one with --local-retention"
            ),
        ),
        Some((kept, place)) if kept >= needed.0 => (
            Verdict::Ok,
            format!(
                "{place} keeps at least {}, and an upload with a takeover can take {needed}",
                Span(kept)
            ),
        ),
        Some((kept, place)) => (
            Verdict::Warn,
            format!(
                "{place} keeps perhaps only {}, and an upload with a takeover can take {needed}, so records would rest on pins alone; raise it, or lower max_lag and takeover_after",
                Span(kept)
            ),
        ),
    };
    report.note("local retention", verdict, message);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_must_leave_room_for_as_many_partitions_again() {
        let check = |limit| within(4000, limit, "watches", "the setting");
        assert!(check(8256).is_ok());
        let refusal = check(8255).unwrap_err().to_string();
        assert!(refusal.contains("raise the setting to at least 8256"), "{refusal}");
    }
}
