//! Replay from MinIO with an empty cache, what it costs the store, and seeks.

use std::time::{Duration, Instant};

use crate::bare;
use crate::consumer::Consumer;
use crate::data::{BATCH_RECORDS, Data, TOPIC, segment_bytes};
use crate::measure::{Round, Sample, alternate};
use crate::minio::{BUCKET, Store};
use crate::product::{GETS, READ_BYTES, Server, encryption_config, import, import_with};
use crate::relay::{Limits, Relay};
use crate::report::{self, Bound, Spread, Target, speedup};
use crate::settings::MIB;
use crate::support::wire::LATEST;

/// Far longer than the rest of a seek, so that its time counts the requests made one after another.
const ROUND_TRIP: Duration = Duration::from_millis(300);

enum Reader {
    Frostline,
    FrostlineFromMemory,
    Encrypted,
    Bare,
}

pub fn run() -> Vec<Target> {
    println!(
        "Each replay is through a new `frostline serve` with an empty data directory. One with no \
         data directory, and so a cache in memory, shows what the disk costs. The bare reader gets \
         the same objects in ranges of 8 MiB, 4 at once.\n"
    );
    let data = Data::standard();
    let store = Store::start();
    let frostline = store.frostline();
    let log_dir = data.log_dir(segment_bytes());
    import(&frostline, log_dir.path());
    let client = store.client(BUCKET, store.minio.port);
    let objects = bare::segments(&client);
    let contents = bare::download(&client, &objects);
    let encrypted = store.frostline_at("encrypted", store.minio.port);
    let encryption = encryption_config(&encrypted);
    import_with(&encrypted, log_dir.path(), &encryption);
    drop(log_dir);
    let mut costs = Vec::new();
    let readers = [Reader::Frostline, Reader::FrostlineFromMemory, Reader::Encrypted, Reader::Bare];
    let [ours, from_memory, decrypting, bare] = alternate(readers, |reader, round| match reader {
        Reader::Frostline => {
            let server = Server::serve(&frostline, "");
            let sample = server.replay(&data, &[store.measured]);
            let gets = server.metric(GETS);
            let read = server.metric(READ_BYTES);
            assert!(gets > 0.0 && read >= sample.bytes as f64, "the metrics missed some reads");
            if round == Round::Measured {
                costs.push((gets / sample.gibibytes(), read / sample.bytes as f64));
            }
            sample
        }
        Reader::FrostlineFromMemory => {
            Server::serve_from_memory(&frostline).replay(&data, &[store.measured])
        }
        Reader::Encrypted => {
            Server::serve(&encrypted, &encryption).replay(&data, &[store.measured])
        }
        Reader::Bare => Sample::of(&[store.measured], || {
            assert_eq!(bare::download(&client, &objects), contents, "other bytes came back");
            contents.bytes()
        }),
    });
    report::contestants(&[
        ("`frostline serve`", &ours),
        ("With its cache in memory", &from_memory),
        ("From an encrypted archive", &decrypting),
        ("Bare ranged GETs", &bare),
    ]);
    println!(
        "With its cache in memory, it is {:.2} times as fast as bare GETs.",
        speedup(&from_memory, &bare)
    );
    let gets: Spread = costs.iter().map(|cost| cost.0).collect();
    let read: Spread = costs.iter().map(|cost| cost.1).collect();
    println!("A replay made {gets} GETs per GiB, and read {read} times the bytes it served.\n");
    vec![
        Target::new("Cold replay, to bare GETs", speedup(&ours, &bare), "x", Bound::AtLeast(0.6)),
        Target::new(
            "Encrypted cold replay, to clear",
            speedup(&decrypting, &ours),
            "x",
            Bound::AtLeast(0.85),
        ),
        Target::new("GETs per GiB of replay", gets.median(), "", Bound::AtMost(200.0)),
        Target::new("Bytes read, to bytes replayed", read.median(), "x", Bound::AtMost(1.1)),
        seek(&store, &data),
    ]
}

fn seek(store: &Store, data: &Data) -> Target {
    let relay = Relay::start(store.minio.port, Limits { first_byte: ROUND_TRIP, ..Limits::NONE });
    let frostline = store.frostline_through(relay.port);
    let [seeks] = alternate([()], |(), _| {
        let server = Server::serve(&frostline, "");
        let mut consumer = Consumer::new(server.port, TOPIC);
        let offset = rand::random_range(0..data.end());
        let (first, body) = data.bodies(0).nth((offset / BATCH_RECORDS) as usize).expect("a batch");
        // This loads the manifest.
        assert_eq!(consumer.client.list_offset(TOPIC, 0, LATEST), Ok(data.end()));
        let requests = relay.requests().len();
        let read = server.metric(READ_BYTES);
        let started = Instant::now();
        consumer.read(0, offset..offset + 1, |batch| {
            assert_eq!((batch.offsets.start, batch.crc), (first, body.header(first).crc()));
        });
        let round_trips = started.elapsed().div_duration_f64(ROUND_TRIP).floor();
        assert!(round_trips >= 1.0, "the offset was not cold");
        let read = (server.metric(READ_BYTES) - read) / MIB as f64;
        [round_trips, (relay.requests().len() - requests) as f64, read]
    });
    let [round_trips, requests, read] =
        [0, 1, 2].map(|nth| seeks.iter().map(|seek| seek[nth]).collect::<Spread>());
    println!(
        "A seek goes to a random offset on a new server that knows the manifest. A relay delays \
         each response by {ROUND_TRIP:?}, so the time to the first record counts the round trips: \
         {round_trips}. By then it had made {requests} requests, with any read-ahead, and read \
         {read} MiB.\n"
    );
    Target::new("Store round trips of a seek, at worst", round_trips.max(), "", Bound::AtMost(2.0))
}
