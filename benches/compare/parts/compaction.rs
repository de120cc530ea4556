//! Compacting the archive at one and ten million keys.

use std::process::Command;

use crc_fast::crc32_iscsi;
use rand::seq::SliceRandom;

use crate::batch::Body;
use crate::consumer::Consumer;
use crate::data::{LogWriter, TOPIC, scratch, segment_bytes};
use crate::measure::{Round, Sample, alternate};
use crate::product::{NAME, Server, import};
use crate::report::{self, Bound, Target, peak, seconds};
use crate::settings::scaled;
use crate::support::frostline::Frostline;
use crate::support::process::Process;

const CONFIG: &str =
    "[maintain]\ndelete_grace = '0s'\n[[topics]]\nmatch = '*'\ncleanup = 'compact'\n";
const BATCH_RECORDS: usize = 512;

/// A key's offset and the CRC of its value.
type Row = (i64, u32);

struct Archive {
    frostline: Frostline,
    bytes: u64,
    table: Vec<Row>,
}

pub fn run() -> Vec<Target> {
    let few = scaled(1_000_000);
    println!(
        "One partition in a directory store holds each key twice, in random order, with values of \
         100 bytes. Each run compacts a new copy, and a replay must then give each key's latest \
         value at its own offset. The warm-up is with the smaller archive.\n"
    );
    let archives = [few, 10 * few].map(|keys| Archive::new(keys as u32));
    let [(small, stale), (large, stale_more)] = alternate([0, 1], |&nth, round| {
        let archive = &archives[if round == Round::WarmUp { 0 } else { nth }];
        let copy = archive.copy();
        let maintain = || copy.spawn("maintain --once", CONFIG);
        (Sample::of_command(NAME, &[], archive.bytes, maintain), archive.check(&copy))
    })
    .map(|runs| runs.into_iter().unzip::<_, _, Vec<_>, Vec<_>>());
    let label = |keys: u64, stale: &[usize]| {
        format!("{keys} keys, leaving {} old values", stale.iter().max().expect("a run"))
    };
    report::contestants(&[(&label(few, &stale), &small), (&label(10 * few, &stale_more), &large)]);
    let time = seconds(&large).median() / seconds(&small).median();
    vec![
        Target::new("Compaction time at 10x the keys", time, "x", Bound::AtMost(12.0)),
        Target::new("Compaction's peak RSS", peak(&large, NAME), " MiB", Bound::Under(512.0)),
    ]
}

impl Archive {
    fn new(keys: u32) -> Self {
        // Shuffled, or compaction would drop the first half of the log whole and rewrite nothing.
        let mut order: Vec<u32> = (0..keys).chain(0..keys).collect();
        order.shuffle(&mut rand::rng());
        let log_dir = scratch();
        let mut table = vec![Row::default(); keys as usize];
        let mut log = LogWriter::new(log_dir.path(), 0, segment_bytes() / 2);
        let mut offsets = 0..;
        let mut value = [0; 100];
        for keys in order.chunks(BATCH_RECORDS) {
            let mut body = Body::default();
            for (&key, offset) in keys.iter().zip(&mut offsets) {
                rand::fill(&mut value);
                body.push(Some(format!("key-{key:012}").as_bytes()), &value);
                table[key as usize] = (offset, crc32_iscsi(&value));
            }
            log.append(&body);
        }
        let bytes = log.finish();
        let frostline = Frostline::on_disk();
        import(&frostline, log_dir.path());
        Self { frostline, bytes, table }
    }

    /// Links are enough, since the store replaces a file and never changes one.
    fn copy(&self) -> Frostline {
        let copy = Frostline::on_disk();
        let from = self.frostline.path("store");
        let to = copy.path("store");
        Process::spawn(Command::new("cp").arg("-al").arg(from).arg(to)).finish();
        copy
    }

    /// Returns how many replaced values are left.
    fn check(&self, compacted: &Frostline) -> usize {
        let server = Server::serve(compacted, "");
        let keys = self.table.len();
        let mut table = vec![Row::default(); keys];
        let mut records = 0;
        Consumer::new(server.port, TOPIC).read(0, 0..2 * keys as i64, |batch| {
            for record in batch.records() {
                let number =
                    record.key.strip_prefix(b"key-").and_then(|key| str::from_utf8(key).ok());
                let key: usize = number.and_then(|key| key.parse().ok()).expect("one of the keys");
                table[key] = (record.offset, crc32_iscsi(record.value));
                records += 1;
            }
        });
        let wrong = table.iter().zip(&self.table).position(|(got, expected)| got != expected);
        assert_eq!(wrong, None, "this key lost its latest value");
        // The newest segments have little to remove, and may rightly be left alone.
        let stale = records - keys;
        assert!(stale <= keys / 4, "{stale} of {keys} replaced values are still there");
        stale
    }
}
