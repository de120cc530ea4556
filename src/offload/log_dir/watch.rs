//! File events, as hints about which partitions to refresh. A lost event only delays that until the
//! next rescan.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use notify::{Config, Event, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;

use crate::base::{TopicName, lock};
use crate::format::{PartitionIndex, names};

const MAX_HINTS: usize = 16_384;

/// What has changed since the last `Watch::take`.
#[derive(Default)]
pub struct Hints {
    pub partitions: BTreeSet<(TopicName, PartitionIndex)>,
    /// Events were lost, so every partition must be checked.
    pub everything: bool,
}

#[derive(Default)]
pub struct Watch {
    log_dir: PathBuf,
    watcher: Option<RecommendedWatcher>,
    hints: Arc<Mutex<Hints>>,
    /// Notified on each event.
    pub wake: Arc<Notify>,
}

impl Watch {
    pub fn start(log_dir: &Path) -> Self {
        let mut watch = Self { log_dir: log_dir.to_owned(), ..Self::default() };
        let root = log_dir.to_owned();
        let hints = watch.hints.clone();
        let wake = watch.wake.clone();
        let handle = move |event: notify::Result<Event>| {
            record_event(&mut lock(&hints), &root, event.ok());
            wake.notify_one();
        };
        // Appends are filtered out in the kernel. An event for each would slow the broker down.
        let kinds = EventKindMask::CREATE | EventKindMask::REMOVE | EventKindMask::MODIFY_NAME;
        match RecommendedWatcher::new(handle, Config::default().with_event_kinds(kinds)) {
            Ok(watcher) => watch.watcher = Some(watcher),
            Err(cause) => warn(&cause),
        }
        watch.renew();
        watch
    }

    fn renew(&mut self) {
        let Some(watcher) = &mut self.watcher else { return };
        if let Err(cause) = watcher.watch(&self.log_dir, RecursiveMode::Recursive) {
            warn(&cause);
        }
    }

    pub fn take(&mut self) -> Hints {
        let hints = std::mem::take(&mut *lock(&self.hints));
        if hints.everything {
            // A directory created while events were being lost is not watched yet.
            self.renew();
        }
        hints
    }
}

fn record_event(hints: &mut Hints, log_dir: &Path, event: Option<Event>) {
    match event {
        Some(event) if !event.need_rescan() && hints.partitions.len() < MAX_HINTS => {
            let partition = |path: &PathBuf| {
                names::parse_partition_dir(
                    path.strip_prefix(log_dir).ok()?.iter().next()?.to_str()?,
                )
            };
            hints.partitions.extend(event.paths.iter().filter_map(partition));
        }
        _ => hints.everything = true,
    }
}

fn warn(cause: &notify::Error) {
    tracing::warn!(
        %cause,
        "cannot watch for file events, so some changes wait for the next rescan; check \
         fs.inotify.max_user_watches and fs.inotify.max_user_instances",
    );
}
