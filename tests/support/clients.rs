//! Stock clients: Kafka's Java producer and consumer, librdkafka through kcat, and kafka-python.

use std::io::Write;
use std::process::Command;

use super::kafka::{java, tools_dir};
use super::process::Process;

pub const COMMITTED: &str = "read_committed";
pub const UNCOMMITTED: &str = "read_uncommitted";

/// One of the programs under `tests/clients/java`.
pub struct Java {
    pub process: Process,
    commands: usize,
}

impl Java {
    pub fn start(class: &str, port: u16, topic: &str, settings: &[&str]) -> Self {
        let process =
            Process::spawn(java(class).arg(format!("127.0.0.1:{port}")).arg(topic).args(settings));
        Self { process, commands: 0 }
    }

    /// Sends a command without waiting for it.
    pub fn tell(&mut self, command: &str) {
        writeln!(self.process.stdin(), "{command}").unwrap();
        self.commands += 1;
    }

    /// Waits for the last command to finish, and returns its output by partition.
    #[track_caller]
    pub fn answer(&mut self) -> Vec<String> {
        let commands = self.commands;
        self.process.wait_while_alive("a command to finish", |process| {
            process.stdout().matches("done\n").count() == commands
        });
        by_partition(self.process.stdout().split("done\n").nth(commands - 1).unwrap())
    }

    #[track_caller]
    pub fn ask(&mut self, command: &str) -> Vec<String> {
        self.tell(command);
        self.answer()
    }

    /// Everything that it has printed, by partition.
    pub fn all(&self) -> Vec<String> {
        by_partition(&self.process.stdout().replace("done\n", ""))
    }
}

/// Groups lines by their first word, a partition. The lines of one partition stay in order.
pub fn by_partition(text: &str) -> Vec<String> {
    let mut lines: Vec<String> = text.lines().map(str::to_owned).collect();
    lines.sort_by_key(|line| line.split(' ').next().unwrap().parse::<i32>().unwrap());
    lines
}

/// Cuts lines down to partition, offset and record id.
pub fn brief(lines: &[String]) -> Vec<String> {
    let cut = |line: &String| {
        line.split(' ').take(3).map(|word| format!("{word:.20}")).collect::<Vec<_>>().join(" ")
    };
    lines.iter().map(cut).collect()
}

/// Arguments are split at spaces.
pub fn kcat(port: u16, arguments: &str) -> Command {
    let mut command = Command::new("kcat");
    command.args(["-b", &format!("127.0.0.1:{port}")]).args(arguments.split(' '));
    command
}

/// Reads to the end. Each line is a partition, an offset, the value's start, and a digest of
/// every field.
#[track_caller]
pub fn kcat_read(port: u16, topic: &str, isolation: &str, more: &str) -> Vec<String> {
    let mut command = kcat(
        port,
        &format!("-C -e -q -t {topic} -X isolation.level={isolation} -X check.crcs=true {more}"),
    );
    let output = Process::spawn(command.args(["-f", "%p %o %s %T %K %k %h\n"])).finish();
    let lines = output.lines().map(|line| {
        let words: Vec<_> = line.splitn(3, ' ').collect();
        format!(
            "{} {} {:.20} {:x}\n",
            words[0],
            words[1],
            words[2],
            crc_fast::crc32_iscsi(line.as_bytes())
        )
    });
    by_partition(&lines.collect::<String>())
}

/// Runs `tests/clients/python/read.py`. Arguments are split at spaces.
pub fn python_read(port: u16, arguments: &str) -> Process {
    let mut python = Command::new("python3");
    python.env("PYTHONPATH", tools_dir().join("python"));
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/python/read.py"));
    Process::spawn(python.arg(port.to_string()).args(arguments.split(' ')))
}
