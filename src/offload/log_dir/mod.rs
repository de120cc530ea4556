//! The source that reads a broker's log dir. For each partition it keeps a `LocalReplica`, which pins
//! files against deletion and publishes which records are committed and where they are.

pub mod check;
pub mod checkpoint;
pub mod discovery;
mod high_watermark;
mod pin_limit;
mod pins;
mod replica;
mod scanner;
mod watch;
