//! What crypto-shredding costs in speed, bytes and requests.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use crc_fast::crc32_iscsi;
use tempfile::TempDir;

use crate::bare;
use crate::batch::{Body, CrcDigest};
use crate::consumer::{Consumer, in_parallel};
use crate::data::{BATCH_BYTES, BATCH_RECORDS, LogWriter, TOPIC, VALUE, scratch, segment_bytes};
use crate::measure::{Round, Sample, alternate};
use crate::minio::{BUCKET, Store};
use crate::product::{IMPORT, NAME, Server, offload_config, quoted};
use crate::relay::{Limits, Relay};
use crate::report::{self, Target, figure, speedup};
use crate::settings::{MIB, scaled, size};

const KEY_BUCKET: &str = "keys";
const PARTITIONS: i32 = 4;

struct Topic {
    log_dir: TempDir,
    end: i64,
    bytes: u64,
    digests: Vec<CrcDigest>,
}

/// Counts that need no timing.
struct Costs {
    archive_bytes: u64,
    key_bytes: u64,
    offload_requests: usize,
    replay_requests: usize,
}

pub fn run() -> Vec<Target> {
    println!(
        "Each run offloads to a new MinIO, so every key is new, and replays through a new \
         `frostline serve`. Subjects take turns record by record, which is the worst order, and \
         each has one partition. The client checks every record here, since sealed batches are \
         encoded again. Bytes and requests are counted in the warm-up, through a relay.\n"
    );
    let subjects = [scaled(1000), scaled(1_000_000)];
    let secrets = scratch();
    let master_key = secrets.path().join("master.key");
    std::fs::write(&master_key, STANDARD.encode(rand::random::<[u8; 32]>())).expect("a key file");
    let shred = format!(
        "[shred]\nkey_store = 's3://{KEY_BUCKET}/kafka'\nmaster_key_file = {}\n\
         [[topics]]\nmatch = '*'\nshred_by = 'key'\n",
        quoted(&master_key)
    );
    let [few, many] = subjects.map(Topic::new);
    let mut costs = Vec::new();
    let cases = [(&many, ""), (&few, &shred), (&many, &shred)];
    let results = alternate(cases, |&(topic, config), round| {
        let store = Store::start();
        store.mc(&["mb".as_ref(), format!("local/{KEY_BUCKET}").as_ref()]).finish();
        let relay = (round == Round::WarmUp).then(|| Relay::start(store.minio.port, Limits::NONE));
        let frostline =
            store.frostline_through(relay.as_ref().map_or(store.minio.port, |r| r.port));
        let offload = Sample::of_command(NAME, &[store.measured], topic.bytes, || {
            frostline.spawn(IMPORT, &(offload_config(topic.log_dir.path()) + config))
        });
        let offload_requests = relay.as_ref().map_or(0, key_requests);
        let server = Server::serve(&frostline, config);
        let replay = Sample::of(&[server.measured, store.measured], || topic.replay(server.port));
        if let Some(relay) = &relay {
            let [archive_bytes, key_bytes] = [BUCKET, KEY_BUCKET].map(|bucket| {
                bare::list(&store.client(bucket, store.minio.port)).iter().map(|o| o.size).sum()
            });
            assert_eq!(
                key_bytes > 0,
                !config.is_empty(),
                "keys go with shredding and only with it"
            );
            let replay_requests = key_requests(relay) - offload_requests;
            costs.push(Costs { archive_bytes, key_bytes, offload_requests, replay_requests });
        }
        (offload, replay)
    });
    let labels =
        ["No shredding".to_owned(), subjects_label(subjects[0]), subjects_label(subjects[1])];
    print(&labels, results.map(|runs| runs.into_iter().unzip()), &costs);
    Vec::new()
}

fn subjects_label(count: u64) -> String {
    format!("{count} subjects")
}

fn key_requests(relay: &Relay) -> usize {
    relay.requests().iter().filter(|path| path.starts_with(&format!("/{KEY_BUCKET}"))).count()
}

fn print(labels: &[String; 3], results: [(Vec<Sample>, Vec<Sample>); 3], costs: &[Costs]) {
    let rows = labels.iter().zip(&results).flat_map(|(label, (offload, replay))| {
        [(format!("{label}: offload"), offload), (format!("{label}: replay"), replay)]
    });
    let rows: Vec<_> = rows.collect();
    report::contestants(&Vec::from_iter(rows.iter().map(|(label, runs)| (&label[..], &runs[..]))));
    let mebibytes = |bytes: u64| figure(bytes as f64 / MIB as f64);
    let rows = labels.iter().zip(&results).zip(costs).map(|((label, (offload, replay)), cost)| {
        let growth = cost.archive_bytes as f64 / costs[0].archive_bytes as f64;
        [
            label.clone(),
            format!("{}x", figure(speedup(offload, &results[0].0))),
            format!("{}x", figure(speedup(replay, &results[0].1))),
            format!("{} ({growth:.3}x)", mebibytes(cost.archive_bytes)),
            mebibytes(cost.key_bytes),
            format!("{}, {}", cost.offload_requests, cost.replay_requests),
        ]
    });
    let requests = "Key store requests: offload, replay";
    report::table(
        ["Topic", "Offload speed", "Replay speed", "Archive, MiB", "Key store, MiB", requests],
        rows,
    );
}

impl Topic {
    fn new(subjects: u64) -> Self {
        let end = size().div_ceil(BATCH_BYTES * PARTITIONS as u64) as i64 * BATCH_RECORDS;
        let mut topic = Self { log_dir: scratch(), end, bytes: 0, digests: Vec::new() };
        let mut value = [0; VALUE];
        for partition in 0..PARTITIONS {
            let mut log = LogWriter::new(topic.log_dir.path(), partition, segment_bytes());
            let mut digest = CrcDigest::default();
            let mut body = Body::default();
            for offset in 0..end {
                let subject = (offset * i64::from(PARTITIONS) + i64::from(partition)) as u64;
                let key = format!("subject-{:08}", subject % subjects);
                rand::fill(&mut value);
                body.push(Some(key.as_bytes()), &value);
                [key.as_bytes(), &value].iter().for_each(|field| digest.add(crc32_iscsi(field)));
                if i64::from(body.count) == BATCH_RECORDS {
                    log.append(&std::mem::take(&mut body));
                }
            }
            topic.bytes += log.finish();
            topic.digests.push(digest);
        }
        topic
    }

    fn replay(&self, port: u16) -> u64 {
        in_parallel(PARTITIONS, |partition| {
            let mut next = 0;
            let mut digest = CrcDigest::default();
            Consumer::new(port, TOPIC).read(partition, 0..self.end, |batch| {
                for record in batch.records() {
                    assert_eq!(record.offset, next, "a record is missing");
                    [record.key, record.value]
                        .iter()
                        .for_each(|field| digest.add(crc32_iscsi(field)));
                    next += 1;
                }
            });
            let expected = (self.end, self.digests[partition as usize]);
            assert_eq!((next, digest), expected, "other records came back");
        });
        self.bytes
    }
}
