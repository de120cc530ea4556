//! Cold replay of one partition from a store with a cloud's latency and rate per connection.

use std::time::{Duration, Instant};

use object_store::ObjectMeta;

use crate::bare::{self, RANGE_LEN};
use crate::data::{Data, segment_bytes};
use crate::measure::alternate;
use crate::minio::{BUCKET, Store};
use crate::product::{Server, import, import_with};
use crate::relay::{Limits, Relay};
use crate::report::{self, Bound, Target, speedup};
use crate::settings::{MIB, size};

const FAR: Limits =
    Limits { first_byte: Duration::from_millis(30), bytes_per_second: 90.0 * MIB as f64 };

pub fn run() -> Vec<Target> {
    let data = Data::new(1, size());
    let store = Store::start();
    import(&store.frostline(), data.log_dir(segment_bytes()).path());
    let [far, near] = [FAR, Limits::NONE].map(|limits| Relay::start(store.minio.port, limits));
    println!(
        "One consumer replays one partition through a new `frostline serve`. A relay in front of \
         MinIO adds 30 ms to each response and holds each connection to 90 MiB/s. {}\n",
        check_limits(&store, &far)
    );
    let [limited, unlimited, direct] = alternate([Some(&far), Some(&near), None], |relay, _| {
        let frostline = store.frostline_through(relay.map_or(store.minio.port, |relay| relay.port));
        let others = [store.measured].into_iter().chain(relay.map(|relay| relay.measured));
        Server::serve(&frostline, "").replay(&data, &others.collect::<Vec<_>>())
    });
    report::contestants(&[
        ("Relay with the limits", &limited),
        ("Relay without them", &unlimited),
        ("No relay", &direct),
    ]);
    let ratio = speedup(&limited, &unlimited);
    vec![
        Target::new("Distant replay, to no limits", ratio, "x", Bound::AtLeast(0.8)),
        json(&store, &far),
    ]
}

fn json(store: &Store, far: &Relay) -> Target {
    let data = Data::json(1, size());
    let log_dir = data.log_dir(segment_bytes());
    let compressions = ["zstd", "none"];
    for compression in compressions {
        let config = format!("[storage]\ncompression = '{compression}'");
        import_with(&store.frostline_at(compression, store.minio.port), log_dir.path(), &config);
    }
    let [compressed, plain] = alternate(compressions, |compression, _| {
        let frostline = store.frostline_at(compression, far.port);
        Server::serve(&frostline, "").replay(&data, &[store.measured, far.measured])
    });
    report::contestants(&[
        ("JSON, with the limits", &compressed),
        ("The same, stored uncompressed", &plain),
    ]);
    let ratio = speedup(&compressed, &plain);
    Target::new("Distant replay of JSON, to uncompressed", ratio, "x", Bound::AtLeast(1.0))
}

/// A relay that let bytes through early would flatter the product.
fn check_limits(store: &Store, relay: &Relay) -> String {
    let client = store.client(BUCKET, relay.port);
    let object = bare::segments(&client).remove(0);
    let size = object.size.min(RANGE_LEN);
    let started = Instant::now();
    bare::download(&client, &[ObjectMeta { size, ..object }]);
    let took = started.elapsed();
    let least = FAR.first_byte + Duration::from_secs_f64(size as f64 / FAR.bytes_per_second);
    assert!(took >= least, "the relay passed {size} bytes in {took:?}");
    format!("One GET of {} MiB took {took:.0?}, where those limits give {least:.0?}.", size / MIB)
}
