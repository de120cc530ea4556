//! Uploading a log dir to MinIO.

use tempfile::TempDir;

use crate::bare::{self, Checksums};
use crate::consumer::replay;
use crate::data::{Data, LogWriter, TOPIC, random_body, scratch, segment_bytes};
use crate::measure::{Round, Sample, alternate};
use crate::minio::{BUCKET, Store};
use crate::product::{self, IMPORT, Server, encryption_config, offload_config};
use crate::report::{self, Bound, Target, seconds, speedup};
use crate::settings::size;
use crate::support::logs::files;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Uploader {
    Frostline,
    Encrypting,
    Bare,
    Mc,
}

/// A topic's files, at full size and for the warm-up.
struct Input([(Data, TempDir); 2]);

impl Input {
    fn new(data: impl Fn(u64) -> Data) -> Self {
        Self([size(), size() / 8].map(|bytes| {
            let data = data(bytes);
            let log_dir = data.log_dir(segment_bytes());
            (data, log_dir)
        }))
    }

    /// Also returns how many bytes the bucket then holds.
    fn upload(&self, uploader: Uploader, round: Round) -> (Sample, u64) {
        let (data, log_dir) = &self.0[usize::from(round == Round::WarmUp)];
        let segments = files(log_dir.path(), "log");
        // MinIO frees deleted objects minutes later, which would fall into another's run.
        let store = Store::start();
        let frostline = store.frostline();
        let client = store.client(BUCKET, store.minio.port);
        let config = if uploader == Uploader::Encrypting {
            encryption_config(&frostline)
        } else {
            String::new()
        };
        let servers = [store.measured];
        let bytes = data.bytes();
        let sample = match uploader {
            Uploader::Bare => Sample::of(&servers, || {
                bare::upload(&client, &segments);
                bytes
            }),
            Uploader::Mc => Sample::of_command("mc", &servers, bytes, || {
                let to = format!("local/{BUCKET}/");
                store.mc(&[
                    "cp".as_ref(),
                    "--recursive".as_ref(),
                    log_dir.path().as_os_str(),
                    to.as_ref(),
                ])
            }),
            _ => Sample::of_command(product::NAME, &servers, bytes, || {
                frostline.spawn(IMPORT, &(offload_config(log_dir.path()) + &config))
            }),
        };
        if matches!(uploader, Uploader::Bare | Uploader::Mc) {
            let stored = bare::download(&client, &bare::segments(&client));
            assert_eq!(stored, Checksums::of_files(&segments), "the bucket differs from the files");
        } else {
            replay(Server::serve(&frostline, &config).port, TOPIC, data);
        }
        (sample, bare::list(&client).iter().map(|object| object.size).sum())
    }
}

pub fn run() -> Vec<Target> {
    println!(
        "The same files go from the page cache to a new MinIO in each run, and are read back and \
         compared afterwards. The bare upload has the product's settings: unsigned payload, \
         CRC64NVME, parts of 16 MiB, 4 at once. `mc` has its defaults. The warm-up is an eighth of \
         the size.\n"
    );
    let mut targets = four_partitions();
    targets.extend(one_partition());
    targets.extend(json());
    targets
}

fn four_partitions() -> Vec<Target> {
    let input = Input::new(|bytes| Data::new(4, bytes));
    let uploaders = [Uploader::Frostline, Uploader::Encrypting, Uploader::Bare, Uploader::Mc];
    let [ours, encrypting, bare, mc] =
        alternate(uploaders, |&uploader, round| input.upload(uploader, round).0);
    report::contestants(&[
        ("`frostline offload`", &ours),
        ("The same, encrypting", &encrypting),
        ("Bare multipart upload", &bare),
        ("`mc cp`", &mc),
    ]);
    vec![
        Target::new("Offload, to a bare upload", speedup(&ours, &bare), "x", Bound::AtLeast(0.9)),
        Target::new("Offload, to `mc cp`", speedup(&ours, &mc), "x", Bound::Above(1.0)),
        Target::new(
            "Encrypted offload, to clear",
            speedup(&encrypting, &ours),
            "x",
            Bound::AtLeast(0.85),
        ),
    ]
}

fn one_partition() -> Vec<Target> {
    let input = Input::new(|bytes| Data::new(1, bytes));
    let [ours, mc, ten] =
        alternate([Some(Uploader::Frostline), Some(Uploader::Mc), None], |uploader, round| {
            uploader.map_or_else(ten_records, |uploader| input.upload(uploader, round).0)
        });
    report::contestants(&[("`frostline offload`, one partition", &ours), ("`mc cp`", &mc)]);
    println!("`offload --once` of ten records to a new bucket took {} seconds.\n", seconds(&ten));
    let share = seconds(&ten).median() / seconds(&mc).median();
    vec![
        Target::new(
            "Offload of one partition, to `mc cp`",
            speedup(&ours, &mc),
            "x",
            Bound::AtLeast(1.0),
        ),
        Target::new("Time for ten records, to that `mc cp`", share, "x", Bound::AtMost(0.1)),
    ]
}

fn ten_records() -> Sample {
    let log_dir = scratch();
    let mut log = LogWriter::new(log_dir.path(), 0, segment_bytes());
    log.append(&random_body(10));
    let bytes = log.finish();
    let store = Store::start();
    let frostline = store.frostline();
    let spawn = || frostline.spawn(IMPORT, &offload_config(log_dir.path()));
    let sample = Sample::of_command(product::NAME, &[], bytes, spawn);
    assert_eq!(frostline.listed(TOPIC, "next_offset"), [10]);
    sample
}

fn json() -> Vec<Target> {
    let input = Input::new(|bytes| Data::json(4, bytes));
    let [(ours, stored), (mc, _)] =
        alternate([Uploader::Frostline, Uploader::Mc], |&uploader, round| {
            input.upload(uploader, round)
        })
        .map(|runs| runs.into_iter().unzip::<_, _, Vec<_>, Vec<_>>());
    report::contestants(&[("`frostline offload`, JSON", &ours), ("`mc cp`", &mc)]);
    let share = stored[0] as f64 / ours[0].bytes as f64;
    vec![
        Target::new("Offload of JSON, to `mc cp`", speedup(&ours, &mc), "x", Bound::AtLeast(1.0)),
        Target::new("Bucket size for JSON, to the files", share, "x", Bound::AtMost(0.25)),
    ]
}
