//! The source that reads a broker's log dir. For each partition it keeps a `Replica`, which pins
//! files against deletion and publishes which records are committed and where they are.

pub mod check;
pub mod checkpoint;
mod gauges;
pub mod high_watermark;
mod pin_limit;
pub mod pins;
pub mod replica;
pub mod scanner;
mod watch;
