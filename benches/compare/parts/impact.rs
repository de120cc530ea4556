//! A live producer's latency while history moves on the same machine.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::batch::Body;
use crate::consumer::replay;
use crate::data::{BATCH_BYTES, Data, TOPIC, random_body};
use crate::kafka::Kafka;
use crate::measure::{alternate, flush_dirty_pages, make_thread_idle};
use crate::minio::Store;
use crate::producer::{Producer, load};
use crate::product::Server;
use crate::report::{self, Bound, Spread, Target};
use crate::settings::scaled;
use crate::support::process::wait_until;
use crate::topics;

const PERIOD: Duration = Duration::from_millis(2);
/// What fits in the stock producer's default batch of 16 KiB.
const MAX_BATCH: i64 = 15;

enum BackgroundWork {
    Nothing,
    Upload,
    ColdReplay,
    BrokerReplay,
}

struct Live {
    producer: Producer,
    /// Batch bodies of one record, of two, and so on.
    bodies: Vec<Body>,
    offset: i64,
}

impl Live {
    fn new(port: u16) -> Self {
        topics::create(port, "live", 1, &[]);
        let bodies = (1..=MAX_BATCH).map(random_body).collect();
        let mut live = Self { producer: Producer::new(port, "live"), bodies, offset: 0 };
        // For the broker's JIT compiler.
        (0..10_000).for_each(|_| live.send(1));
        live.producer.flush();
        live
    }

    fn send(&mut self, records: usize) {
        self.producer.send(0, self.offset, &self.bodies[records - 1]);
        self.offset += records as i64;
    }

    fn during_replay(&mut self, port: u16, data: &Data) -> Vec<f64> {
        self.during(|| {
            make_thread_idle();
            replay(port, TOPIC, data);
        })
    }

    /// Each record's latency in milliseconds. It counts from when the record was due, so a stall
    /// counts for all that it holds up. Those then share a batch, as in a stock producer.
    fn during(&mut self, work: impl FnOnce() + Send) -> Vec<f64> {
        std::thread::scope(|scope| {
            let work = scope.spawn(work);
            let mut due = Instant::now();
            let mut latencies = Vec::new();
            let mut ended = None;
            while ended.is_none_or(|ended| due < ended) {
                sleep(due.saturating_duration_since(Instant::now()));
                let records =
                    (1 + due.elapsed().div_duration_f64(PERIOD) as usize).min(self.bodies.len());
                self.send(records);
                self.producer.flush();
                for _ in 0..records {
                    latencies.push(due.elapsed().as_secs_f64() * 1000.0);
                    due += PERIOD;
                }
                ended = ended.or(work.is_finished().then(Instant::now));
            }
            latencies
        })
    }
}

pub fn run() -> Vec<Target> {
    let enough = scaled(1000) as usize;
    println!(
        "A producer sends the broker one record every {PERIOD:?} with `acks=all`, and latency \
         counts from when each was due. The other work moves the usual topic at full speed, on \
         the same cores as MinIO and the broker. MinIO and the replaying client have idle priority, \
         since they are on other machines in production. A run has at least {enough} records.\n"
    );
    // The sidecar waits for two checkpoints before it starts.
    let kafka = Kafka::start("replica.high.watermark.checkpoint.interval.ms=500");
    let data = Data::standard();
    let port = kafka.port;
    topics::create(port, TOPIC, data.partitions, &[]);
    load(port, TOPIC, &data);
    let mut live = Live::new(port);
    let mut store = Store::start();
    let cases = [
        BackgroundWork::Nothing,
        BackgroundWork::Upload,
        BackgroundWork::ColdReplay,
        BackgroundWork::BrokerReplay,
    ];
    let results = alternate(cases, |beside, _| {
        let mut latencies = Vec::new();
        while latencies.len() < enough {
            flush_dirty_pages();
            latencies.extend(match beside {
                BackgroundWork::Nothing => live.during(|| sleep(PERIOD * enough as u32)),
                BackgroundWork::Upload => {
                    store = Store::start();
                    store.measured.make_idle();
                    upload(&mut live, &kafka, &store, &data)
                }
                // This reads, and so checks, what the last upload wrote.
                BackgroundWork::ColdReplay => {
                    let frostline = store.frostline();
                    let server = Server::serve(&frostline, "");
                    live.during_replay(server.port, &data)
                }
                BackgroundWork::BrokerReplay => live.during_replay(port, &data),
            });
        }
        Spread::from_iter(latencies)
    });
    let labels =
        ["Nothing", "The sidecar's upload", "A cold replay from MinIO", "A replay from the broker"];
    let rows = labels.iter().zip(&results).map(|(label, runs)| {
        let at = |percent| runs.iter().map(|run| run.percentile(percent)).collect::<Spread>();
        [label.to_string(), at(50).to_string(), at(99).to_string()]
    });
    report::table(["Beside", "Median, ms", "p99, ms"], rows);
    let [alone, upload, cold, _] =
        results.map(|runs| runs.iter().map(|run| run.percentile(99)).collect::<Spread>().median());
    vec![
        Target::new(
            "A producer's p99 during an upload, to alone",
            upload / alone,
            "x",
            Bound::AtMost(3.0),
        ),
        Target::new(
            "A producer's p99 during a cold replay, to alone",
            cold / alone,
            "x",
            Bound::AtMost(3.0),
        ),
    ]
}

fn upload(live: &mut Live, kafka: &Kafka, store: &Store, data: &Data) -> Vec<f64> {
    let frostline = store.frostline();
    let sidecar = Server::sidecar(&frostline, &kafka.log_dir(), TOPIC);
    wait_until("the upload to begin", || {
        sidecar.metric("frostline_store_written_bytes_total") >= BATCH_BYTES as f64
    });
    live.during(|| {
        let started = Instant::now();
        // `wait_until` backs off, which would add quiet time to the run.
        while sidecar.metric("frostline_uploaded_bytes_total") < data.bytes() as f64 {
            assert!(started.elapsed() < Duration::from_secs(600), "the upload is stuck");
            sleep(Duration::from_millis(50));
        }
    })
}
