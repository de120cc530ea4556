//! The last checks of a leader, and the DeleteRecords that follows them.
//!
//! DeleteRecords names a topic only by its name, and carries no leader epoch. It would hit other
//! records if, after the checks, the topic were created again or its log replaced, and this same
//! broker led the new log and had committed as many offsets as the request names. So the checks use
//! the request's own connection, the request is never repeated, and it is dropped if it cannot be
//! sent at once. A check afterwards reports any change that it may still have met.

use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use super::broker_logs::{BrokerLog, topic_names};
use super::plan::first_divergence;
use super::{ClusterMaintainer, Hold};
use crate::base::{Error, Result};
use crate::client::{ClusterDescription, EpochEnd, NodeId, Session, TopicPartition};
use crate::format::{Offset, describe_offsets};

/// The longest time from the start of the last check to sending the request.
const MAX_CHECK_AGE: Duration = Duration::from_secs(2);

/// Offsets of one partition that the bucket is proved to hold.
pub struct Deletion {
    pub partition: TopicPartition,
    /// The log as the survey found it.
    pub log: BrokerLog,
    pub offsets: Range<Offset>,
    pub expected_epochs: Vec<EpochEnd>,
}

/// `Ok(None)` for a deletion that was made, or has passed every check so far.
pub type Verdict = Result<Option<Hold>>;

impl Deletion {
    fn is_same_topic(&self, cluster_id: &str, now: &ClusterDescription) -> bool {
        now.id == cluster_id
            && now.topic(&self.partition.0).and_then(|topic| topic.id) == Some(self.log.topic_id)
    }

    /// Fails if another log may have taken the partition's name by the time of `after`.
    fn check_afterwards(&self, cluster_id: &str, after: &ClusterDescription) -> Verdict {
        let is_recreated =
            after.topic(&self.partition.0).is_some() && !self.is_same_topic(cluster_id, after);
        // A broker's log is replaced only while another leads, so it takes two elections.
        let elections = after
            .leader(&self.partition)
            .map(|it| it.epoch.0.saturating_sub(self.log.leader.epoch.0));
        let cause = match elections {
            _ if is_recreated => "the topic was created again",
            Some(2..) => "the partition had several elections",
            _ => return Ok(None),
        };
        Err(Error::refused(format_args!(
            "{cause} just as {} were evicted, so the request may have hit new records; run \
             `frostline verify`, and check that the archive has every offset below {}",
            describe_offsets(&self.offsets),
            self.offsets.end
        )))
    }
}

impl ClusterMaintainer {
    /// Evicts from the partitions that `node` leads. `deletions` are in order. Returns a verdict for
    /// each.
    pub(super) async fn delete(
        &self,
        cluster_id: &str,
        node: NodeId,
        deletions: &[Deletion],
    ) -> Vec<Verdict> {
        let mut verdicts = vec![Ok(None); deletions.len()];
        if let Err(error) = self.check_and_delete(cluster_id, node, deletions, &mut verdicts).await
        {
            passing(deletions, &mut verdicts)
                .for_each(|(_, verdict)| *verdict = Err(error.clone()));
        }
        verdicts
    }

    async fn check_and_delete(
        &self,
        cluster_id: &str,
        node: NodeId,
        deletions: &[Deletion],
        verdicts: &mut [Verdict],
    ) -> Result<()> {
        let topics = topic_names(deletions.iter().map(|it| &it.partition));
        let configs = self.client.topic_configs(Some(node), &topics).await?;
        for (deletion, verdict) in passing(deletions, verdicts) {
            let configs = configs[&deletion.partition.0].as_ref().map_err(Error::clone);
            *verdict = configs.map(|it| it.cleanup.compacts.then_some(Hold::Compacted));
        }
        let mut session = self.client.session(Some(node)).await?;
        check_epochs(&mut session, deletions, verdicts).await?;

        // This comes last, because it also shows that the answers above were about the same log.
        let deadline = Instant::now() + MAX_CHECK_AGE;
        let before = session.describe(&topics).await?;
        for (deletion, verdict) in passing(deletions, verdicts) {
            if !deletion.is_same_topic(cluster_id, &before)
                || before.leader(&deletion.partition) != Some(deletion.log.leader)
            {
                *verdict = Err(Error::unavailable("its topic or its leader has just changed"));
            }
        }
        let asked = Vec::from_iter(
            passing(deletions, verdicts).map(|(it, _)| (&it.partition, it.offsets.end)),
        );
        if !asked.is_empty() && !self.settings.dry_run {
            let answers = session.delete_records(deadline, &asked).await?;
            for ((_, verdict), answer) in passing(deletions, verdicts).zip(answers) {
                *verdict = answer.map(|()| None);
            }
            let after = session.describe(&topics).await?;
            for (deletion, verdict) in passing(deletions, verdicts) {
                *verdict = deletion.check_afterwards(cluster_id, &after);
            }
        }
        self.client.release(Some(node), session);
        Ok(())
    }
}

/// The deletions that nothing has stopped so far, each with its verdict.
fn passing<'a, 'b>(
    deletions: &'a [Deletion],
    verdicts: &'b mut [Verdict],
) -> impl Iterator<Item = (&'a Deletion, &'b mut Verdict)> {
    deletions.iter().zip(verdicts).filter(|(_, verdict)| matches!(verdict, Ok(None)))
}

/// Compares the leader's epoch history with the archive's.
async fn check_epochs(
    session: &mut Session,
    deletions: &[Deletion],
    verdicts: &mut [Verdict],
) -> Result<()> {
    let queries = passing(deletions, verdicts).flat_map(|(deletion, _)| {
        let epochs = deletion.expected_epochs.iter();
        epochs.map(|it| (&deletion.partition, deletion.log.leader.epoch, it.epoch))
    });
    let queries = Vec::from_iter(queries);
    let mut answers = session.epoch_ends(&queries).await?.into_iter();
    for (Deletion { expected_epochs, .. }, verdict) in passing(deletions, verdicts) {
        let found = Vec::from_iter(answers.by_ref().take(expected_epochs.len()));
        *verdict =
            found.into_iter().collect::<Result<Vec<_>>>().map(|found| match found.is_empty() {
                true => Some(Hold::NoEpochs),
                false => first_divergence(expected_epochs, &found).map(Hold::Diverged),
            });
    }
    Ok(())
}
