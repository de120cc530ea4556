//! Fetch sessions. An incremental fetch names only the partitions that have changed, so the proxy
//! keeps its own record of all that the broker's session holds. The session's id and epochs are the
//! broker's, and pass through unchanged.

use std::collections::HashMap;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::format::{LeaderEpoch, Offset, PartitionIndex, TopicId};
use crate::serve::proxy::live::FetchedTopic;

/// A full fetch with this epoch asks for a new session.
const INITIAL_EPOCH: i32 = 0;
/// A full fetch with this epoch asks for none.
const FINAL_EPOCH: i32 = -1;
pub const NO_SESSION: i32 = 0;
/// For the sessions of all connections, which is about a million partitions.
const MEMORY: usize = 64 << 20;
const PARTITION_BYTES: usize = 64;
const TOPIC_BYTES: usize = 256;

/// The memory that all sessions share. Without any, a client gets no session, as from a broker
/// whose cache is full.
pub struct SessionMemory(Arc<Semaphore>);

impl Default for SessionMemory {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MEMORY)))
    }
}

/// What a client asks of one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AskedPartition {
    pub offset: Offset,
    pub max_bytes: i32,
    pub current_leader_epoch: LeaderEpoch,
    pub last_fetched_epoch: LeaderEpoch,
}

/// Every partition that a fetch covers, by its topic's name and id.
#[derive(Default)]
pub struct AskedPartitions(HashMap<(String, TopicId), HashMap<PartitionIndex, AskedPartition>>);

impl AskedPartitions {
    fn update(&mut self, fetch: &FetchRequest) {
        for topic in &fetch.topics {
            let partitions = topic.partitions.iter().map(|it| {
                let asked = AskedPartition {
                    offset: Offset(it.fetch_offset),
                    max_bytes: it.partition_max_bytes,
                    current_leader_epoch: LeaderEpoch(it.current_leader_epoch),
                    last_fetched_epoch: LeaderEpoch(it.last_fetched_epoch),
                };
                (PartitionIndex(it.partition), asked)
            });
            let key = (topic.topic.to_string(), TopicId(topic.topic_id));
            self.0.entry(key).or_default().extend(partitions);
        }
        for topic in fetch.forgotten_topics_data.iter().filter(|_| is_incremental(fetch)) {
            let key = (topic.topic.to_string(), TopicId(topic.topic_id));
            let Some(partitions) = self.0.get_mut(&key) else { continue };
            for &index in &topic.partitions {
                partitions.remove(&PartitionIndex(index));
            }
            partitions.shrink_to(2 * partitions.len());
            if partitions.is_empty() {
                self.0.remove(&key);
            }
        }
    }

    pub fn get(&self, topic: FetchedTopic, index: PartitionIndex) -> Option<AskedPartition> {
        self.0.get(&(topic.name.to_owned(), topic.id))?.get(&index).copied()
    }

    pub fn iter(
        &self,
    ) -> impl Iterator<Item = (FetchedTopic<'_>, PartitionIndex, &AskedPartition)> {
        self.0.iter().flat_map(|((name, id), partitions)| {
            let topic = FetchedTopic { name, id: *id };
            partitions.iter().map(move |(&index, asked)| (topic, index, asked))
        })
    }

    pub fn len(&self) -> usize {
        self.0.values().map(HashMap::len).sum()
    }

    fn bytes(&self) -> usize {
        let topics: usize = self.0.keys().map(|(name, _)| TOPIC_BYTES + name.len()).sum();
        topics + self.len() * PARTITION_BYTES
    }
}

pub fn is_incremental(fetch: &FetchRequest) -> bool {
    !matches!(fetch.session_epoch, INITIAL_EPOCH | FINAL_EPOCH)
}

/// The session of one connection. A client that moves to another connection starts a new one.
#[derive(Default)]
pub struct FetchSession {
    pub asked: AskedPartitions,
    /// The broker's id for it, or `NO_SESSION`.
    id: i32,
    /// What the next incremental fetch must have.
    next_epoch: i32,
    /// Held only while the client may go on with the session.
    memory: Option<OwnedSemaphorePermit>,
}

impl FetchSession {
    /// Takes in a client's request, and changes it so that the broker opens no session that cannot
    /// be kept. An error is for the whole response, and makes the client send a full fetch.
    pub fn begin_fetch(
        &mut self,
        fetch: &mut FetchRequest,
        memory: &SessionMemory,
        may_open: bool,
    ) -> Result<(), ResponseError> {
        if !is_incremental(fetch) {
            self.asked = AskedPartitions::default();
            // A full fetch closes the session that it names.
            if fetch.session_id == NO_SESSION {
                fetch.session_id = self.id;
            }
        } else if self.memory.is_none() || fetch.session_id != self.id {
            return Err(ResponseError::FetchSessionIdNotFound);
        } else if fetch.session_epoch != self.next_epoch {
            return Err(ResponseError::InvalidFetchSessionEpoch);
        }
        self.asked.update(fetch);
        self.memory = None;
        if is_incremental(fetch) || (fetch.session_epoch == INITIAL_EPOCH && may_open) {
            let bytes = u32::try_from(self.asked.bytes()).unwrap_or(u32::MAX);
            self.memory = memory.0.clone().try_acquire_many_owned(bytes).ok();
        }
        if self.memory.is_none() && !is_incremental(fetch) {
            fetch.session_epoch = FINAL_EPOCH;
        }
        self.next_epoch = fetch.session_epoch.checked_add(1).unwrap_or(1);
        Ok(())
    }

    /// Whether the broker sees the current request as part of a session. It cannot be sent twice.
    pub fn is_in_use(&self) -> bool {
        self.next_epoch != FINAL_EPOCH + 1
    }

    /// Makes the current response the session's last.
    pub fn close(&mut self) {
        self.memory = None;
    }

    /// Takes the session id in the broker's response, and returns the one for the client.
    pub fn end_fetch(&mut self, id: i32) -> i32 {
        self.id = id;
        if id == NO_SESSION || self.memory.is_none() {
            *self = Self { id, ..Self::default() };
            return NO_SESSION;
        }
        id
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};

    use super::*;

    fn fetch(id: i32, epoch: i32, offsets: impl IntoIterator<Item = (i32, i64)>) -> FetchRequest {
        let partition = |(index, offset)| {
            FetchPartition::default().with_partition(index).with_fetch_offset(offset)
        };
        let topic =
            FetchTopic::default().with_partitions(offsets.into_iter().map(partition).collect());
        FetchRequest::default()
            .with_session_id(id)
            .with_session_epoch(epoch)
            .with_topics(vec![topic])
    }

    fn offsets(session: &FetchSession) -> Vec<(i32, i64)> {
        let all = session.asked.iter().map(|(_, index, asked)| (index.0, asked.offset.0));
        std::collections::BTreeSet::from_iter(all).into_iter().collect()
    }

    #[test]
    fn it_holds_what_the_brokers_session_holds_or_makes_the_client_start_again() {
        let (memory, mut session) = (SessionMemory::default(), FetchSession::default());
        let begin =
            |session: &mut FetchSession, mut fetch| session.begin_fetch(&mut fetch, &memory, true);
        assert_eq!(
            begin(&mut session, fetch(7, 1, [])),
            Err(ResponseError::FetchSessionIdNotFound)
        );
        begin(&mut session, fetch(0, 0, [(0, 10), (1, 20), (2, 30)])).unwrap();
        assert_eq!(session.end_fetch(7), 7);
        let forgotten = vec![ForgottenTopic::default().with_partitions(vec![2])];
        begin(&mut session, fetch(7, 1, [(1, 21), (3, 40)]).with_forgotten_topics_data(forgotten))
            .unwrap();
        assert_eq!(session.end_fetch(7), 7);
        assert_eq!(offsets(&session), [(0, 10), (1, 21), (3, 40)]);
        assert_eq!(
            begin(&mut session, fetch(8, 2, [])),
            Err(ResponseError::FetchSessionIdNotFound)
        );
        assert_eq!(
            begin(&mut session, fetch(7, 3, [])),
            Err(ResponseError::InvalidFetchSessionEpoch)
        );

        begin(&mut session, fetch(7, 2, [])).unwrap();
        session.close();
        assert_eq!(session.end_fetch(7), NO_SESSION);
        assert_eq!(
            begin(&mut session, fetch(7, 3, [])),
            Err(ResponseError::FetchSessionIdNotFound)
        );
        let mut next = fetch(0, 0, [(0, 11)]);
        session.begin_fetch(&mut next, &memory, false).unwrap();
        assert_eq!((next.session_id, next.session_epoch, session.is_in_use()), (7, -1, false));
    }

    #[test]
    fn a_session_that_does_not_fit_is_declined_or_closed() {
        let memory = SessionMemory(Arc::new(Semaphore::new(TOPIC_BYTES + 2 * PARTITION_BYTES)));
        let [mut first, mut second] = [(); 2].map(|()| FetchSession::default());
        first.begin_fetch(&mut fetch(0, 0, [(0, 0), (1, 0)]), &memory, true).unwrap();
        assert_eq!(first.end_fetch(7), 7);
        second.begin_fetch(&mut fetch(0, 0, [(0, 0)]), &memory, true).unwrap();
        assert!(!second.is_in_use());

        first.begin_fetch(&mut fetch(7, 1, [(2, 0)]), &memory, true).unwrap();
        assert_eq!((offsets(&first).len(), first.end_fetch(7)), (3, NO_SESSION));
        second.begin_fetch(&mut fetch(0, 0, [(0, 0)]), &memory, true).unwrap();
        assert!(second.is_in_use());
    }
}
