//! Time and memory at ten times the segments, partitions and consumers.

use crate::consumer::{Consumer, in_parallel};
use crate::data::{Data, TOPIC};
use crate::measure::{Sample, alternate};
use crate::product::{IMPORT, NAME, Server, import, offload_config};
use crate::report::{self, Bound, Target, peak, seconds};
use crate::settings::{MIB, size};
use crate::support::frostline::Frostline;

pub fn run() -> Vec<Target> {
    println!(
        "The store is a directory, and each replay is cold. Segments and partitions hold 1 MiB \
         each, so ten times as many are ten times the job. So are ten times the consumers, each \
         of which reads the whole of one partition of a quarter of the usual size.\n"
    );
    let few = size().div_ceil(10 * MIB);
    let mut targets = layouts("segments", few, |count| Data::new(1, count * MIB));
    targets.extend(layouts("partitions", few, |count| Data::new(count as i32, count * MIB)));
    targets.extend(consumers());
    targets
}

fn layouts(unit: &str, few: u64, data: impl Fn(u64) -> Data) -> Vec<Target> {
    let jobs = [few, 10 * few].map(data).map(|data| (data.log_dir(MIB), data));
    let [(offload, replay), (offload_more, replay_more)] = alternate(jobs, |(log_dir, data), _| {
        let frostline = Frostline::on_disk();
        let offload = Sample::of_command(NAME, &[], data.bytes(), || {
            frostline.spawn(IMPORT, &offload_config(log_dir.path()))
        });
        (offload, Server::serve(&frostline, "").replay(data, &[]))
    })
    .map(|runs| runs.into_iter().unzip::<_, _, Vec<_>, Vec<_>>());
    let offload = growth("Offload", few, unit, &offload, &offload_more);
    offload.into_iter().chain(growth("Replay", few, unit, &replay, &replay_more)).collect()
}

fn consumers() -> [Target; 2] {
    let data = Data::new(1, size() / 4);
    let frostline = Frostline::on_disk();
    let few = 4;
    import(&frostline, data.log_dir(size() / 16).path());
    let [small, large] = alternate([few, 10 * few], |&count, _| {
        let server = Server::serve(&frostline, "");
        Sample::of(&[server.measured], || {
            in_parallel(count as i32, |_| Consumer::new(server.port, TOPIC).replay(&data, 0));
            count * data.bytes()
        })
    });
    growth("Replay", few, "consumers", &small, &large)
}

fn growth(work: &str, few: u64, unit: &str, small: &[Sample], large: &[Sample]) -> [Target; 2] {
    let label = |count| format!("{work}, {count} {unit}");
    report::contestants(&[(&label(few), small), (&label(10 * few), large)]);
    let time = seconds(large).median() / seconds(small).median();
    [("time", time), ("peak RSS", peak(large, NAME) / peak(small, NAME))].map(|(what, ratio)| {
        Target::new(format!("{work} {what} at 10x the {unit}"), ratio, "x", Bound::AtMost(10.0))
    })
}
