//! Asks one leader about many partitions at once. Partitions whose high watermark has not moved cost
//! a single request between them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::ClusterContext;
use super::replica::RemoteReplica;
use super::state::Observation;
use crate::base::{Error, Result, Timestamp};
use crate::client::{EpochSearch, NodeId, OffsetQuery};
use crate::format::{LeaderEpoch, Offset};

/// A replica, and the epoch in which its leader is expected to answer.
pub type Led = (Arc<RemoteReplica>, LeaderEpoch);

/// Which partitions are asked for more than their high watermark.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Those where it has moved.
    HighWatermarks,
    /// All, since retention also moves the start of an idle log.
    LogStarts,
}

pub fn by_leader<'a>(
    replicas: impl IntoIterator<Item = &'a Arc<RemoteReplica>>,
) -> BTreeMap<NodeId, Vec<Led>> {
    let mut by_leader = BTreeMap::<_, Vec<_>>::new();
    for replica in replicas {
        let state = replica.state();
        if let Some(placement) = state.placement.as_ref().filter(|_| state.cleanup.is_some()) {
            by_leader
                .entry(placement.leader.node)
                .or_default()
                .push((replica.clone(), placement.leader.epoch));
        }
    }
    by_leader
}

/// A partition that may have changed.
struct Change<'a> {
    /// Its place in the results.
    nth: usize,
    replica: &'a RemoteReplica,
    seen: Observation,
    before: Option<Observation>,
}

struct Look<'a> {
    cluster: &'a ClusterContext,
    leader: NodeId,
    changes: Vec<Change<'a>>,
    results: Vec<Result<()>>,
}

/// Brings the states of `replicas` up to date, and returns a result for each.
pub async fn look(
    cluster: &ClusterContext,
    leader: NodeId,
    replicas: &[Led],
    depth: Depth,
) -> Vec<Result<()>> {
    let mut look =
        Look { cluster, leader, changes: Vec::new(), results: vec![Ok(()); replicas.len()] };
    let asked = async {
        look.ask_high_watermarks(replicas, depth).await?;
        look.ask_log_starts().await?;
        look.ask_epochs().await?;
        look.ask_cleanable().await?;
        look.confirm_topic_ids().await
    };
    if let Err(error) = asked.await {
        return vec![Err(error); replicas.len()];
    }
    let precision = cluster.offload.settings.max_lag / 16;
    for Change { replica, seen, .. } in look.changes {
        replica.update(|state| state.observe(seen, cluster.now(), precision));
    }
    look.results
}

fn offset_in(answer: Result<Option<(Offset, Timestamp)>>) -> Result<Offset> {
    answer?
        .map(|(offset, _)| offset)
        .ok_or_else(|| Error::unavailable("its leader gives no offset"))
}

impl<'a> Look<'a> {
    async fn ask_high_watermarks(&mut self, replicas: &'a [Led], depth: Depth) -> Result<()> {
        let asked_at = self.cluster.now();
        let queries =
            replicas.iter().map(|(it, epoch)| (&it.partition, *epoch, OffsetQuery::HighWatermark));
        let answers =
            self.cluster.client.list_offsets(self.leader, &Vec::from_iter(queries)).await?;
        for (nth, (&(ref replica, leader_epoch), answer)) in
            replicas.iter().zip(answers).enumerate()
        {
            let Ok(end) = offset_in(answer).map_err(|error| self.results[nth] = Err(error)) else {
                continue;
            };
            let state = &mut *replica.state();
            let is_same =
                |it: &Observation| it.leader_epoch == leader_epoch && it.offsets.end == end;
            if state.last_seen.as_ref().is_some_and(is_same) {
                state.note_high_watermark(end, asked_at);
                if depth == Depth::HighWatermarks {
                    continue;
                }
            }
            let before = state.last_seen.clone();
            let seen = Observation {
                leader_epoch,
                asked_at,
                offsets: Offset::ZERO..end,
                epochs: before.as_ref().map(|it| it.epochs.clone()).unwrap_or_default(),
                cleanable: before
                    .as_ref()
                    .filter(|it| it.leader_epoch == leader_epoch)
                    .and_then(|it| it.cleanable),
            };
            self.changes.push(Change { nth, replica, seen, before });
        }
        Ok(())
    }

    /// Takes the changes for which `is_asked` holds out of `changes`, for `settle` to put back.
    fn take(&mut self, is_asked: impl Fn(&Change) -> bool) -> Vec<Change<'a>> {
        self.changes.extract_if(.., |change| is_asked(change)).collect()
    }

    /// Adds each answer to its change. A change whose answer is an error goes no further.
    fn settle<T>(
        &mut self,
        asked: Vec<Change<'a>>,
        answers: impl IntoIterator<Item = Result<T>>,
        add: impl Fn(&mut Change, T),
    ) {
        for (mut change, answer) in asked.into_iter().zip(answers) {
            match answer {
                Ok(answer) => {
                    add(&mut change, answer);
                    self.changes.push(change);
                }
                Err(error) => self.results[change.nth] = Err(error),
            }
        }
    }

    async fn list_offsets(
        &self,
        asked: &[Change<'_>],
        query: impl Fn(&Change) -> OffsetQuery,
    ) -> Result<Vec<Result<Option<(Offset, Timestamp)>>>> {
        let queries = Vec::from_iter(
            asked.iter().map(|it| (&it.replica.partition, it.seen.leader_epoch, query(it))),
        );
        self.cluster.client.list_offsets(self.leader, &queries).await
    }

    async fn ask_log_starts(&mut self) -> Result<()> {
        let asked = self.take(|_| true);
        let answers = self.list_offsets(&asked, |_| OffsetQuery::LogStart).await?;
        self.settle(asked, answers.into_iter().map(offset_in), |Change { seen, .. }, start| {
            seen.offsets = start..seen.offsets.end.max(start);
        });
        Ok(())
    }

    async fn ask_epochs(&mut self) -> Result<()> {
        let asked = self.take(|it| it.seen.epochs.latest() != Some(it.seen.leader_epoch));
        let searches = Vec::from_iter(asked.iter().map(|Change { replica, seen, .. }| {
            EpochSearch::new(
                &replica.partition,
                seen.leader_epoch,
                seen.offsets.start,
                seen.epochs.clone(),
            )
        }));
        let answers = self.cluster.client.epoch_histories(self.leader, searches).await?;
        self.settle(asked, answers, |change, epochs| change.seen.epochs = epochs);
        Ok(())
    }

    /// No request shows how far the cleaner has got, so this asks how far it may have.
    async fn ask_cleanable(&mut self) -> Result<()> {
        let due = |it: &Change| {
            let before = it.replica.state().cleanable_before(it.seen.asked_at);
            before.filter(|&time| it.seen.cleanable.is_none_or(|(asked, _)| asked < time))
        };
        let asked = self.take(|it| due(it).is_some());
        let answers = self
            .list_offsets(&asked, |it| OffsetQuery::FirstSince(due(it).unwrap_or_default()))
            .await?;
        self.settle(asked, answers, |change, found| {
            let end = change.seen.offsets.end;
            change.seen.cleanable =
                due(change).map(|time| (time, found.map_or(end, |(offset, _)| offset.min(end))));
        });
        Ok(())
    }

    /// The requests above name topics, so their answers may be those of a new topic of that name.
    async fn confirm_topic_ids(&mut self) -> Result<()> {
        let asked = self.take(|Change { seen, before, .. }| {
            before.as_ref().is_none_or(|it| {
                (it.leader_epoch, &it.offsets, it.cleanable)
                    != (seen.leader_epoch, &seen.offsets, seen.cleanable)
            })
        });
        let names: BTreeSet<_> = asked.iter().map(|it| it.replica.partition.0.clone()).collect();
        if names.is_empty() {
            return Ok(());
        }
        let client = &self.cluster.client;
        let mut session = client.session(Some(self.leader)).await?;
        let described = session.describe(&Vec::from_iter(names)).await?;
        client.release(Some(self.leader), session);
        let answers = Vec::from_iter(asked.iter().map(|it| it.replica.place(&described)));
        self.settle(asked, answers, |_, ()| {});
        Ok(())
    }
}
