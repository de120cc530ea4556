//! Tests what a sidecar needs of the broker's machine: log dirs, hard links, space and limits.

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
use crate::offload::{FoundLogDir, Settings, check_log_dir};
use crate::shred;

const MAX_OBSTACLES: usize = 20;
const WATCH_LIMIT: &str = "/proc/sys/fs/inotify/max_user_watches";

/// What one pass over a log dir found.
#[derive(Default)]
struct LogDirScan {
    partitions: u64,
    topics: BTreeSet<TopicName>,
    repartition_topics: BTreeSet<TopicName>,
    /// A message for each thing that will keep records out of the archive.
    obstacles: BTreeSet<String>,
    /// A segment file to test hard links on.
    link_sample: Option<PathBuf>,
    /// The shortest local retention seen, with its partition's name. It is the age of the oldest
    /// segment, in partitions where retention has already deleted something.
    shortest_retention: Option<(Duration, String)>,
}

pub fn check(settings: &Settings, local_retention: Option<Span>, report: &mut Report) {
    let mut partitions = 0;
    let mut shortest_retention = None;
    let mut topics = BTreeSet::new();
    let mut found = Vec::new();
    for number in 0..settings.log_dirs.len() {
        match settings.find_log_dirs(&OsDisk, number) {
            Ok(log_dirs) => found.extend(log_dirs),
            Err(error) => report.add("log dir", Verdict::Fail, error),
        }
    }
    for FoundLogDir { path, pin_dir } in &found {
        let log_dir = LogDir::new(Arc::new(OsDisk), path.clone());
        let scan = match scan_log_dir(settings, &log_dir) {
            Ok(scan) => scan,
            Err(error) => {
                report.add("log dir", Verdict::Fail, error);
                continue;
            }
        };
        report.add(
            "log dir",
            Verdict::Ok,
            format_args!(
                "{} has {} to archive",
                path.display(),
                count(scan.partitions, "partition")
            ),
        );
        if scan.partitions > 0 && log_dir.watermarks().is_ok_and(|found| found.file.is_none()) {
            report.add("log dir", Verdict::Warn, "it has no replication-offset-checkpoint, so nothing counts as committed; for a copy, use --assume-committed");
        }
        for obstacle in scan.obstacles.iter().take(MAX_OBSTACLES) {
            report.add("records", Verdict::Fail, obstacle);
        }
        if let Some(more) = scan.obstacles.len().checked_sub(MAX_OBSTACLES).filter(|&more| more > 0)
        {
            report.add("records", Verdict::Fail, format_args!("and {more} more"));
        }
        if let Some(note) = repartition_note(&scan.repartition_topics) {
            report.add("topics", Verdict::Warn, note);
        }
        let meta_properties = Some(path.join(names::META_PROPERTIES)).filter(|file| file.exists());
        match scan.link_sample.or(meta_properties) {
            Some(file) => {
                report.add_result("hard links", Verdict::Fail, check_link(&file, pin_dir));
            }
            None => report.add(
                "hard links",
                Verdict::Warn,
                "there is no file to try one on; check again once the broker has a topic",
            ),
        }
        report.add_result("free space", Verdict::Warn, check_free_space(settings, path));
        partitions += scan.partitions;
        topics.extend(scan.topics);
        shortest_retention = shortest_retention.into_iter().chain(scan.shortest_retention).min();
    }
    for note in shred::unmatched_rules(&settings.shredding, &topics) {
        report.add("shredding", Verdict::Warn, note);
    }
    let watches = std::fs::read_to_string(WATCH_LIMIT).doing("read", Path::new(WATCH_LIMIT));
    let watches = watches.and_then(|text| text.trim().parse().map_err(Error::refused));
    report.add_result(
        "watch limit",
        Verdict::Warn,
        watches.and_then(|limit| {
            check_limit(partitions, limit, "watches", "fs.inotify.max_user_watches with sysctl")
        }),
    );
    let files = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    report.add_result(
        "open files",
        Verdict::Warn,
        check_limit(
            partitions,
            files,
            "open files",
            "the hard limit, which is LimitNOFILE to systemd",
        ),
    );
    check_retention(
        settings,
        local_retention.map(|span| (span.0, "the broker".to_owned())).or(shortest_retention),
        report,
    );
}

fn scan_log_dir(settings: &Settings, log_dir: &LogDir) -> Result<LogDirScan> {
    check_log_dir(settings, &OsDisk, log_dir)?;
    let mut scan = LogDirScan::default();
    let now = System::real().now();
    for partition in log_dir.partitions()? {
        let (topic, index) = &partition;
        match settings.topics.choice(topic) {
            TopicChoice::Chosen => {}
            TopicChoice::Excluded => continue,
            TopicChoice::Repartition => {
                scan.repartition_topics.insert(topic.clone());
                continue;
            }
        }
        scan.partitions += 1;
        scan.topics.insert(topic.clone());
        let files = log_dir.partition(topic, *index).segments()?.unwrap_or_default();
        scan.obstacles.extend(
            shred::ShredChoice::of(topic, &settings.shredding).err().map(|it| it.to_string()),
        );
        let Some(first) = files.first() else { continue };
        let dir = log_dir.partition(topic, *index);
        scan.obstacles.extend(find_old_format(&files)?);
        if let Some(start) = log_dir.remote_from(dir.identity()?.epochs.start(), &files)? {
            let cause = GapCause::KafkaTieredStorage;
            scan.obstacles.insert(format!(
                "{}: {} {cause}, so they become a gap unless they are archived already, or `frostline offload --cluster` fills it",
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
        let is_evicted = !settings.policies.of(topic).local_retention.is_unlimited();
        if first.base > Offset::ZERO
            && files.len() > 1
            && !is_evicted
            && !log_dir.is_compacted(&partition)?
        {
            let kept = Duration::from_secs(now.since(closed_at).as_secs());
            scan.shortest_retention = scan
                .shortest_retention
                .into_iter()
                .chain([(kept, format!("{topic}-{index}"))])
                .min();
        }
        // The newest segment is the least likely to be deleted before the test.
        scan.link_sample = files.last().map(|last| last.path.clone());
    }
    Ok(scan)
}

/// Describes the offsets that are in a message format before v2, if any. A topic's format seldom
/// changes, so only each file's first message is read.
fn find_old_format(files: &[SegmentFile]) -> Result<Option<String>> {
    let mut found: Option<(&Path, Range<Offset>)> = None;
    for file in files.iter().filter(|file| file.stage == Stage::Live) {
        let Some(handle) = OsDisk.open(&file.path).doing("open", &file.path).if_present()? else {
            continue;
        };
        if old_message(&handle.read_at(Position(0), HEADER_LEN).doing("read", &file.path)?)
            .is_some()
            && let ReadStep::Bad(bad) =
                BatchReader::new(handle, Position(0), file.base).step().doing("read", &file.path)?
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

/// Tries a hard link in the nearest existing ancestor of `pin_dir`. Creating `pin_dir` here could
/// give it the wrong owner.
fn check_link(file: &Path, pin_dir: &Path) -> Result<String> {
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
        .caused_by(cause)
    })?;
    Ok(format!("pins work under {}", parent.display()))
}

fn check_free_space(settings: &Settings, dir: &Path) -> Result<String> {
    let disk = OsDisk.space(dir).doing("measure", dir)?;
    let pin_capacity = settings.pin_budget(disk, 0);
    let summary = format!("{} is free, and pins may take {}", Size(disk.free), Size(pin_capacity));
    match settings.pin_limit {
        _ if pin_capacity == 0 => Err(Error::refused(summary)
            .remedy("an outage would lose records; free space, or lower min_free_space")),
        Some(limit) if pin_capacity < limit => Err(Error::refused(summary)
            .remedy("an outage would drop pins before pin_limit; free space, or lower that")),
        _ => Ok(summary),
    }
}

/// Requires a system limit to allow for twice the partitions, plus a margin for other uses.
fn check_limit(partitions: u64, limit: u64, what: &str, setting: &str) -> Result<String> {
    let summary = format!("{limit} {what} for {}", count(partitions, "partition"));
    let wanted = 2 * partitions + 256;
    if limit >= wanted {
        Ok(summary)
    } else {
        Err(Error::refused(summary).remedy(format_args!("raise {setting} to at least {wanted}")))
    }
}

fn check_retention(
    settings: &Settings,
    shortest_retention: Option<(Duration, String)>,
    report: &mut Report,
) {
    let needed = Span(settings.longest_wait());
    let (verdict, message) = match shortest_retention {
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
    report.add("local retention", verdict, message);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_must_allow_for_twice_the_partitions() {
        let check = |limit| check_limit(4000, limit, "watches", "the setting");
        assert!(check(8256).is_ok());
        let refusal = check(8255).unwrap_err().to_string();
        assert!(refusal.contains("raise the setting to at least 8256"), "{refusal}");
    }
}
