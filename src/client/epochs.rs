//! Reads a leader's whole epoch history. No request lists it, but OffsetForLeaderEpoch tells where
//! one epoch starts, and which came before it.

use super::{Client, EpochEnd, NodeId, TopicPartition};
use crate::base::{Error, Result};
use crate::format::{EpochHistory, LeaderEpoch, Offset};

/// Older epochs are left out, as if retention had dropped them.
const MAX_EPOCHS: usize = 10_000;

/// Collects one partition's epochs, from the newest back.
pub struct EpochSearch<'a> {
    partition: &'a TopicPartition,
    leader_epoch: LeaderEpoch,
    log_start: Offset,
    /// An earlier history of the same partition. The search ends where it meets that.
    known: EpochHistory,
    /// The epoch whose start is wanted next. `None` once the search has ended.
    wanted: Option<LeaderEpoch>,
    found: Vec<(LeaderEpoch, Offset)>,
}

impl<'a> EpochSearch<'a> {
    pub fn new(
        partition: &'a TopicPartition,
        leader_epoch: LeaderEpoch,
        log_start: Offset,
        known: EpochHistory,
    ) -> Self {
        let mut search =
            Self { partition, leader_epoch, log_start, known, wanted: None, found: Vec::new() };
        search.look_for(leader_epoch);
        search
    }

    fn look_for(&mut self, epoch: LeaderEpoch) {
        self.wanted = (epoch.0 > 0).then_some(epoch);
        if epoch.0 == 0 {
            self.found.push((epoch, self.log_start));
        }
    }

    /// The epoch whose end is the wanted epoch's start.
    fn question(&self) -> Option<LeaderEpoch> {
        self.wanted.map(|epoch| LeaderEpoch(epoch.0 - 1))
    }

    fn take_answer(&mut self, EpochEnd { epoch: earlier, end }: EpochEnd) -> Result<()> {
        let Some(wanted) = self.wanted.take() else { return Ok(()) };
        if end < Offset::ZERO || earlier >= wanted || earlier.0 < 0 {
            return Err(Error::unavailable("its leader does not know its epochs yet"));
        }
        // Asked about an epoch before its history, a broker names that very epoch as if it had it.
        if self.found.last().is_some_and(|&(_, later_start)| later_start <= end) {
            return Ok(());
        }
        self.found.push((wanted, end));
        let is_known = self.known.entries().contains(&(wanted, end));
        if end > self.log_start && !is_known && self.found.len() < MAX_EPOCHS {
            self.look_for(earlier);
        }
        Ok(())
    }

    fn history(self) -> EpochHistory {
        let mut history = EpochHistory::default();
        self.found.into_iter().rev().for_each(|(epoch, start)| history.observe(epoch, start));
        history.continuing(&self.known)
    }
}

impl Client {
    /// Asks `leader` for each partition's history, in one request for each step back.
    pub async fn epoch_histories(
        &self,
        leader: NodeId,
        searches: Vec<EpochSearch<'_>>,
    ) -> Result<Vec<Result<EpochHistory>>> {
        let mut searches = Vec::from_iter(searches.into_iter().map(Ok));
        loop {
            let open = searches.iter_mut().filter_map(|search: &mut Result<EpochSearch>| {
                let it = search.as_ref().ok()?;
                let query = (it.partition, it.leader_epoch, it.question()?);
                Some((search, query))
            });
            let (open, queries): (Vec<_>, Vec<_>) = open.unzip();
            if open.is_empty() {
                return Ok(searches.into_iter().map(|it| it.map(EpochSearch::history)).collect());
            }
            let mut session = self.session(Some(leader)).await?;
            let answers = session.epoch_ends(&queries).await?;
            self.release(Some(leader), session);
            for (search, answer) in open.into_iter().zip(answers) {
                if let Ok(it) = search
                    && let Err(error) = answer.and_then(|end| it.take_answer(end))
                {
                    *search = Err(error);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Entries = &'static [(i32, i64)];

    fn history(entries: Entries) -> EpochHistory {
        let entries = entries.iter().map(|&(epoch, start)| (LeaderEpoch(epoch), Offset(start)));
        Vec::from_iter(entries).try_into().unwrap()
    }

    #[test]
    fn a_search_finds_the_brokers_epochs_and_stops_at_known_ones() {
        let partition = ("orders".parse().unwrap(), Default::default());
        let cases: [(Entries, i64, Entries, Entries, usize); 6] = [
            (&[(0, 0)], 0, &[], &[(0, 0)], 0),
            (&[(0, 0), (3, 10), (4, 25)], 0, &[], &[(0, 0), (3, 10), (4, 25)], 2),
            (&[(3, 15), (4, 25)], 15, &[(0, 0), (3, 10)], &[(0, 0), (3, 10), (4, 25)], 2),
            (&[(1, 0), (3, 10), (9, 25)], 0, &[(1, 0), (3, 10)], &[(1, 0), (3, 10), (9, 25)], 2),
            // After an unclean election.
            (&[(1, 0), (9, 8)], 0, &[(1, 0), (3, 10)], &[(1, 0), (9, 8)], 2),
            // The log begins with messages that have no epoch.
            (&[(700, 40), (702, 50)], 0, &[], &[(700, 40), (702, 50)], 3),
        ];
        for (on_broker, log_start, known, expected, requests) in cases {
            let latest = LeaderEpoch(on_broker.last().unwrap().0);
            let mut search =
                EpochSearch::new(&partition, latest, Offset(log_start), history(known));
            let mut asked = 0;
            while let Some(LeaderEpoch(epoch)) = search.question() {
                let nearest = on_broker.iter().rfind(|it| it.0 <= epoch).map_or(epoch, |it| it.0);
                let end = on_broker.iter().find(|it| it.0 > epoch).unwrap().1;
                search
                    .take_answer(EpochEnd { epoch: LeaderEpoch(nearest), end: Offset(end) })
                    .unwrap();
                asked += 1;
            }
            assert_eq!((search.history(), asked), (history(expected), requests), "{on_broker:?}");
        }
    }
}
