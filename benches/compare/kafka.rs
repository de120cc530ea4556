//! One Kafka broker, run as in production. The tests' broker trades speed for a quick start.

use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::data::scratch;
use crate::measure::MeasuredProcess;
use crate::support::process::{Process, free_ports, wait_until};
use crate::support::wire::Client;
use crate::topics;

pub const NAME: &str = "Kafka";
/// What Kafka's own start scripts pass.
const JVM: &str = "-Xmx1G -Xms1G -server -XX:+UseG1GC -XX:MaxGCPauseMillis=20 \
    -XX:InitiatingHeapOccupancyPercent=35 -XX:+ExplicitGCInvokesConcurrent -XX:MaxInlineLevel=15 \
    -Djava.awt.headless=true -Dorg.slf4j.simpleLogger.defaultLogLevel=warn";

pub fn java(class: &str) -> Command {
    let tools = std::env::var("FROSTLINE_TOOLS").expect("to be run by scripts/bench");
    let mut command = Command::new("java");
    command.args(JVM.split(' ')).arg("-cp");
    command.arg(format!("{tools}/kafka/libs/*:{tools}/kafka/tiered/*")).arg(class);
    command
}

pub struct Kafka {
    process: Process,
    pub measured: MeasuredProcess,
    pub port: u16,
    dir: TempDir,
}

impl Kafka {
    /// `settings` holds broker properties that override the defaults.
    pub fn start(settings: &str) -> Self {
        let dir = scratch();
        let port = free_ports(2);
        // The default socket buffers of 100 KiB would hold it back; -1 leaves them to the kernel.
        let config = format!(
            "process.roles=broker,controller\nnode.id=1\n\
             controller.quorum.voters=1@127.0.0.1:{controller}\n\
             listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller}\n\
             controller.listener.names=CONTROLLER\nlog.dirs={}\nauto.create.topics.enable=false\n\
             socket.send.buffer.bytes=-1\nsocket.receive.buffer.bytes=-1\n\
             offsets.topic.replication.factor=1\n\
             log.initial.task.delay.ms=100\nlog.segment.delete.delay.ms=100\n{settings}\n",
            dir.path().join("logs").display(),
            controller = port + 1,
        );
        let file = dir.path().join("server.properties");
        std::fs::write(&file, config).expect("room on the disk");
        let mut format = crate::support::kafka::java("kafka.tools.StorageTool");
        Process::spawn(format.args(["format", "-t", "ZnJvc3RsaW5lLWJlbmNoIQ", "-c"]).arg(file))
            .finish();
        Self::launch(dir, port)
    }

    fn launch(dir: TempDir, port: u16) -> Self {
        let mut command = java("kafka.Kafka");
        command.arg(dir.path().join("server.properties"));
        let (mut process, measured) = MeasuredProcess::start(NAME, || Process::spawn(&mut command));
        process.wait_while_alive("the broker to listen", |_| {
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        wait_until("the broker to join", || !Client::new(port).metadata(None).brokers.is_empty());
        Self { process, measured, port, dir }
    }

    pub fn restart(self) -> Self {
        self.restart_after(|_| {})
    }

    /// Runs `work` on the log dir while the broker is stopped.
    pub fn restart_after(mut self, work: impl FnOnce(&Path)) -> Self {
        self.process.terminate();
        work(&self.log_dir());
        Self::launch(self.dir, self.port)
    }

    /// Stops the broker, and returns a directory whose `logs` is its log dir.
    pub fn stop(mut self) -> TempDir {
        self.process.terminate();
        self.dir
    }

    pub fn log_dir(&self) -> PathBuf {
        self.dir.path().join("logs")
    }

    /// Shows the broker's log if it ends or the wait fails.
    pub fn wait_until(&mut self, what: &str, mut condition: impl FnMut(&Path) -> bool) {
        let log_dir = self.log_dir();
        self.process.wait_while_alive(what, |_| condition(&log_dir));
    }

    /// Returns once the files are gone, so that the next run does not pay for that.
    pub fn delete(&mut self, topic: &str) {
        topics::delete(self.port, topic);
        self.wait_until("the topic's files to go", |log_dir| {
            let mut entries = std::fs::read_dir(log_dir).expect("the log dir").flatten();
            !entries.any(|entry| entry.file_name().to_string_lossy().starts_with(topic))
        });
    }
}
