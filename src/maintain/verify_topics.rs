//! Verifies whole topics: their `topic.json`, and then each partition.

use serde::Serialize;

use super::verify::{Finding, VerifyReport, verify};
use crate::archive::{Archive, PARALLEL_TOPIC_READS, Topic, for_each_topic};
use crate::base::{Error, ErrorKind, Result, TopicName};
use crate::format::PartitionIndex;

/// One row of `frostline verify`: the result for a partition or for a `topic.json`.
#[derive(Serialize)]
pub struct VerifyRow {
    pub topic: String,
    /// `None` for a finding about the whole topic.
    pub partition: Option<PartitionIndex>,
    #[serde(flatten)]
    pub report: VerifyReport,
}

/// Verifies the topic `public_name`, or every topic. `progress` is called with the number of
/// partitions done and the total.
pub async fn verify_topics(
    archive: &Archive,
    public_name: Option<&str>,
    deep: bool,
    progress: impl Fn(u64, u64),
) -> Result<Vec<VerifyRow>> {
    archive.require().await?;
    let faulty_key_files = archive.check_data_keys().await?;
    let (topics, mut rows) = match public_name {
        Some(_) => (archive.choose_topics(public_name).await?.found, Vec::new()),
        None => verify_topic_files(archive).await?,
    };
    rows.extend(faulty_key_files.into_iter().map(|error| VerifyRow {
        topic: "the archive".to_owned(),
        partition: None,
        report: damage_report(error),
    }));
    let total = topics.iter().flat_map(Topic::archived_ids).count() as u64;
    let mut done = 0;
    for topic in &topics {
        for id in topic.archived_ids() {
            progress(done, total);
            let partition = Some(id.index);
            let report =
                verify(&archive.partition(id), deep).await.or_else(report_unless_outage)?;
            rows.push(VerifyRow { topic: topic.public_name(), partition, report });
            done += 1;
        }
    }
    Ok(rows)
}

fn damage_report(message: impl ToString) -> VerifyReport {
    let findings = vec![Finding::Damage { offsets: None, message: message.to_string() }];
    VerifyReport { findings, ..VerifyReport::default() }
}

/// An outage ends the run. Any other error concerns one file, so it becomes a finding.
fn report_unless_outage(error: Error) -> Result<VerifyReport> {
    if error.kind() == ErrorKind::Unavailable { Err(error) } else { Ok(damage_report(error)) }
}

/// Returns the topics that can be read, and a row for each `topic.json` that has a fault.
async fn verify_topic_files(archive: &Archive) -> Result<(Vec<Topic>, Vec<VerifyRow>)> {
    let names = archive.topic_names().await?;
    let mut topics = Vec::new();
    let mut rows = Vec::new();
    for (name, result) in
        for_each_topic(names, PARALLEL_TOPIC_READS, |name| verify_topic_file(archive, name)).await
    {
        let (found, fault) = match result {
            Ok(verified) => verified,
            Err(error) => (Vec::new(), Some(report_unless_outage(error)?)),
        };
        topics.extend(found);
        rows.extend(fault.map(|report| VerifyRow {
            topic: name.to_string(),
            partition: None,
            report,
        }));
    }
    Ok((topics, rows))
}

/// Returns the topics that the `topic.json` lists, and a report if the file has a fault.
async fn verify_topic_file(
    archive: &Archive,
    name: TopicName,
) -> Result<(Vec<Topic>, Option<VerifyReport>)> {
    let url = archive.store.url_of(name.as_str());
    if archive.topics_named(&name).await?.is_empty() {
        let fault = archive.topic_file_was_written(&name).await?.then(|| {
            damage_report(format_args!(
                "{url} has no topic.json, so none of it can be read; run `frostline repair`"
            ))
        });
        return Ok((Vec::new(), fault));
    }
    let found = archive.checked_topics(&name).await?;
    let fault = archive.unlisted_topic_ids(&name, &found).await?.first().map(|id| {
        damage_report(format_args!(
            "{url}/topic.json does not list {id}, which has records; run `frostline repair`"
        ))
    });
    Ok((found, fault))
}
