//! Why readers are held up, for the log and the status page. Clients retry many times a second, so
//! each cause is logged once a minute.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::Duration;

use kafka_protocol::ResponseError;
use metrics::counter;
use tokio::time::Instant;

use crate::archive::PartitionId;
use crate::base::{Error, ErrorKind, LruMap, TopicName, lock};

const SHOWN_FOR: Duration = Duration::from_secs(60);
const MAX_SHOWN: usize = 1000;
/// Twice the longest pause between a sidecar's attempts on the store.
const SIDECARS_RECOVER_IN: Duration = Duration::from_secs(30);

/// The recent reasons why readers could not be served.
pub struct ReaderProblems {
    /// The latest problem of each partition, topic or broker.
    shown: Mutex<BTreeMap<String, Problem>>,
    /// When each partition's manifest last failed to load.
    unreadable_at: LruMap<PartitionId, Instant>,
    /// Kafka Streams repartition topics that the filters leave out, for the status page.
    repartition_topics: Mutex<BTreeSet<TopicName>>,
}

struct Problem {
    message: String,
    logged_at: Instant,
    last_seen_at: Instant,
    /// The revision of the manifest when the problem occurred, if the manifest could be read.
    revision: Option<u64>,
}

impl Default for ReaderProblems {
    fn default() -> Self {
        Self {
            shown: Mutex::default(),
            unreadable_at: LruMap::new(100_000),
            repartition_topics: Mutex::default(),
        }
    }
}

/// Counts a failed read, and returns the error for the client. That is never OFFSET_OUT_OF_RANGE,
/// which would make the client reset and skip records.
pub fn error_code(error: &Error) -> ResponseError {
    let damage = matches!(error.kind(), ErrorKind::Damaged | ErrorKind::Unsupported);
    let kind = if damage { "damage" } else { "store" };
    counter!("frostline_read_errors_total", "kind" => kind).increment(1);
    if damage { ResponseError::CorruptMessage } else { ResponseError::KafkaStorageError }
}

impl ReaderProblems {
    /// Records a problem, and logs it unless one was logged for `place` in the last minute. `place`
    /// names what is affected, such as a partition.
    pub fn report(&self, place: impl ToString, revision: Option<u64>, message: impl ToString) {
        let place = place.to_string();
        let message = message.to_string();
        let now = Instant::now();
        let shown = &mut *lock(&self.shown);
        if let Some(known) = shown.get_mut(&place).filter(|it| now - it.logged_at < SHOWN_FOR) {
            *known = Problem { message, last_seen_at: now, revision, ..*known };
            return;
        }
        shown.retain(|_, problem| now - problem.last_seen_at < SHOWN_FOR);
        if shown.len() < MAX_SHOWN {
            tracing::error!("{place}: {message}");
            shown.insert(place, Problem { message, logged_at: now, last_seen_at: now, revision });
        }
    }

    pub fn clear(&self, place: &str) {
        lock(&self.shown).remove(place);
    }

    /// Reports a failed read, and returns what the client is told.
    pub fn failure(
        &self,
        place: impl ToString,
        revision: Option<u64>,
        error: &Error,
    ) -> ResponseError {
        self.report(place, revision, format_args!("cannot serve from the archive: {error}"));
        error_code(error)
    }

    /// Reports a manifest that failed to load, and returns what the client is told.
    pub(super) fn manifest_failed(&self, id: &PartitionId, error: &Error) -> ResponseError {
        self.unreadable_at.insert(id.clone(), Instant::now());
        self.failure(id, None, error)
    }

    /// Clears the partition's problem unless it occurred under this same revision. If the problem
    /// persists, the next reader reports it again.
    pub(super) fn manifest_read(&self, id: &PartitionId, revision: u64) {
        let shown = &mut *lock(&self.shown);
        if !shown.is_empty()
            && shown.get(&id.to_string()).is_some_and(|it| it.revision != Some(revision))
        {
            shown.remove(&id.to_string());
        }
    }

    /// Whether the store has only just come back, so that sidecars may not have written yet what
    /// they pinned meanwhile.
    pub(super) fn follows_outage(&self, id: &PartitionId) -> bool {
        self.unreadable_at.get(id).is_some_and(|at| at.elapsed() < SIDECARS_RECOVER_IN)
    }

    pub fn note_repartition_topic(&self, name: &TopicName) {
        let topics = &mut *lock(&self.repartition_topics);
        if topics.len() < MAX_SHOWN {
            topics.insert(name.clone());
        }
    }

    pub fn repartition_topics(&self) -> BTreeSet<TopicName> {
        lock(&self.repartition_topics).clone()
    }

    /// A line for each problem that occurred in the last minute.
    pub fn current(&self) -> Vec<String> {
        let shown = lock(&self.shown);
        let recent = shown.iter().filter(|(_, problem)| problem.last_seen_at.elapsed() < SHOWN_FOR);
        recent.map(|(place, problem)| format!("{place}: {}", problem.message)).collect()
    }
}
