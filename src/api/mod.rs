//! The library's public API, for programs that embed the reader or the sidecar. Both take the
//! config file that the commands take, and need tokio's multi-threaded runtime.

mod offloader;
mod reader;

use std::path::Path;

pub use offloader::{
    OffloadMonitor, OffloadStatus, OffloadSummary, Offloader, PartitionStatus, UpTo,
};
pub use reader::{Reader, Records};

use crate::base::Result;
use crate::config;

/// The contents of a config file. Credentials come from the environment.
#[derive(Debug)]
pub struct Config(config::Config);

impl Config {
    /// Reads a TOML file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        config::Config::load(path.as_ref()).map(Self)
    }

    /// Parses a config file's text.
    pub fn parse(text: &str) -> Result<Self> {
        config::Config::parse(text).map(Self)
    }
}
