//! `export`, beside a consumer that prints JSON, and at ten times the data.

use std::process::Command;

use crate::data::{BATCH_RECORDS, Data, TOPIC, segment_bytes};
use crate::measure::{Sample, alternate};
use crate::minio::Store;
use crate::product::{NAME, Server, import};
use crate::report::{self, Bound, Target, peak, speedup};
use crate::settings::size;
use crate::support::frostline::Frostline;
use crate::support::process::Process;

/// Runs its arguments with their output counted, and leaves the count in a file. It becomes that
/// command, so that the command is what is measured.
const COUNT_LINES: &str = r#"exec "$@" > >(/usr/bin/wc -l >lines.tmp && /bin/mv lines.tmp lines)"#;

fn archived(store: &Store, prefix: &str, bytes: u64) -> (Frostline, Data) {
    let data = Data::json(4, bytes);
    let frostline = Frostline { store: store.minio.url(prefix), ..store.frostline() };
    import(&frostline, data.log_dir(segment_bytes()).path());
    (frostline, data)
}

fn records(data: &Data) -> String {
    assert_eq!(data.end() % BATCH_RECORDS, 0);
    (data.end() * i64::from(data.partitions)).to_string()
}

fn check_lines(frostline: &Frostline, data: &Data) {
    let path = frostline.path("lines");
    let lines =
        crate::support::process::wait_for("the count", || std::fs::read_to_string(&path).ok());
    assert_eq!(lines.trim(), records(data));
    std::fs::remove_file(path).expect("a file to remove");
}

fn export(store: &Store, frostline: &Frostline, data: &Data, flags: &str) -> Sample {
    let sample = Sample::of_command(NAME, &[store.measured], data.bytes(), || {
        let wrapper = ["/bin/bash", "-c", COUNT_LINES, "bash"];
        frostline.spawn_under(&wrapper, &format!("export --topic {TOPIC}{flags}"), "")
    });
    if flags.is_empty() {
        check_lines(frostline, data);
    }
    sample
}

pub fn run() -> Vec<Target> {
    println!(
        "MinIO has generated JSON. Each contestant prints it as JSON Lines into `wc -l`, which must \
         count every record. kcat reads from a new `serve`, with its queue widened so that it never \
         pauses. The runs at ten times the data are made once.\n"
    );
    let store = Store::start();
    let (frostline, data) = archived(&store, "small", size());
    let [exported, consumed] = alternate([true, false], |&is_export, _| {
        if is_export {
            return export(&store, &frostline, &data, "");
        }
        let server = Server::serve(&frostline, "");
        let kcat = format!(
            "kcat -b 127.0.0.1:{} -C -t {TOPIC} -e -q -J -X fetch.wait.max.ms=10 \
             -X queued.max.messages.kbytes=2000000 -X queued.min.messages=10000000",
            server.port
        );
        let mut command = Command::new("bash");
        command.current_dir(&frostline.dir).args(["-c", COUNT_LINES, "bash"]).args(kcat.split(' '));
        let servers = [server.measured, store.measured];
        let sample =
            Sample::of_command("kcat", &servers, data.bytes(), || Process::spawn(&mut command));
        check_lines(&frostline, &data);
        sample
    });
    let (large, more) = archived(&store, "large", 10 * size());
    let [lines, file, directory] = ["", " --output all.parquet", " --format parquet --output lake"]
        .map(|flags| [export(&store, &large, &more, flags)]);
    let typed = [export(&store, &frostline, &data, " --value-format json --output typed.parquet")];
    report::contestants(&[
        ("`export`", &exported),
        ("`kcat -J` through `serve`", &consumed),
        ("Ten times the data, as JSON Lines", &lines),
        ("The same, as one Parquet file", &file),
        ("The same, as a directory", &directory),
        ("The first data, as typed columns", &typed),
    ]);
    let memory = [lines, file, directory].iter().map(|run| peak(run, NAME)).fold(0.0, f64::max);
    vec![
        Target::new(
            "JSON Lines, to kcat through serve",
            speedup(&exported, &consumed),
            "x",
            Bound::AtLeast(2.0),
        ),
        Target::new("An export's peak RSS at 10x the data", memory, " MiB", Bound::Under(512.0)),
    ]
}
