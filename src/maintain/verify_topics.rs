//! Verifies whole topics: their `topic.json`, and then each partition.

use serde::Serialize;

use super::verify::{Finding, Report, verify};
use crate::archive::{Archive, PARALLEL_TOPIC_READS, Topic, for_each_topic};
use crate::base::{Error, ErrorKind, Result, TopicName};
use crate::format::PartitionIndex;

#[derive(Serialize)]
pub struct Verified {
    pub topic: String,
    /// `None` for a finding about the whole topic.
    pub partition: Option<PartitionIndex>,
    #[serde(flatten)]
    pub report: Report,
}

/// For one topic or for all. `progress` is told how many partitions are done, of how many.
pub async fn verify_topics(
    archive: &Archive,
    public_name: Option<&str>,
    deep: bool,
    progress: impl Fn(u64, u64),
) -> Result<Vec<Verified>> {
    let (topics, mut rows) = match public_name {
        Some(_) => (archive.choose_topics(public_name).await?.found, Vec::new()),
        None => verify_topic_files(archive).await?,
    };
    let total = topics.iter().flat_map(Topic::archived_ids).count() as u64;
    let mut done = 0;
    for topic in &topics {
        for id in topic.archived_ids() {
            progress(done, total);
            let partition = Some(id.index);
            let report = verify(&archive.partition(id), deep).await.or_else(unreadable)?;
            rows.push(Verified { topic: topic.public_name(), partition, report });
            done += 1;
        }
    }
    Ok(rows)
}

fn damage(message: impl ToString) -> Report {
    let findings = vec![Finding::Damage { offsets: None, message: message.to_string() }];
    Report { findings, ..Report::default() }
}

/// An outage ends the run. Anything else concerns one file, and the rest is still checked.
fn unreadable(error: Error) -> Result<Report> {
    if error.kind() == ErrorKind::Unavailable { Err(error) } else { Ok(damage(error)) }
}

/// Returns the topics that can be read, and a row for each `topic.json` that has a fault.
async fn verify_topic_files(archive: &Archive) -> Result<(Vec<Topic>, Vec<Verified>)> {
    archive.require().await?;
    let names = archive.topic_names().await?;
    let mut topics = Vec::new();
    let mut rows = Vec::new();
    for (name, result) in
        for_each_topic(names, PARALLEL_TOPIC_READS, |name| verify_topic_file(archive, name)).await
    {
        let (found, fault) = match result {
            Ok(verified) => verified,
            Err(error) => (Vec::new(), Some(unreadable(error)?)),
        };
        topics.extend(found);
        rows.extend(fault.map(|report| Verified {
            topic: name.to_string(),
            partition: None,
            report,
        }));
    }
    Ok((topics, rows))
}

async fn verify_topic_file(
    archive: &Archive,
    name: TopicName,
) -> Result<(Vec<Topic>, Option<Report>)> {
    let place = archive.store.url_of(name.as_str());
    if archive.topics_named(&name).await?.is_empty() {
        let fault = archive.has_traces(&name).await?.then(|| {
            damage(format_args!(
                "{place} has no topic.json, so none of it can be read; run `frostline repair`"
            ))
        });
        return Ok((Vec::new(), fault));
    }
    let found = archive.checked_topics(&name).await?;
    let fault = archive.unlisted_topic_ids(&name, &found).await?.first().map(|id| {
        damage(format_args!(
            "{place}/topic.json does not list {id}, which has records; run `frostline repair`"
        ))
    });
    Ok((found, fault))
}
