//! Finds the log dirs that the settings name, waits for those that are missing, and runs a scanner
//! for each. A sidecar may start before its broker has created them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::scanner::Scanner;
use crate::base::{Disk, Error, ErrorKind, IfPresent, IoContext, Result, blocking, resolve_path};
use crate::format::names;
use crate::offload::{OffloadContext, Settings};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// At the start of an entry of `pin_dirs`, this stands for the directory that holds the log dir.
pub const PARENT: &str = "{parent}";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FoundLogDir {
    pub path: PathBuf,
    pub pin_dir: PathBuf,
}

fn is_glob(entry: &Path) -> bool {
    entry.as_os_str().as_encoded_bytes().iter().any(|byte| b"*?[".contains(byte))
}

fn bad_glob(entry: &Path, cause: glob::PatternError) -> Error {
    Error::usage(format_args!("the log dir {} is not a valid glob: {}", entry.display(), cause.msg))
}

impl Settings {
    /// The log dirs that entry `number` of `log_dirs` names now. Fails with `Missing` if it names
    /// none. A glob finds only the directories that Kafka has formatted, so it passes over others.
    pub fn find_log_dirs(&self, disk: &dyn Disk, number: usize) -> Result<Vec<FoundLogDir>> {
        let entry = &self.log_dirs[number];
        let listed = disk.list(entry).doing("list the log dir", entry);
        let paths =
            match is_glob(entry) && listed.as_ref().map_err(Error::clone).if_present()?.is_none() {
                true => expand(entry)?,
                false => listed.map(|_| vec![entry.clone()])?,
            };
        paths.iter().map(|path| self.place_pins(number, resolve_path(path))).collect()
    }

    /// The pin directory is named after the log dir's path, so that reordering `log_dirs` mixes up
    /// no pins.
    fn place_pins(&self, number: usize, path: PathBuf) -> Result<FoundLogDir> {
        let pins = self.pin_dirs.get(number).cloned().unwrap_or(self.data_dir.join("pins"));
        let pins = match pins.strip_prefix(PARENT) {
            Ok(rest) => resolve_path(&path.parent().unwrap_or(&path).join(rest)),
            Err(_) => pins,
        };
        check_outside(&pins, &path).and(check_outside(&self.data_dir, &path))?;
        let fingerprint = crc_fast::crc64_nvme(path.as_os_str().as_encoded_bytes());
        Ok(FoundLogDir { path, pin_dir: pins.join(format!("{fingerprint:016x}")) })
    }
}

fn expand(entry: &Path) -> Result<Vec<PathBuf>> {
    let matches = glob::glob(&entry.to_string_lossy()).map_err(|cause| bad_glob(entry, cause))?;
    // A directory that cannot be entered, such as lost+found, is no log dir of this user's broker.
    let found =
        Vec::from_iter(matches.flatten().filter(|dir| dir.join(names::META_PROPERTIES).is_file()));
    if found.is_empty() {
        let message =
            format_args!("no directory with a meta.properties matches {}", entry.display());
        return Err(Error::new(ErrorKind::Missing, message));
    }
    Ok(found)
}

/// Fails if a directory of Frostline's own lies inside a log dir that `entry` names, or may come to.
pub fn check_outside(own: &Path, entry: &Path) -> Result<()> {
    let mut log_dir = own.starts_with(entry).then_some(entry);
    if log_dir.is_none() && is_glob(entry) && !entry.exists() {
        let pattern =
            glob::Pattern::new(&entry.to_string_lossy()).map_err(|cause| bad_glob(entry, cause))?;
        let options = glob::MatchOptions { require_literal_separator: true, ..Default::default() };
        log_dir = own.ancestors().skip(1).find(|dir| pattern.matches_path_with(dir, options));
    }
    log_dir.map_or(Ok(()), |log_dir| {
        Err(Error::usage(format_args!(
            "{} lies inside the log dir {}, where a foreign directory stops the broker from \
             starting; put it beside the log dir",
            own.display(),
            log_dir.display()
        )))
    })
}

struct Discovery {
    context: Arc<OffloadContext>,
    /// The entries of `log_dirs` that are globs, or still missing.
    open_entries: BTreeSet<usize>,
    followed: BTreeSet<PathBuf>,
}

impl Discovery {
    /// Opens the log dirs that have appeared. With `once`, a missing one is an error.
    fn open_new(&mut self) -> Result<Vec<Scanner>> {
        let OffloadContext { settings, disk, .. } = &*self.context;
        let mut scanners = Vec::new();
        for number in self.open_entries.clone() {
            let key = format!("log dir {number}");
            let found = match settings.find_log_dirs(&**disk, number) {
                Err(error) if error.kind() == ErrorKind::Missing && !settings.once => {
                    let warning = format!("{error}; waiting for the broker to create it");
                    if self.context.set_warning(key, Some(&warning)) {
                        tracing::warn!("{warning}");
                    }
                    continue;
                }
                found => found?,
            };
            self.context.set_warning(key, None::<Error>);
            if !is_glob(&settings.log_dirs[number]) {
                self.open_entries.remove(&number);
            }
            for found in found.into_iter().filter(|it| self.followed.insert(it.path.clone())) {
                tracing::debug!(log_dir = %found.path.display(), "found a log dir");
                scanners.push(Scanner::open(self.context.clone(), found)?);
            }
        }
        Ok(scanners)
    }
}

/// Runs until `stop`, or with `once` until every log dir is archived.
pub async fn run(context: Arc<OffloadContext>, stop: CancellationToken) -> Result<()> {
    let once = context.settings.once;
    let open_entries = (0..context.settings.log_dirs.len()).collect();
    let mut discovery = Discovery { context, open_entries, followed: BTreeSet::new() };
    let mut scanners = JoinSet::new();
    while !stop.is_cancelled() {
        for scanner in blocking(|| discovery.open_new())? {
            scanners.spawn(scanner.run(stop.clone()));
        }
        if once || discovery.open_entries.is_empty() {
            break;
        }
        tokio::select! {
            biased;
            Some(ended) = scanners.join_next() => ended??,
            _ = stop.run_until_cancelled(sleep(LOOK_INTERVAL)) => {}
        }
    }
    while let Some(ended) = scanners.join_next().await {
        ended??;
    }
    Ok(())
}
