//! The PUTs and LISTs for a partition that is written without pause, beside release 0.1.0.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::data::{TOPIC, random_body};
use crate::kafka::Kafka;
use crate::producer::Producer;
use crate::product::{REQUESTS, offload_config};
use crate::report::{self, Bound, Target};
use crate::support::frostline::{Frostline, Service};
use crate::support::process::{Process, free_ports};
use crate::topics;

/// How many times as fast as in production every interval passes.
const SPEED: u32 = 200;
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
/// A whole number of the cycles in which either release merges.
const MEASURED_HOURS: u32 = 12;
const PAID: [&str; 5] = ["put", "put_part", "begin_upload", "complete_upload", "list"];

/// One release's sidecar and maintainer, on a store of their own.
struct Release {
    service: Service,
    _frostline: Frostline,
}

impl Release {
    /// Unless it `archives` the topic, its bucket stays empty.
    fn start(program: &str, kafka: &Kafka, archives: bool) -> Self {
        let frostline = Frostline::on_disk();
        let millis = |interval: Duration| (interval / SPEED).as_millis();
        let config = format!(
            "store = '{}'\n{}topics = ['{}']\nmax_lag = '{}ms'\nmin_free_space = 0\n\
             [maintain]\ninterval = '{}ms'\ndelete_grace = '{}ms'\n",
            frostline.store,
            offload_config(&kafka.log_dir()),
            if archives { TOPIC } else { "another" },
            millis(10 * MINUTE),
            millis(5 * MINUTE),
            millis(HOUR),
        );
        std::fs::write(frostline.path("config.toml"), config).expect("room on the disk");
        let admin = free_ports(1);
        let mut command = Command::new(program);
        command.current_dir(&frostline.dir).env_clear();
        command.args(["run", "--config", "config.toml", "--admin", &format!("127.0.0.1:{admin}")]);
        let service = Service { process: Process::spawn(&mut command), port: admin + 1 };
        Self { service, _frostline: frostline }
    }

    /// The paid requests so far, and the uploads.
    fn counts(&self) -> [f64; 2] {
        let of = |operation| self.service.metric(&format!("{REQUESTS}{{operation=\"{operation}\""));
        [PAID.map(of).iter().sum(), self.service.metric("frostline_uploaded_segments_total")]
    }
}

pub fn run() -> Vec<Target> {
    println!(
        "Both releases archive and maintain one partition of a real broker, with every interval \
         {SPEED} times as short as its default. The counts are for {MEASURED_HOURS} hours of such \
         time. What a maintainer takes for a bucket without that partition is subtracted.\n"
    );
    let released = std::env::var("FROSTLINE_RELEASED").expect("to be run by scripts/bench");
    let kafka = Kafka::start("replica.high.watermark.checkpoint.interval.ms=50");
    topics::create(kafka.port, TOPIC, 1, &[]);
    let programs = [env!("CARGO_BIN_EXE_frostline"), &released];
    let releases = programs
        .map(|program| [true, false].map(|archives| Release::start(program, &kafka, archives)));
    let mut producer = Producer::new(kafka.port, TOPIC);
    let body = random_body(1);
    let mut offsets = 0..;
    let mut write_for = |time: Duration| {
        let started = Instant::now();
        while started.elapsed() < time / SPEED {
            producer.send(0, offsets.next().expect("an offset"), &body);
            producer.flush();
            sleep(Duration::from_millis(20));
        }
        releases.each_ref().map(|[with, without]| {
            let [requests, uploads] = with.counts();
            [requests - without.counts()[0], uploads]
        })
    };
    let before = write_for(3 * HOUR);
    let after = write_for(MEASURED_HOURS * HOUR);
    let [ours, theirs] =
        [0, 1].map(|nth| [0, 1].map(|count| after[nth][count] - before[nth][count]));
    assert!(ours[1] > 0.0 && theirs[1] > 0.0, "a release uploaded nothing");
    let rows = [("This version", ours), ("0.1.0", theirs)].map(|(name, [requests, uploads])| {
        let monthly = (requests * 730.0 / f64::from(MEASURED_HOURS)).round();
        [name.to_owned(), uploads.to_string(), requests.to_string(), monthly.to_string()]
    });
    report::table(["Release", "Uploads", "PUTs and LISTs", "In a month"], rows);
    vec![Target::new("PUTs and LISTs, to 0.1.0's", ours[0] / theirs[0], "x", Bound::AtMost(0.5))]
}
