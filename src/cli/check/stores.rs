//! Tries each kind of request on the store and the key store.

use super::{Report, Verdict};
use crate::archive::Archive;
use crate::archive::store::{Condition, Part, Store};
use crate::cli::{count, open_archive, open_keys};
use crate::config::Config;
use crate::error::{Error, ErrorKind, IfPresent, Result};
use crate::format::Position;
use crate::shred::Keys;

pub async fn check(config: &Config, report: &mut Report) -> Result<()> {
    let serves = config.serve.listen.is_some() || !config.serve.upstream.is_empty();
    let only_reads = serves && config.offload.log_dirs.is_empty() && config.maintain.is_none();
    let if_denied = if only_reads { Verdict::Warn } else { Verdict::Fail };
    let archive = match open_archive(config, 0) {
        Err(error) if error.kind() != ErrorKind::Usage => {
            report.note("store", Verdict::Fail, error);
            return Ok(());
        }
        other => other?,
    };
    let (store, key) = (&archive.store, format!("=probe-{}", archive.ambient.token()));
    let read = async {
        Ok(match (archive.exists().await?, archive.topic_names().await?.len()) {
            (true, topics) => format!(
                "{} holds an archive of {}",
                store.url_of(""),
                count(topics as u64, "topic")
            ),
            (false, _) => format!("{} can be read, and holds no archive yet", store.url_of("")),
        })
    };
    if !report.judge("store", Verdict::Fail, read.await) {
        return Ok(());
    }
    if report.judge(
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
        report.judge(
            "multipart uploads",
            if_denied,
            upload(store, &key).await.map(|()| "one was begun, given a part and aborted"),
        );
        let delete = async {
            store.put(&key, Vec::new(), Condition::Always).await.and(store.delete(&key).await)
        };
        let needed = if config.maintain.is_some() { Verdict::Fail } else { Verdict::Warn };
        report.judge(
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
                if report.judge("key store", Verdict::Fail, matches(&keys, &archive).await) =>
            {
                report.judge(
                    "key store writes",
                    if_denied,
                    keys.probe().await.map(|()| "it honours conditions, and keeps no old versions"),
                );
            }
            Ok(_) => {}
            Err(error) => report.note("key store", Verdict::Fail, error),
        }
    }
    shredding(config, &archive, report).await
}

async fn upload(store: &Store, key: &str) -> Result<()> {
    let upload = store.begin_upload(key).await?;
    let sent = store
        .put_part(&upload, Part { index: 0, position: Position(0), data: vec!["probe".into()] })
        .await;
    sent.and(store.abort_upload(&upload).await.if_present()).map(drop)
}

async fn matches(keys: &Keys, archive: &Archive) -> Result<String> {
    let id = keys.id().await?;
    crate::cli::shred::check_sealed_under(keys, id.as_ref(), &archive.topics().await?)?;
    Ok(format!(
        "{} {}",
        keys.url(),
        if id.is_some() { "opens with the master key" } else { "is not set up yet" }
    ))
}

/// A sidecar would refuse a topic whose archive is sealed otherwise than its config says.
async fn shredding(config: &Config, archive: &Archive, report: &mut Report) -> Result<()> {
    if config.offload.log_dirs.is_empty() {
        return Ok(());
    }
    let (rules, chosen) = (config.shredding()?, config.offload()?.topics);
    let topics = archive
        .topics()
        .await
        .inspect_err(|error| report.note("store", Verdict::Fail, error))
        .unwrap_or_default();
    for topic in topics.iter().filter(|topic| topic.current && chosen.chooses(&topic.name)) {
        let recorded = topic.shredding.as_ref().map(|recorded| recorded.by.clone());
        if recorded != rules.of(&topic.name).map(|rule| rule.by.to_string()) {
            let wanted =
                recorded.map_or("no shred_by".to_owned(), |by| format!("shred_by = {by:?}"));
            report.note(
                "shredding",
                Verdict::Fail,
                Error::refused(format_args!(
                    "its archive was begun with {wanted}; give it the same"
                ))
                .at(&topic.name),
            );
        }
    }
    Ok(())
}
