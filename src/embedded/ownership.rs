//! One embedded log owns a prefix, by conditional writes of one object. That object also holds the
//! topics and their configs, for the day when the data directory is lost.
//!
//! An owner reads it every few seconds. A process with another data directory writes a challenge
//! into it, which a living owner removes, and takes over only if that stays unanswered.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::{Definition, Expiring};
use crate::archive::{Archive, ObjectState};
use crate::base::{Error, ErrorKind, Result, TopicName};
use crate::format::{Document, FileKind};
use crate::store::Condition;

const KEY: &str = "=embedded.json";
const COPY_KEY: &str = "=embedded-copy.json";
const READ_INTERVAL: Duration = Duration::from_secs(2);
const ANSWER_WITHIN: Duration = Duration::from_secs(7);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topics {
    pub existing: BTreeMap<TopicName, Definition>,
    /// Their archives stay, but they do not come back.
    pub deleted: BTreeSet<TopicName>,
    #[serde(default)]
    pub expiring: Vec<Expiring>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// Names the data directory.
    pub log_id: String,
    /// The directory's, which tells a copy of it from the original.
    #[serde(default)]
    inode: u64,
    /// The data directories that owned the prefix before.
    #[serde(default)]
    pub earlier: BTreeSet<String>,
    /// Names the process. Empty after a clean stop.
    run: String,
    challenge: Option<String>,
    pub topics: Topics,
}

impl Document for Record {
    const KIND: FileKind = FileKind::EMBEDDED;
}

#[derive(Clone, Debug, Default)]
pub enum State {
    #[default]
    Unclaimed,
    /// With the topics that the bucket knows.
    Owned(Arc<Topics>),
    Lost(Error),
}

pub struct Ownership {
    archive: Archive,
    pub log_id: String,
    inode: u64,
    run: String,
    /// The topics as the data directory has them.
    pub topics: watch::Sender<Arc<Topics>>,
    pub state: watch::Sender<State>,
    /// The record as its copy has it. Held through each read and write.
    turn: tokio::sync::Mutex<Option<Record>>,
}

/// The record, or else its copy.
pub async fn last_known(archive: &Archive) -> Result<Option<Record>> {
    for key in [KEY, COPY_KEY] {
        match archive.examine(key).await? {
            ObjectState::Sound(record, _) => return Ok(Some(record)),
            ObjectState::Damaged(_) => tracing::warn!("{} is damaged", archive.store.url_of(key)),
            ObjectState::Absent => {}
        }
    }
    Ok(None)
}

pub fn refusal(archive: &Archive, what_happened: &str) -> Error {
    Error::refused(what_happened).at(archive.store.url_of(""))
}

impl Ownership {
    pub fn new(archive: Archive, log_id: String, inode: u64) -> Self {
        Self {
            run: archive.system.token(),
            archive,
            log_id,
            inode,
            topics: watch::Sender::default(),
            state: watch::Sender::default(),
            turn: tokio::sync::Mutex::default(),
        }
    }

    /// The name that it has in manifests. Each process has its own, so that its claim voids the
    /// commits of every other, even one on a copy of the same directory.
    pub fn writer(&self) -> String {
        format!("embedded-{}", self.run)
    }

    async fn read(&self) -> Result<ObjectState<Record>> {
        self.archive.examine(KEY).await
    }

    /// Takes the prefix, unless its owner is alive. `choose` is shown the topics that it had, and
    /// returns those that it is to have.
    pub async fn acquire(&self, choose: impl Fn(Option<&Topics>) -> Topics) -> Result<Topics> {
        let mut has_challenged = false;
        loop {
            let found = self.read().await?;
            // In this very directory, the lock shows that the earlier process has ended.
            let is_elsewhere = |it: &&Record| it.log_id != self.log_id || it.inode != self.inode;
            let rival = found.sound().filter(is_elsewhere).filter(|it| !it.run.is_empty());
            let record = match rival {
                Some(rival) if rival.challenge.as_ref() != Some(&self.run) => {
                    if has_challenged {
                        let error = refusal(
                            &self.archive,
                            "another embedded log is running on this prefix",
                        );
                        return Err(error.remedy("stop it, or give this one its own prefix"));
                    }
                    tracing::info!("the prefix has an owner; waiting to see whether it is alive");
                    Record { challenge: Some(self.run.clone()), ..rival.clone() }
                }
                _ => {
                    let known = match found.sound() {
                        None => last_known(&self.archive).await?,
                        sound => sound.cloned(),
                    };
                    self.record(known.as_ref(), choose(known.as_ref().map(|it| &it.topics)))
                }
            };
            match self.archive.write(KEY, &record, found.condition()).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                Err(error) => return Err(error),
                Ok(_) if record.challenge.is_some() => {
                    has_challenged = true;
                    sleep(ANSWER_WITHIN).await;
                }
                Ok(_) => {
                    let topics = Arc::new(record.topics.clone());
                    self.topics.send_if_modified(|known| {
                        *known == Arc::default()
                            && std::mem::replace(known, topics.clone()) != topics
                    });
                    self.state.send_replace(State::Owned(topics));
                    return Ok(record.topics);
                }
            }
        }
    }

    fn record(&self, before: Option<&Record>, topics: Topics) -> Record {
        let owners = before.into_iter().flat_map(|it| it.earlier.iter().chain([&it.log_id]));
        Record {
            log_id: self.log_id.clone(),
            inode: self.inode,
            earlier: owners.filter(|it| **it != self.log_id).cloned().collect(),
            run: self.run.clone(),
            challenge: None,
            topics,
        }
    }

    /// Fails unless this process still owns the prefix. Answers a challenge, and saves the topics.
    pub async fn confirm(&self) -> Result<()> {
        self.update(false).await
    }

    /// Lets the next process start without a wait.
    pub async fn release(&self) -> Result<()> {
        self.update(true).await
    }

    async fn update(&self, releases: bool) -> Result<()> {
        let mut copied = self.turn.lock().await;
        match &*self.state.borrow() {
            State::Owned(_) => {}
            State::Unclaimed => return Err(Error::unavailable("the prefix is not claimed yet")),
            State::Lost(error) => return Err(error.clone()),
        }
        let found = self.read().await?;
        if found.sound().is_some_and(|record| record.run != self.run) {
            let error = refusal(&self.archive, "another embedded log has taken this prefix over").remedy(
                "this one takes no more writes, and consumers can still read what it has not archived",
            );
            self.state.send_replace(State::Lost(error.clone()));
            return Err(error);
        }
        if found.sound().is_none() {
            // A lost mount must not get a new record.
            self.archive.require().await?;
        }
        let topics = self.topics.borrow().clone();
        let mut record = self.record(found.sound().or(copied.as_ref()), Topics::clone(&topics));
        if releases {
            record.run.clear();
        }
        if found.sound() != Some(&record) {
            self.archive.write(KEY, &record, found.condition()).await?;
        }
        record.run.clear();
        if copied.as_ref() != Some(&record) {
            self.archive.write(COPY_KEY, &record, Condition::Always).await?;
            *copied = Some(record);
        }
        self.state.send_replace(if releases { State::Unclaimed } else { State::Owned(topics) });
        Ok(())
    }

    /// Returns once the prefix is lost.
    pub async fn keep(self: Arc<Self>) {
        let mut changes = self.topics.subscribe();
        while !matches!(*self.state.borrow(), State::Lost(_)) {
            let _ = timeout(READ_INTERVAL, changes.changed()).await;
            // The offloader reports an outage.
            let _ = self
                .confirm()
                .await
                .inspect_err(|error| tracing::debug!(%error, "cannot confirm the ownership"));
        }
    }

    /// Waits a little for the bucket to know the topics as they are. An outage holds up no client.
    pub async fn saved(&self) {
        let is_saved = |state: &State| !matches!(state, State::Owned(known) if **known != **self.topics.borrow());
        let _ = timeout(READ_INTERVAL, self.state.subscribe().wait_for(is_saved)).await;
    }
}
