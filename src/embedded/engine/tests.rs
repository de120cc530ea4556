//! One partition's log on a real disk: compaction, retention, recovery and topic configs.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use proptest::prelude::*;

use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;

use super::*;
use crate::base::{ErrorKind, private_file};
use crate::format::{Codec, ProducerId};
use crate::testing::batches::{build, edge_case_records, header, record};
use crate::testing::seeded_config;

const COMPACT: [(&str, &str); 3] =
    [("cleanup.policy", "compact"), ("min.cleanable.dirty.ratio", "0"), ("segment.ms", "1000")];

/// A test time, near the present because a reopened segment takes its age from the file.
fn at(seconds: u64) -> Timestamp {
    static START: std::sync::LazyLock<Timestamp> =
        std::sync::LazyLock::new(|| SystemTime::now().into());
    *START + Duration::from_secs(3600 + seconds)
}

fn open(dir: &Path, settings: &[(&str, &str)]) -> Log {
    Log::open(dir, LogConfig::parse(settings.iter().copied()).unwrap()).unwrap()
}

fn keyed(key: &str, value: Option<&str>, now: Timestamp) -> Record {
    Record {
        key: Some(key.to_owned().into()),
        value: value.map(|text| text.to_owned().into()),
        ..record(0, now.0, "")
    }
}

fn put(log: &Log, key: &str, value: Option<&str>, seconds: u64) {
    log.append(&[keyed(key, value, at(seconds))], at(seconds)).unwrap();
    log.flush().unwrap();
}

fn read_all(log: &Log) -> Vec<Record> {
    let mut all = Vec::<Record>::new();
    let mut offset = log.offsets().start;
    loop {
        let records = log.read(offset, 300).unwrap();
        let Some(last) = records.last() else { return all };
        offset = last.offset + 1;
        all.extend(records);
    }
}

fn summary(log: &Log) -> Vec<String> {
    let show = |bytes: &Option<Bytes>| {
        String::from_utf8(bytes.clone().unwrap_or("null".into()).into()).unwrap()
    };
    read_all(log)
        .iter()
        .map(|r| format!("{} {} {}", r.offset, show(&r.key), show(&r.value)))
        .collect()
}

fn log_files(dir: &Path) -> Vec<PathBuf> {
    let mut all: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
    all.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
    all.sort();
    all
}

#[test]
fn compaction_keeps_each_keys_latest_record_at_its_offset() {
    let dir = tempfile::tempdir().unwrap();
    let log = open(dir.path(), &COMPACT);
    for (key, value) in
        [("u1", "A"), ("u2", "X"), ("u1", "B"), ("u3", "Q"), ("u1", "C"), ("u2", "Y")]
    {
        put(&log, key, Some(value), 0);
    }
    log.maintain(at(0)).unwrap();
    assert_eq!(summary(&log).len(), 6, "the active segment was touched");
    log.maintain(at(1)).unwrap();
    assert_eq!(summary(&log), ["3 u3 Q", "4 u1 C", "5 u2 Y"]);
    assert_eq!(log.read(Offset(1), 1).unwrap()[0].offset, Offset(3));
    assert!(
        log.append(&[record(0, 0, "keyless")], at(1))
            .unwrap_err()
            .to_string()
            .contains("without a key")
    );
}

#[test]
fn a_tombstone_waits_for_the_lag_and_then_for_its_horizon() {
    let dir = tempfile::tempdir().unwrap();
    let log = open(
        dir.path(),
        &[&COMPACT[..], &[("min.compaction.lag.ms", "10000"), ("delete.retention.ms", "5000")]]
            .concat(),
    );
    [Some("old"), None].into_iter().for_each(|value| put(&log, "k", value, 0));
    let after = |seconds| log.maintain(at(seconds)).map(|()| summary(&log)).unwrap();
    assert_eq!([after(9).len(), after(10).len(), after(14).len(), after(15).len()], [2, 1, 1, 0]);
    assert_eq!(log.offsets(), Offset(0)..Offset(2));
}

#[test]
fn a_tombstone_stays_while_evicted_records_lie_before_it() {
    let dir = tempfile::tempdir().unwrap();
    let log = open(dir.path(), &[&COMPACT[..], &[("delete.retention.ms", "0")]].concat());
    put(&log, "k", Some("evicted"), 0);
    put(&log, "k", None, 1);
    log.evict_before(Offset(1)).unwrap();
    (2..5).for_each(|second| log.maintain(at(second)).unwrap());
    assert_eq!(summary(&log), ["1 k null"]);
}

#[test]
fn a_retired_log_leaves_its_successors_files_alone() {
    let root = tempfile::tempdir().unwrap();
    let dir = root.path().join("t-0");
    let settings = &COMPACT;
    let old = open(&dir, settings);
    (0..3).for_each(|second| put(&old, "k", Some("old"), second));
    old.retire(Error::unavailable("the topic was deleted"));
    fs::remove_dir_all(&dir).unwrap();
    put(&open(&dir, settings), "k", Some("new"), 0);
    let attempts = [
        old.evict_before(Offset(2)),
        old.delete_before(Offset(2)),
        old.compact(Offset::MAX, at(9)),
        old.maintain(at(9)),
        old.checkpoint(),
    ];
    assert!(attempts.iter().all(Result::is_err));
    assert_eq!(summary(&open(&dir, settings)), ["0 k new"]);
}

#[test]
fn compaction_waits_for_the_dirty_ratio_but_no_longer_than_the_maximum_lag() {
    let dir = tempfile::tempdir().unwrap();
    let log = open(
        dir.path(),
        &[
            ("cleanup.policy", "compact"),
            ("segment.ms", "1000"),
            ("max.compaction.lag.ms", "60000"),
        ],
    );
    ["a", "b", "c"].into_iter().for_each(|key| put(&log, key, Some("1"), 0));
    log.maintain(at(1)).unwrap();
    put(&log, "a", Some("2"), 1);
    assert_eq!(
        [60, 61].map(|seconds| log.maintain(at(seconds)).map(|()| summary(&log).len()).unwrap()),
        [4, 3]
    );
}

#[test]
fn every_field_survives_compaction_in_every_codec() {
    for codec in Codec::ALL {
        let dir = tempfile::tempdir().unwrap();
        let log = open(dir.path(), &COMPACT);
        let records = [&[keyed("k", Some("old"), at(0))], &edge_case_records(0)[1..]].concat();
        log.append_batch(&build(header(0..3), codec, &records), at(0)).unwrap();
        log.maintain(at(1)).unwrap();
        assert_eq!(read_all(&log), records[1..]);
    }
}

#[test]
fn retention_takes_whole_closed_segments_by_whichever_limit_comes_first() {
    let dir = tempfile::tempdir().unwrap();
    let log = open(
        dir.path(),
        &[
            ("segment.bytes", "80"),
            ("segment.ms", "50000"),
            ("retention.bytes", "200"),
            ("retention.ms", "20000"),
        ],
    );
    (0..5).for_each(|second| put(&log, "k", Some("v"), second));
    // A timestamp far in the future must not exempt the record from retention.
    log.append(&[keyed("k", Some("v"), at(1 << 30))], at(5)).unwrap();
    let start = |seconds| log.maintain(at(seconds)).map(|()| log.offsets().start.0).unwrap();
    assert_eq!([start(5), start(24), start(54), start(55)], [3, 4, 5, 6]);
    assert_eq!(log.read(Offset(2), 1).unwrap_err().kind(), ErrorKind::Missing);
}

#[test]
fn a_duplicate_is_detected_after_a_reopen_even_if_its_segment_is_gone() {
    let dir = tempfile::tempdir().unwrap();
    let send = |log: &Log, producer_epoch, base_sequence| {
        let header = BatchHeader {
            producer_id: ProducerId(7),
            producer_epoch,
            base_sequence,
            ..header(0..1)
        };
        log.append_batch(&build(header, Codec::None, &[record(0, 0, "v")]), at(0))
            .map(|stored| stored.base_offset.0)
            .map_err(|refusal| refusal.to_string())
    };
    let log = open(dir.path(), &[("segment.bytes", "14")]);
    assert_eq!([0, 1, 2].map(|sequence| send(&log, 1, sequence)), [Ok(0), Ok(1), Ok(2)]);
    assert!(
        Log::open(dir.path(), LogConfig::parse([]).unwrap())
            .is_err_and(|error| error.to_string().contains("another Frostline"))
    );
    log.evict_before(Offset(2)).unwrap();
    drop(log);
    let log = open(dir.path(), &[]);
    assert_eq!([0, 2, 3].map(|sequence| send(&log, 1, sequence)), [Ok(0), Ok(2), Ok(3)]);
    assert!(
        send(&log, 1, 9).unwrap_err().contains("sequence")
            && send(&log, 0, 4).unwrap_err().contains("newer epoch")
    );
    assert_eq!(send(&log, 2, 0), Ok(4));
}

#[test]
fn damage_in_the_middle_is_reported_and_not_cut() {
    // A closed segment, and the part of the active one that a checkpoint covers.
    for damaged_segment in [0, 1] {
        let dir = tempfile::tempdir().unwrap();
        let log = open(dir.path(), &[("segment.bytes", "150")]);
        (0..4).for_each(|_| put(&log, "k", Some("v"), 0));
        log.checkpoint().unwrap();
        drop(log);
        let path = &log_files(dir.path())[damaged_segment];
        let mut bytes = fs::read(path).unwrap();
        bytes[65] ^= 1;
        fs::write(path, &bytes).unwrap();
        let error = Log::open(dir.path(), LogConfig::parse([]).unwrap()).err().unwrap().to_string();
        assert!(error.contains(path.to_str().unwrap()) && error.contains("byte 0"), "{error}");
        assert_eq!(fs::read(path).unwrap(), bytes);
    }
}

#[test]
fn an_interrupted_swap_is_finished_or_forgotten() {
    let [before, after] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let fill = |dir: &Path| {
        let log = open(dir, &COMPACT);
        (0..4).for_each(|second| put(&log, "k", Some("v"), second));
        log
    };
    fill(after.path()).maintain(at(3)).unwrap();
    for (suffix, sources_removed, expected) in [("cleaned", 0, 4), ("swap", 0, 2), ("swap", 1, 2)] {
        let dir = before.path().join(format!("{suffix}{sources_removed}"));
        drop(fill(&dir));
        fs::copy(&log_files(after.path())[0], log_files(&dir)[0].with_added_extension(suffix))
            .unwrap();
        log_files(&dir)[1..=sources_removed]
            .iter()
            .for_each(|source| fs::remove_file(source).unwrap());
        assert_eq!(summary(&open(&dir, &COMPACT)).len(), expected, "{suffix}");
        assert!(!log_files(&dir)[0].with_added_extension(suffix).exists());
    }
}

#[test]
fn flush_messages_and_flush_ms_sync_without_being_asked() {
    let dir = tempfile::tempdir().unwrap();
    let log = open(dir.path(), &[("flush.messages", "3"), ("flush.ms", "1000")]);
    let append = |_| log.append(&[record(0, 0, "v")], at(0)).map(|_| log.offsets().end.0).unwrap();
    assert_eq!([(); 4].map(append), [0, 0, 3, 3]);
    log.maintain(at(1)).unwrap();
    assert_eq!(log.offsets().end, Offset(4));
}

#[test]
fn a_segment_rolls_before_an_index_passes_segment_index_bytes() {
    let dir = tempfile::tempdir().unwrap();
    let log = open(dir.path(), &[("segment.index.bytes", "60")]);
    (0..20).for_each(|second| put(&log, "k", Some(&"v".repeat(5000)), second));
    log.checkpoint().unwrap();
    let len = |path: &PathBuf, kind| fs::metadata(path.with_extension(kind)).unwrap().len();
    assert_eq!(log_files(dir.path()).len(), 4);
    assert!(
        log_files(dir.path()).iter().all(|log| len(log, "index").max(len(log, "timeindex")) <= 60)
    );
}

#[test]
fn jitter_rolls_a_segment_early_by_its_own_share() {
    let dir = tempfile::tempdir().unwrap();
    let log = open(dir.path(), &[("segment.ms", "100000"), ("segment.jitter.ms", "40000")]);
    put(&log, "k", Some("v"), 0);
    lock(&log.state).active.jitter = 0.5;
    let after = |seconds| log.maintain(at(seconds)).map(|()| log_files(dir.path()).len()).unwrap();
    assert_eq!([after(79), after(80)], [1, 2]);
}

#[test]
fn timestamps_are_limited_only_where_a_topic_asks() {
    let takes = |settings: &[(&str, &str)]| {
        let dir = tempfile::tempdir().unwrap();
        let log = open(dir.path(), settings);
        [i64::MIN, -1, 989, 990, 1020, 1021, i64::MAX]
            .map(|time| u8::from(log.append(&[record(0, time, "v")], Timestamp(1000)).is_ok()))
    };
    let before = ("message.timestamp.before.max.ms", "10");
    assert_eq!(takes(&[]), [1; 7]);
    assert_eq!(takes(&[before, ("message.timestamp.after.max.ms", "20")]), [0, 1, 0, 1, 1, 0, 0]);
    assert_eq!(
        takes(&[before, ("message.timestamp.difference.max.ms", "20")]),
        [0, 1, 0, 1, 1, 0, 0]
    );
    assert_eq!(takes(&[before, ("message.timestamp.type", "LogAppendTime")]), [1; 7]);
}

#[test]
fn compression_type_stores_every_field_under_its_own_codec_and_level() {
    for (name, codec, level) in [
        ("uncompressed", Codec::None, "3"),
        ("gzip", Codec::Gzip, "3"),
        ("snappy", Codec::Snappy, "3"),
        ("lz4", Codec::Lz4, "3"),
        ("zstd", Codec::Zstd, "-5"),
        ("zstd", Codec::Zstd, "22"),
    ] {
        let dir = tempfile::tempdir().unwrap();
        let log =
            open(dir.path(), &[("compression.type", name), ("compression.zstd.level", level)]);
        for sent in Codec::ALL {
            let stored =
                log.append_batch(&build(header(0..3), sent, &edge_case_records(0)), at(0)).unwrap();
            assert_eq!(stored.codec(), Ok(codec));
        }
        log.flush().unwrap();
        assert_eq!(read_all(&log), [0, 3, 6, 9, 12].map(edge_case_records).concat());
    }
}

#[test]
fn compaction_reaches_every_record_of_an_unusually_large_batch() {
    let dir = tempfile::tempdir().unwrap();
    let log = open(dir.path(), &COMPACT);
    let records: Vec<_> = (0..180)
        .map(|nth| Record {
            key: Some(vec![nth as u8 % 7].into()),
            ..record(nth, 0, vec![0; 100_000])
        })
        .collect();
    log.append_batch(&build(header(0..180), Codec::Lz4, &records), at(0)).unwrap();
    log.maintain(at(1)).unwrap();
    assert!(read_all(&log) == records[173..]);
}

#[derive(Clone, Debug)]
enum Action {
    Append(Vec<(u8, bool)>),
    Flush,
    Maintain,
    DeleteBefore(i64),
    /// Keeps this fraction of the unflushed bytes, and then appends these junk bytes.
    PowerCut(f64, Vec<u8>),
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        8 => proptest::collection::vec((0..8_u8, proptest::bool::weighted(0.2)), 1..4).prop_map(Action::Append),
        2 => Just(Action::Flush),
        3 => Just(Action::Maintain),
        1 => (0..30_i64).prop_map(Action::DeleteBefore),
        2 => (0.0..1.0, proptest::collection::vec(any::<u8>(), 0..90)).prop_map(|(share, junk)| Action::PowerCut(share, junk)),
    ]
}

fn latest_by_key(records: &[Record]) -> BTreeMap<Bytes, Record> {
    let mut latest: BTreeMap<_, _> =
        records.iter().map(|record| (record.key.clone().unwrap(), record.clone())).collect();
    latest.retain(|_, record| record.value.is_some());
    latest
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, ..seeded_config() })]

    #[test]
    fn the_log_matches_an_in_memory_model_across_power_cuts(compacts: bool, expires: bool, actions in proptest::collection::vec(action(), 1..60)) {
        let dir = tempfile::tempdir().unwrap();
        let reopen = || {
            let policy = if compacts { "compact,delete" } else { "delete" };
            let limit = if expires { "1500" } else { "-1" };
            let settings = [("cleanup.policy", policy), ("retention.bytes", limit), ("segment.bytes", "400"), ("segment.ms", "9000"), ("delete.retention.ms", "3000")];
            // Room for three keys, so that most passes end early.
            Log::open(dir.path(), LogConfig { cleaner_memory: 290, ..LogConfig::parse(settings).unwrap() }).unwrap()
        };
        let mut log = reopen();
        let mut model = Vec::<Record>::new();
        let mut floor = 0;
        for (action, second) in actions.into_iter().zip(0..) {
            match action {
                Action::Append(entries) => {
                    let records = entries.iter().zip(model.len() as i64..).map(|(&(key, deletes), offset)| {
                        Record { offset: Offset(offset), ..keyed(&key.to_string(), (!deletes).then_some(&second.to_string()), at(second)) }
                    });
                    let records: Vec<_> = records.collect();
                    prop_assert_eq!(log.append(&records, at(second)).unwrap().start, records[0].offset);
                    model.extend(records);
                }
                Action::Flush => {
                    log.flush().unwrap();
                    prop_assert_eq!(log.offsets().end.0, model.len() as i64);
                }
                Action::Maintain => log.maintain(at(second)).unwrap(),
                Action::DeleteBefore(offset) => {
                    floor = floor.max(offset.min(log.offsets().end.0));
                    log.delete_before(Offset(offset)).unwrap();
                }
                Action::PowerCut(share, junk) => {
                    let flushed = log.offsets().end;
                    let path = log_files(dir.path()).pop().unwrap();
                    drop(log);
                    let bytes = fs::read(&path).unwrap();
                    let batches = crate::format::batches(bytes.clone().into()).map(|batch| batch.unwrap().header);
                    let safe: usize = batches.filter(|batch| batch.base_offset < flushed).map(|batch| batch.len).sum();
                    fs::write(&path, [&bytes[..safe + ((bytes.len() - safe) as f64 * share) as usize], &junk].concat()).unwrap();
                    log = reopen();
                    prop_assert!(log.offsets().end >= flushed);
                    model.truncate(log.offsets().end.0 as usize);
                }
            }
            let offsets = log.offsets();
            let read = read_all(&log);
            prop_assert!(offsets.start.0 == floor || (expires && offsets.start.0 > floor));
            let expected = &model[offsets.start.0 as usize..offsets.end.0 as usize];
            prop_assert!(read.is_sorted_by(|a, b| a.offset < b.offset) && read.iter().all(|record| expected.contains(record)));
            prop_assert_eq!(latest_by_key(&read), latest_by_key(expected));
            prop_assert!(compacts || read == expected);
            let time = at(second / 2);
            let first = read.into_iter().find(|record| record.timestamp >= time);
            prop_assert_eq!(log.seek_offset(time).unwrap(), first.as_ref().map(|record| (record.offset, record.timestamp)));
            prop_assert_eq!(log.seek(time).unwrap(), first);
        }
    }
}

#[test]
fn a_fetch_does_not_wait_for_an_append_that_is_waiting_for_the_disk() {
    let dir = tempfile::tempdir().unwrap();
    let log = open(dir.path(), &[("segment.bytes", "100")]);
    put(&log, "k", Some("1"), 0);
    // The next roll writes its state through this name, and blocks until somebody reads the pipe.
    let pipe = dir.path().join(SAVED_STATE_FILE).with_added_extension("tmp");
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, 0o600.into()).unwrap();
    let filler =
        private_file().custom_flags(rustix::fs::OFlags::NONBLOCK.bits() as i32).open(&pipe);
    let mut filler = filler.unwrap();
    while filler.write(&[0; 4096]).is_ok() {}
    std::thread::scope(|scope| {
        let append = scope.spawn(|| log.roll_if_old(Timestamp(i64::MAX)));
        while lock(&log.state).saved.as_of == Offset::ZERO {
            std::thread::yield_now();
        }
        assert_eq!((log.read(Offset::ZERO, 1).unwrap().len(), log.offsets().end), (1, Offset(1)));
        assert!(!append.is_finished());
        filler.read_exact(&mut [0; 4096]).unwrap();
        // A pipe cannot be synced.
        assert!(append.join().unwrap().is_err());
    });
}
