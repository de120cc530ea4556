//! Takes turns between contestants, and reads their CPU time and memory from `/proc`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::Command;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use rand::seq::SliceRandom;
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use crate::settings::{GIB, MIB, runs};
use crate::support::process::Process;

/// A process whose CPU time and memory are measured.
#[derive(Clone, Copy)]
pub struct MeasuredProcess {
    name: &'static str,
    pid: u32,
}

/// The fields of `/proc/PID/stat` from the third on.
fn stat(pid: u32) -> Option<Vec<u64>> {
    let line = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(line.rsplit_once(") ")?.1.split(' ').map(|field| field.parse().unwrap_or(0)).collect())
}

fn children() -> BTreeSet<u32> {
    let all = fs::read_dir("/proc").expect("Linux's /proc");
    let pids = all.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.filter(|&pid| stat(pid).is_some_and(|stat| stat[1] == u64::from(std::process::id())))
        .collect()
}

impl MeasuredProcess {
    fn client() -> Self {
        Self { name: "client", pid: std::process::id() }
    }

    /// Finds the one child that `start` leaves, since the tests' helpers keep its id to themselves.
    pub fn start<T>(name: &'static str, start: impl FnOnce() -> T) -> (T, Self) {
        let before = children();
        let started = start();
        let new: Vec<_> = children().difference(&before).copied().collect();
        assert_eq!(new.len(), 1, "{name} must be one child process");
        (started, Self { name, pid: new[0] })
    }

    pub fn cpu_seconds(self) -> f64 {
        let stat = stat(self.pid).unwrap_or_else(|| panic!("{} has gone", self.name));
        (stat[11] + stat[12]) as f64 / rustix::param::clock_ticks_per_second() as f64
    }

    /// By any system call, to files or to sockets.
    pub fn written_bytes(self) -> u64 {
        let counts =
            fs::read_to_string(format!("/proc/{}/io", self.pid)).expect("a running process");
        let line = counts.lines().find_map(|line| line.strip_prefix("wchar: "));
        line.and_then(|count| count.parse().ok()).expect("a count of written bytes")
    }

    /// `None` once the process has ended.
    pub fn peak_mebibytes(self) -> Option<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).ok()?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
        Some(line.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
    }

    /// Lets it run only when nothing else wants to, as if it were on another machine.
    pub fn make_idle(self) {
        set_idle_priority(&["--all-tasks"], self.pid);
    }

    pub fn forget_peak(self) {
        fs::write(format!("/proc/{}/clear_refs", self.pid), "5").expect("to reset the peak");
    }
}

fn set_idle_priority(flags: &[&str], id: u32) {
    Process::spawn(Command::new("chrt").args(flags).args([
        "--idle",
        "--pid",
        "0",
        &id.to_string(),
    ]))
    .finish();
}

/// Like `MeasuredProcess::make_idle`, for this thread and those that it starts.
pub fn make_thread_idle() {
    let link = fs::read_link("/proc/thread-self").expect("Linux's /proc");
    let id = link.file_name().and_then(|name| name.to_str()?.parse().ok());
    set_idle_priority(&[], id.expect("a thread id"));
}

/// The whole machine's CPU time.
pub struct Ticks {
    all: u64,
    stolen: u64,
}

impl Ticks {
    pub fn now() -> Self {
        let stat = fs::read_to_string("/proc/stat").expect("Linux's /proc");
        let fields = stat.split_whitespace().skip(1).take(8);
        let ticks: Vec<u64> = fields.map(|field| field.parse().expect("a count")).collect();
        Self { all: ticks.iter().sum(), stolen: ticks[7] }
    }

    pub fn share_stolen_since(&self) -> f64 {
        let now = Self::now();
        (now.stolen - self.stolen) as f64 / (now.all - self.all).max(1) as f64
    }
}

pub struct Usage {
    pub name: &'static str,
    pub cpu_seconds: f64,
    /// For a server, the peak since its start. For the client, the peak in this run.
    pub peak_mebibytes: f64,
}

/// One run of one contestant.
pub struct Sample {
    pub seconds: f64,
    pub bytes: u64,
    pub usage: Vec<Usage>,
}

impl Sample {
    /// `work` returns the bytes that it moved.
    pub fn of(servers: &[MeasuredProcess], work: impl FnOnce() -> u64) -> Self {
        flush_dirty_pages();
        MeasuredProcess::client().forget_peak();
        let all = servers.iter().copied().chain([MeasuredProcess::client()]);
        let before: Vec<_> = all.map(|measured| (measured, measured.cpu_seconds())).collect();
        let started = Instant::now();
        let bytes = work();
        let seconds = started.elapsed().as_secs_f64();
        let usage = before.into_iter().map(|(measured, before)| Usage {
            name: measured.name,
            cpu_seconds: measured.cpu_seconds() - before,
            peak_mebibytes: measured.peak_mebibytes().expect("a server that outlives the run"),
        });
        Self { seconds, bytes, usage: usage.collect() }
    }

    /// Times a command from its start to its successful end. It takes the client's place.
    pub fn of_command(
        name: &'static str,
        servers: &[MeasuredProcess],
        bytes: u64,
        spawn: impl FnOnce() -> Process,
    ) -> Self {
        let mut ended = None;
        let mut sample = Self::of(servers, || {
            let ((started, process), measured) =
                MeasuredProcess::start(name, || (Instant::now(), spawn()));
            let usage = usage_until_exit(measured);
            ended = Some((started.elapsed(), usage));
            process.finish();
            bytes
        });
        let (elapsed, usage) = ended.expect("the command has run");
        sample.seconds = elapsed.as_secs_f64();
        sample.usage.pop();
        sample.usage.insert(0, usage);
        sample
    }

    pub fn rate(&self) -> f64 {
        self.bytes as f64 / MIB as f64 / self.seconds
    }

    pub fn gibibytes(&self) -> f64 {
        self.bytes as f64 / GIB as f64
    }

    pub fn used(&self, name: &str) -> &Usage {
        self.usage.iter().find(|usage| usage.name == name).expect("a watched process")
    }
}

/// Waits for a child's end without reaping it. Its CPU time can be read then, but not its peak.
fn usage_until_exit(measured: MeasuredProcess) -> Usage {
    let (running, ended) = channel::<()>();
    let sampler = std::thread::spawn(move || {
        let mut peak = None;
        loop {
            peak = measured.peak_mebibytes().or(peak);
            if ended.recv_timeout(Duration::from_millis(5)) != Err(RecvTimeoutError::Timeout) {
                return peak;
            }
        }
    });
    let pid = Pid::from_raw(measured.pid as i32).expect("a process id");
    waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).expect("a child");
    drop(running);
    // A child that ends before the first sample has failed, and its own message is more useful.
    let peak_mebibytes = sampler.join().expect("the sampler").unwrap_or(f64::NAN);
    Usage { name: measured.name, cpu_seconds: measured.cpu_seconds(), peak_mebibytes }
}

/// Writes out dirty pages, so that no run pays for the one before.
pub fn flush_dirty_pages() {
    let scratch = File::open(std::env::temp_dir()).expect("the temporary directory");
    rustix::fs::syncfs(scratch).expect("a working disk");
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Round {
    WarmUp,
    Measured,
}

/// Gives each contestant a turn in each round, in random order after the first, and drops the first round's results.
pub fn alternate<C, T, const N: usize>(
    contestants: [C; N],
    mut run: impl FnMut(&C, Round) -> T,
) -> [Vec<T>; N] {
    contestants.iter().for_each(|contestant| drop(run(contestant, Round::WarmUp)));
    let mut results = [(); N].map(|()| Vec::new());
    for _ in 0..runs() {
        // A run's speed depends on how recently the one before it has freed the page cache.
        let mut turns = Vec::from_iter(contestants.iter().zip(&mut results));
        turns.shuffle(&mut rand::rng());
        for (contestant, results) in turns {
            results.push(run(contestant, Round::Measured));
        }
    }
    results
}
