//! Child processes that die with their test, and waiting on conditions.

use std::fs::File;
use std::net::TcpListener;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

/// Long enough that only a failing test reaches it.
const WAIT_TIMEOUT: Duration = Duration::from_secs(240);

#[track_caller]
pub fn wait_for<T>(what: &str, mut condition: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = condition() {
            return found;
        }
        assert!(started.elapsed() < WAIT_TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep(
            (started.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(500)),
        );
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// The first of `count` free ports in a row. They lie below the ephemeral range, so none is
/// taken by an outgoing connection while its server restarts.
pub fn free_ports(count: u16) -> u16 {
    static HANDED_OUT: AtomicU32 = AtomicU32::new(0);
    wait_for("free ports", || {
        let nth =
            HANDED_OUT.fetch_add(count.into(), Ordering::Relaxed) + std::process::id() % 20 * 1000;
        let first = 10_000 + (nth % 20_000) as u16;
        (first..first + count)
            .all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok())
            .then_some(first)
    })
}

pub struct Process {
    name: String,
    child: Child,
    out: NamedTempFile,
    err: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let name = command.get_program().to_string_lossy().into_owned();
        let [out, err] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let open = |file: &NamedTempFile| File::options().append(true).open(file).unwrap();
        let child = command.stdin(Stdio::piped()).stdout(open(&out)).stderr(open(&err)).spawn();
        let child = child.unwrap_or_else(|cause| {
            panic!("cannot start {name}: {cause}; scripts/test installs it")
        });
        Self { name, child, out, err }
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.out).unwrap()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.err).unwrap()).into_owned()
    }

    pub fn stdin(&mut self) -> &mut impl std::io::Write {
        self.child.stdin.as_mut().unwrap()
    }

    #[track_caller]
    pub fn wait_while_alive(&mut self, what: &str, mut condition: impl FnMut(&Self) -> bool) {
        wait_until(what, || {
            let ended = self.child.try_wait().unwrap();
            condition(self)
                || ended
                    .is_some_and(|status| panic!("{} ended ({status}) before {what}", self.name))
        });
    }

    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str) {
        self.wait_while_alive(text, |process| process.stderr().contains(text));
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        drop(self.child.stdin.take());
        wait_for(&format!("{} to end", self.name), || self.child.try_wait().unwrap())
    }

    /// Waits for success, and returns the output.
    #[track_caller]
    pub fn finish(mut self) -> String {
        assert!(self.wait().success(), "{} failed", self.name);
        self.stdout()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait()
    }

    /// Writes past this size of a file then fail, as on a full disk.
    pub fn limit_file_size(&self, current: Option<u64>) {
        let limit = rustix::process::Rlimit { current, maximum: None };
        rustix::process::prlimit(
            Some(Pid::from_child(&self.child)),
            rustix::process::Resource::Fsize,
            limit,
        )
        .unwrap();
    }

    pub fn peak_mebibytes(&self) -> u64 {
        self.status("VmHWM:") / 1024
    }

    /// The niceness of each thread.
    pub fn nice_values(&self) -> std::collections::BTreeSet<i32> {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap();
        let niceness = |thread: std::fs::DirEntry| {
            let id = rustix::process::Pid::from_raw(thread.file_name().to_str()?.parse().ok()?);
            rustix::process::getpriority_process(id).ok()
        };
        threads.flatten().filter_map(niceness).collect()
    }

    pub fn threads(&self) -> u64 {
        self.status("Threads:")
    }

    fn status(&self, field: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }
}

/// SIGKILL. If the test is failing, it shows the end of the process's log too.
impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.stderr();
            let lines: Vec<_> = log.lines().map(|line| format!("{line:.400}")).collect();
            eprintln!("--- {}\n{}", self.name, lines[lines.len().saturating_sub(15)..].join("\n"));
        }
    }
}
