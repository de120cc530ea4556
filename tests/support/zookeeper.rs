//! ZooKeeper, and one broker under it that can be started again as another version.

use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::kafka::tools_dir;
use super::process::{Process, free_ports};

pub fn old_java(version: &str, class: &str) -> Command {
    let libs = tools_dir().join(format!("kafka-{version}"));
    assert!(libs.is_dir(), "Kafka {version} is not installed; run scripts/test --long");
    let mut command = Command::new("java");
    command.args(["-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]);
    command.args(["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp"]);
    command.arg(libs.join("*")).arg(class);
    command
}

fn start(version: &str, class: &str, config: PathBuf, port: u16) -> Process {
    let mut process = Process::spawn(old_java(version, class).arg(config));
    process.wait_while_alive("it to listen", |_| TcpStream::connect(("127.0.0.1", port)).is_ok());
    process
}

pub struct ZooKeeper {
    _process: Process,
    dir: TempDir,
    pub port: u16,
}

impl ZooKeeper {
    pub fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let port = free_ports(1);
        let config = dir.path().join("zookeeper.properties");
        let settings = format!(
            "dataDir={}/zookeeper\nclientPort={port}\nclientPortAddress=127.0.0.1\nadmin.enableServer=false",
            dir.path().display(),
        );
        std::fs::write(&config, settings).unwrap();
        let class = "org.apache.zookeeper.server.ZooKeeperServerMain";
        Self { _process: start("3.9.1", class, config, port), dir, port }
    }
}

pub struct OldKafka {
    broker: Option<Process>,
    zookeeper: ZooKeeper,
    pub port: u16,
}

impl OldKafka {
    /// Starts only ZooKeeper.
    pub fn new() -> Self {
        Self { broker: None, zookeeper: ZooKeeper::start(), port: free_ports(1) }
    }

    pub fn log_dir(&self) -> PathBuf {
        self.zookeeper.dir.path().join("broker")
    }

    pub fn restart_as(&mut self, version: &str, settings: &str) {
        self.broker.take().map(|mut broker| broker.terminate());
        let config = self.zookeeper.dir.path().join("broker.properties");
        let settings = format!(
            "broker.id=1\nlisteners=PLAINTEXT://127.0.0.1:{}\nzookeeper.connect=127.0.0.1:{}\n\
             log.dirs={}\nreplica.high.watermark.checkpoint.interval.ms=200\n{settings}",
            self.port,
            self.zookeeper.port,
            self.log_dir().display()
        );
        std::fs::write(&config, settings).unwrap();
        self.broker = Some(start(version, "kafka.Kafka", config, self.port));
    }
}
