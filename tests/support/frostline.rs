//! The `frostline` binary, run as a user runs it.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use super::minio::{Minio, http_get};
use super::process::{Process, free_ports, wait_until};
use super::wire::Client;

/// For a test that counts the bytes on the wire. Its padded records would shrink to almost nothing.
pub const UNCOMPRESSED: &str = "[storage]\ncompression = 'none'\n";

/// A working directory, a store and an environment in which to run the binary.
pub struct Frostline {
    pub dir: TempDir,
    pub store: String,
    pub variables: Vec<(String, String)>,
}

pub struct CommandResult {
    pub code: i32,
    pub out: String,
    pub err: String,
}

#[track_caller]
pub fn assert_fails(ran: CommandResult, code: i32, cause: &str) {
    assert!(
        ran.code == code && ran.err.contains(cause),
        "exit {}, wanted {cause:?} in: {}",
        ran.code,
        ran.err
    );
}

/// A running sidecar or server.
pub struct Service {
    pub process: Process,
    /// The Kafka port. The admin address, with the metrics, is on `port - 1`.
    pub port: u16,
}

impl Service {
    pub fn client(&self) -> Client {
        Client::new(self.port)
    }

    #[track_caller]
    pub fn wait_for_status(&self, words: &str) {
        wait_until(&format!("status to say {words:?}"), || {
            http_get(self.port - 1, "/status.json").unwrap().contains(words)
        });
    }

    /// The sum of the series that start with `name`.
    pub fn metric(&self, name: &str) -> f64 {
        let page = http_get(self.port - 1, "/metrics").unwrap();
        let series = page.lines().filter(|line| line.starts_with(name));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}

impl Frostline {
    pub fn on_disk() -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self { store: format!("file://{}/store", dir.path().display()), dir, variables: Vec::new() }
    }

    pub fn on(minio: &Minio) -> Self {
        Self { store: minio.url("kafka"), variables: minio.variables(), ..Self::on_disk() }
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.variables.retain(|(other, _)| other != name);
        self.variables.push((name.to_owned(), value.to_owned()));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Arguments are split at spaces. The process inherits no environment variable.
    pub fn spawn(&self, arguments: &str, config: &str) -> Process {
        self.spawn_under(&[], arguments, config)
    }

    /// `wrapper` is a command that runs the rest of its arguments.
    pub fn spawn_under(&self, wrapper: &[&str], arguments: &str, config: &str) -> Process {
        let file = self.path(&format!("{:x}.toml", rand::random::<u64>()));
        std::fs::write(&file, config).unwrap();
        let words = [wrapper, &[env!("CARGO_BIN_EXE_frostline")]].concat();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(&self.dir).env_clear().envs(self.variables.clone());
        Process::spawn(
            command.args(arguments.split(' ')).args(["--store", &self.store, "--config"]).arg(file),
        )
    }

    /// The file of the one config that has `words` in it.
    pub fn config_with(&self, words: &str) -> PathBuf {
        let mut all = std::fs::read_dir(&self.dir).unwrap().map(|entry| entry.unwrap().path());
        let has_words =
            |path: &PathBuf| std::fs::read_to_string(path).is_ok_and(|it| it.contains(words));
        all.find(|path| path.extension().is_some_and(|it| it == "toml") && has_words(path)).unwrap()
    }

    pub fn run_with(&self, arguments: &str, config: &str) -> CommandResult {
        let mut process = self.spawn(arguments, config);
        CommandResult {
            code: process.wait().code().unwrap(),
            out: process.stdout(),
            err: process.stderr(),
        }
    }

    pub fn run(&self, arguments: &str) -> CommandResult {
        self.run_with(arguments, "")
    }

    /// Runs a command that must succeed, and returns its output.
    #[track_caller]
    pub fn ok(&self, arguments: &str) -> String {
        self.spawn(arguments, "").finish()
    }

    /// Archives all that is in a log dir, once.
    pub fn import(&self, log_dir: &Path) -> String {
        self.ok(&format!(
            "offload --log-dir {} --once --tail --assume-committed",
            log_dir.display()
        ))
    }

    /// Creates an empty archive, so that a server can start before any sidecar has run.
    pub fn start_archive(&self) {
        std::fs::create_dir_all(self.path("nothing")).unwrap();
        self.import(&self.path("nothing"));
    }

    /// `offload` holds further keys for the config table of that name.
    pub fn sidecar(&self, log_dir: &Path, offload: &str) -> Service {
        let admin = free_ports(1);
        let name = log_dir.file_name().unwrap().display();
        let arguments = format!(
            "offload --log-dir {} --data-dir sidecar-{name} --admin 127.0.0.1:{admin}",
            log_dir.display()
        );
        let mut process =
            self.spawn(&arguments, &format!("[offload]\nmin_free_space = 0\n{offload}"));
        process.wait_for_log("offloading");
        Service { process, port: admin + 1 }
    }

    /// An offloader without a log dir. `offload` holds further keys for the config table of that name.
    pub fn offloader(&self, flags: &str, offload: &str) -> Service {
        let admin = free_ports(1);
        let arguments = format!("offload --admin 127.0.0.1:{admin} {flags}");
        let mut process = self.spawn(arguments.trim_end(), &format!("[offload]\n{offload}"));
        process.wait_for_log("offloading");
        Service { process, port: admin + 1 }
    }

    pub fn maintainer(&self, config: &str) -> Service {
        let admin = free_ports(1);
        let mut process = self.spawn(&format!("maintain --admin 127.0.0.1:{admin}"), config);
        process.wait_for_log("maintaining");
        Service { process, port: admin + 1 }
    }

    /// `serve` holds further keys for the config table of that name.
    pub fn serve(&self, serve: &str) -> Service {
        self.serve_on(free_ports(8) + 1, serve)
    }

    pub fn proxy(&self, broker: u16, serve: &str) -> Service {
        self.serve(&format!("upstream = ['127.0.0.1:{broker}']\nbroker_ids = [1]\n{serve}"))
    }

    pub fn serve_with(&self, flags: &str, serve: &str) -> Service {
        self.start_server(&format!("serve {flags}"), free_ports(8) + 1, serve)
    }

    pub fn serve_on(&self, port: u16, serve: &str) -> Service {
        self.start_server("serve", port, serve)
    }

    fn start_server(&self, command: &str, port: u16, serve: &str) -> Service {
        let arguments =
            format!("{command} --listen 127.0.0.1:{port} --admin 127.0.0.1:{}", port - 1);
        let mut process =
            self.spawn(&arguments, &format!("[logging]\nlevel = 'debug'\n[serve]\n{serve}"));
        process.wait_for_log("listening");
        Service { process, port }
    }

    /// Starts the embedded log, in the directory `data`. `defaults` holds topic configs.
    pub fn embedded(&self, port: u16, defaults: &str) -> Service {
        let arguments =
            format!("run --listen 127.0.0.1:{port} --admin 127.0.0.1:{} --data-dir data", port - 1);
        let mut process = self.spawn(&arguments, &format!("[embedded.topic_defaults]\n{defaults}"));
        process.wait_for_log("listening");
        Service { process, port }
    }

    /// One field of `ls --json` for each partition of a topic.
    pub fn listed(&self, topic: &str, field: &str) -> Vec<Value> {
        let rows: Vec<Value> = serde_json::from_str(&self.run("ls --json").out).unwrap_or_default();
        rows.iter().filter(|row| row["topic"] == topic).map(|row| row[field].clone()).collect()
    }

    #[track_caller]
    pub fn wait_for_archive(&self, topic: &str, ends: &[i64]) {
        wait_until(&format!("the archive to reach {ends:?}"), || {
            self.listed(topic, "next_offset") == ends
        });
    }
}
