//! Looks for secrets and records that every user of this machine can read.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::{Report, Verdict};
use crate::config::Config;
use crate::store::StoreUrl;

/// Whether `path` grants any of the permission `bits` to other users.
fn is_public(path: &Path, bits: u32) -> bool {
    path.metadata().is_ok_and(|found| found.mode() & bits != 0)
}

pub fn check(config: &Config, report: &mut Report) {
    let master_keys = config.shred.iter().flat_map(|shred| {
        std::iter::once(&shred.master_key_file).chain(&shred.previous_master_key_files)
    });
    let master_keys = master_keys.chain(config.encryption.iter().flat_map(|encryption| {
        std::iter::once(&encryption.master_key_file).chain(&encryption.previous_master_key_files)
    }));
    let passwords = config.serve.users.iter().filter_map(|user| user.password_file.as_ref());
    let login = config.cluster.iter().flat_map(|cluster| {
        let sasl = cluster
            .sasl
            .iter()
            .flat_map(|it| [&it.password_file, &it.client_secret_file, &it.token_file]);
        sasl.chain(cluster.tls.iter().map(|tls| &tls.key_file)).flatten()
    });
    let issuer_key = config.serve.client_certificates.iter().flat_map(|it| &it.issuer_key_file);
    let others = config.serve.tls.iter().map(|tls| &tls.key_file).chain(passwords).chain(login);
    let files = master_keys
        .chain(issuer_key)
        .map(|it| (it, Verdict::Fail))
        .chain(others.map(|it| (it, Verdict::Warn)));
    for (path, verdict) in files.filter(|(path, _)| is_public(path, 0o006)) {
        let message =
            format_args!("every user can read or change {}; run chmod o= on it", path.display());
        report.add("secrets", verdict, message);
    }
    for url in config.store.iter().chain(config.shred.iter().map(|shred| &shred.key_store)) {
        let StoreUrl::File(root) = url else { continue };
        let mut entries = root.read_dir().into_iter().flatten().flatten();
        if is_public(root, 0o001) && entries.any(|entry| is_public(&entry.path(), 0o005)) {
            let message =
                format_args!("every user can read files in {}; run chmod o= on it", root.display());
            report.add("secrets", Verdict::Warn, message);
        }
    }
}
