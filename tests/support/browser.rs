//! Headless Chromium.

use std::path::Path;
use std::process::Command;

use super::process::Process;

fn chromium(profile: &Path, action: &str, url: &str) -> String {
    let mut command = Command::new("chromium");
    command.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-sync",
    ]);
    command.args([
        "--disable-background-networking",
        "--disable-component-update",
        "--window-size=1100,560",
    ]);
    command.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    // It refuses to start as root otherwise.
    command.args(rustix::process::getuid().is_root().then_some("--no-sandbox"));
    Process::spawn(
        command.arg(format!("--user-data-dir={}", profile.display())).args([action, url]),
    )
    .finish()
}

/// The document as the browser has built it.
pub fn dom(url: &str) -> String {
    chromium(tempfile::tempdir().unwrap().path(), "--dump-dom", url)
}

pub fn screenshot(url: &str, file: &Path) {
    chromium(tempfile::tempdir().unwrap().path(), &format!("--screenshot={}", file.display()), url);
}
