//! Tries each kind of request on the store and the key store.

use super::{Report, Verdict};
use crate::app::erase::check_sealed_under;
use crate::app::{open_archive, open_keys};
use crate::archive::{Archive, Topic, Topics};
use crate::base::words::count;
use crate::base::{Error, ErrorKind, IfPresent, Position, Result};
use crate::config::Config;
use crate::embedded;
use crate::shred::{KeyStore, ShredChoice};
use crate::store::{Condition, Part, Store};

/// Returns the topics that the archive holds.
pub async fn check(config: &Config, report: &mut Report) -> Result<Vec<Topic>> {
    let serves = config.serve.listen.is_some() || !config.serve.upstream.is_empty();
    let only_reads = serves && !config.offloads() && config.maintain.is_none();
    let if_denied = if only_reads { Verdict::Warn } else { Verdict::Fail };
    let archive = match open_archive(config, 0) {
        Err(error) if error.kind() != ErrorKind::Usage => {
            report.add("store", Verdict::Fail, error);
            return Ok(Vec::new());
        }
        other => other?,
    };
    let store = &archive.store;
    let key = format!("=probe-{}", archive.system.token());
    let mut topics = Topics::default();
    let read = async {
        // Only a sidecar or the embedded log starts an archive.
        let needs_archive = !config.offloads() && !config.serve.upstream.is_empty();
        if !archive.exists().await? && !needs_archive {
            return Ok(format!("{} can be read, and holds no archive yet", store.url_of("")));
        }
        archive.require_seen()?;
        topics = archive.topics().await?;
        let names =
            topics.found.iter().filter(|topic| topic.current).count() + topics.unreadable.len();
        Ok(format!("{} holds an archive of {}", store.url_of(""), count(names as u64, "topic")))
    };
    if !report.add_result("store", Verdict::Fail, read.await) {
        return Ok(Vec::new());
    }
    check_encryption(&archive, report).await;
    let settings = config.embedded();
    if let Some(verdict) = embedded::check_prefix(&archive, &settings.dir).await.transpose() {
        report.add_result(
            "embedded log",
            Verdict::Fail,
            verdict.map(|()| "its data directory may own this prefix"),
        );
    }
    if only_reads && archive.require_seen().is_err() {
        report.add(
            "store",
            Verdict::Warn,
            "`frostline serve` will exit until a sidecar has started here",
        );
    }
    let Topics { found: topics, unreadable } = topics;
    unreadable.iter().for_each(|(_, error)| report.add("topics", Verdict::Fail, error));
    if report.add_result(
        "conditional writes",
        if_denied,
        archive
            .probe()
            .await
            .map(|()| "the store takes writes, and honours their conditions")
            .map_err(|error| match config.serve.upstream.is_empty() {
                true => error,
                false => {
                    error.remedy("DeleteRecords through the proxy needs this, to trim the archive")
                }
            }),
    ) {
        report.add_result(
            "multipart uploads",
            if_denied,
            try_multipart_upload(store, &key)
                .await
                .map(|()| "one was begun, given a part and aborted"),
        );
        let delete = async {
            store.put(&key, Vec::new(), Condition::Always).await.and(store.delete(&key).await)
        };
        let needed = if config.maintain.is_some() { Verdict::Fail } else { Verdict::Warn };
        report.add_result(
            "deletes",
            needed,
            delete
                .await
                .map(|()| "the store allows them")
                .map_err(|error| error.remedy("only `maintain` needs this")),
        );
    }
    if let Some(keys) = open_keys(config).transpose() {
        match keys {
            Ok(keys)
                if report.add_result(
                    "key store",
                    Verdict::Fail,
                    check_key_store(&keys, &topics).await,
                ) =>
            {
                report.add_result(
                    "key store writes",
                    if_denied,
                    keys.probe().await.map(|()| "it honours conditions, and keeps no old versions"),
                );
                let soft_delete = keys.check_soft_delete().await;
                report.add_result(
                    "soft delete",
                    Verdict::Fail,
                    soft_delete.map(|()| "the key store shows none"),
                );
            }
            Ok(_) => {}
            Err(error) => report.add("key store", Verdict::Fail, error),
        }
    }
    check_shredding(config, &topics, report).map(|()| topics)
}

async fn check_encryption(archive: &Archive, report: &mut Report) {
    let check = async {
        if let Some(fault) = archive.check_data_keys().await?.pop() {
            return Err(fault);
        }
        Ok(match archive.is_encrypted().await? {
            true => Some("the master key opens the archive's data keys"),
            false => archive
                .master_keys
                .as_ref()
                .map(|_| "it begins when a sidecar starts with this config"),
        })
    };
    if let Some(verdict) = check.await.transpose() {
        report.add_result("encryption", Verdict::Fail, verdict);
    }
}

async fn try_multipart_upload(store: &Store, key: &str) -> Result<()> {
    let upload = store.begin_upload(key).await?;
    let sent = store
        .put_part(&upload, Part { index: 0, position: Position(0), data: vec!["probe".into()] })
        .await;
    sent.and(store.abort_upload(&upload).await.if_present()).map(drop)
}

async fn check_key_store(keys: &KeyStore, topics: &[Topic]) -> Result<String> {
    let id = keys.id().await?;
    check_sealed_under(keys, id.as_ref(), topics)?;
    Ok(format!(
        "{} {}",
        keys.url(),
        if id.is_some() { "opens with the master key" } else { "is not set up yet" }
    ))
}

/// Reports each topic whose archive was begun with another `shred_by` than the config's. A sidecar
/// would refuse such a topic.
fn check_shredding(config: &Config, topics: &[Topic], report: &mut Report) -> Result<()> {
    if !config.offloads() {
        return Ok(());
    }
    let rules = config.shredding()?;
    let chosen = config.offload()?.topics;
    let has_fixed_shredding =
        |topic: &&Topic| topic.current && !topic.awaits_subject && chosen.chooses(&topic.name);
    for topic in topics.iter().filter(has_fixed_shredding) {
        // `disks::check` reports this error, of a rule that hides a later rule.
        let Ok(choice) = ShredChoice::of(&topic.name, &rules) else { continue };
        let recorded = topic.shredding.as_ref().map(|recorded| recorded.by.clone());
        if recorded != choice.rule().map(|rule| rule.by.to_string()) {
            let wanted =
                recorded.map_or("no shred_by".to_owned(), |by| format!("shred_by = {by:?}"));
            let error = Error::refused(format_args!(
                "its archive was begun with {wanted}; give it the same"
            ));
            report.add("shredding", Verdict::Fail, error.at(&topic.name));
        }
    }
    Ok(())
}
