//! Only one embedded log may own a prefix. Conditional writes of one object, the owner document,
//! decide which. That document also lists the topics and their configs, in case the data directory
//! is lost.
//!
//! The owner reads the document every few seconds. A process with another data directory writes a
//! challenge into it, and takes over only if the owner does not remove the challenge in time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::deleted::ExpiringTopic;
use super::registry::TopicDefinition;
use crate::archive::{Archive, ObjectState};
use crate::base::{Error, ErrorKind, Result, TopicName};
use crate::format::{Document, FileKind};
use crate::store::Condition;

const KEY: &str = "=embedded.json";
const COPY_KEY: &str = "=embedded-copy.json";
const READ_INTERVAL: Duration = Duration::from_secs(2);
const ANSWER_WITHIN: Duration = Duration::from_secs(7);

/// The topics, as the owner document lists them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BucketTopics {
    pub existing: BTreeMap<TopicName, TopicDefinition>,
    /// These topics' archives stay, but a new data directory does not recover them.
    pub deleted: BTreeSet<TopicName>,
    #[serde(default)]
    pub expiring: Vec<ExpiringTopic>,
}

/// The object in the bucket that says which embedded log owns the prefix.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OwnerDocument {
    /// Identifies the owner's data directory.
    pub log_id: String,
    /// The data directory's inode, which tells a copy of the directory from the original.
    #[serde(default)]
    inode: u64,
    /// The data directories that owned the prefix before.
    #[serde(default)]
    pub earlier: BTreeSet<String>,
    /// Identifies the owner's process. Empty after a clean stop.
    run: String,
    /// The `run` of a process that wants to take over.
    challenge: Option<String>,
    pub topics: BucketTopics,
}

impl Document for OwnerDocument {
    const KIND: FileKind = FileKind::EMBEDDED;
}

#[derive(Clone, Debug, Default)]
pub enum OwnershipState {
    #[default]
    Unclaimed,
    /// Holds the topics as they were last saved in the bucket.
    Owned(Arc<BucketTopics>),
    /// Another embedded log has taken the prefix over.
    Lost(Error),
}

/// This process's hold on the prefix.
pub struct Ownership {
    archive: Archive,
    pub log_id: String,
    inode: u64,
    run: String,
    /// The topics as the data directory has them.
    pub topics: watch::Sender<Arc<BucketTopics>>,
    pub state: watch::Sender<OwnershipState>,
    /// What was last written to `COPY_KEY`. The lock is held through each `update`.
    last_copy: tokio::sync::Mutex<Option<OwnerDocument>>,
}

/// Reads the owner document, or its copy if the document is missing or damaged.
pub async fn read_owner_document(archive: &Archive) -> Result<Option<OwnerDocument>> {
    for key in [KEY, COPY_KEY] {
        match archive.examine(key).await? {
            ObjectState::Sound(document, _) => return Ok(Some(document)),
            ObjectState::Damaged(_) => tracing::warn!("{} is damaged", archive.store.url_of(key)),
            ObjectState::Absent => {}
        }
    }
    Ok(None)
}

/// An error that says why this log cannot use the prefix.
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
            last_copy: tokio::sync::Mutex::default(),
        }
    }

    /// This process's writer name in manifests. Each process has its own, so that claiming a
    /// manifest makes every other process's commits fail, even if it runs on a copy of the same
    /// directory.
    pub fn writer(&self) -> String {
        format!("embedded-{}", self.run)
    }

    async fn read(&self) -> Result<ObjectState<OwnerDocument>> {
        self.archive.examine(KEY).await
    }

    /// Takes the prefix, unless its owner is alive. `choose_topics` gets the topics that the bucket
    /// lists, and returns the topics to list from now on.
    pub async fn acquire(
        &self,
        choose_topics: impl Fn(Option<&BucketTopics>) -> BucketTopics,
    ) -> Result<BucketTopics> {
        let mut has_challenged = false;
        loop {
            let stored = self.read().await?;
            // An owner in this same directory has ended, since this process holds the directory's
            // lock.
            let is_elsewhere =
                |it: &&OwnerDocument| it.log_id != self.log_id || it.inode != self.inode;
            let rival = stored.sound().filter(is_elsewhere).filter(|it| !it.run.is_empty());
            let document = match rival {
                Some(rival) if rival.challenge.as_ref() != Some(&self.run) => {
                    if has_challenged {
                        let error = refusal(
                            &self.archive,
                            "another embedded log is running on this prefix",
                        );
                        return Err(error.remedy("stop it, or give this one its own prefix"));
                    }
                    tracing::info!("the prefix has an owner; waiting to see whether it is alive");
                    OwnerDocument { challenge: Some(self.run.clone()), ..rival.clone() }
                }
                _ => {
                    let previous = match stored.sound() {
                        None => read_owner_document(&self.archive).await?,
                        sound => sound.cloned(),
                    };
                    self.own_document(
                        previous.as_ref(),
                        choose_topics(previous.as_ref().map(|it| &it.topics)),
                    )
                }
            };
            match self.archive.write(KEY, &document, stored.condition()).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                Err(error) => return Err(error),
                Ok(_) if document.challenge.is_some() => {
                    has_challenged = true;
                    sleep(ANSWER_WITHIN).await;
                }
                Ok(_) => {
                    let topics = Arc::new(document.topics.clone());
                    // Only a data directory that has no topics yet takes these.
                    self.topics.send_if_modified(|local| {
                        *local == Arc::default()
                            && std::mem::replace(local, topics.clone()) != topics
                    });
                    self.state.send_replace(OwnershipState::Owned(topics));
                    return Ok(document.topics);
                }
            }
        }
    }

    /// The document that names this process as the owner, and replaces `before`.
    fn own_document(&self, before: Option<&OwnerDocument>, topics: BucketTopics) -> OwnerDocument {
        let owners = before.into_iter().flat_map(|it| it.earlier.iter().chain([&it.log_id]));
        OwnerDocument {
            log_id: self.log_id.clone(),
            inode: self.inode,
            earlier: owners.filter(|it| **it != self.log_id).cloned().collect(),
            run: self.run.clone(),
            challenge: None,
            topics,
        }
    }

    /// Fails unless this process still owns the prefix. Removes any challenge, and saves the
    /// topics.
    pub async fn confirm(&self) -> Result<()> {
        self.update(false).await
    }

    /// Marks the owner as stopped, so that the next process can start without a challenge.
    pub async fn release(&self) -> Result<()> {
        self.update(true).await
    }

    async fn update(&self, releases: bool) -> Result<()> {
        let mut copied = self.last_copy.lock().await;
        match &*self.state.borrow() {
            OwnershipState::Owned(_) => {}
            OwnershipState::Unclaimed => {
                return Err(Error::unavailable("the prefix is not claimed yet"));
            }
            OwnershipState::Lost(error) => return Err(error.clone()),
        }
        let stored = self.read().await?;
        if stored.sound().is_some_and(|document| document.run != self.run) {
            let error = refusal(&self.archive, "another embedded log has taken this prefix over").remedy(
                "this one takes no more writes, and consumers can still read what it has not archived",
            );
            self.state.send_replace(OwnershipState::Lost(error.clone()));
            return Err(error);
        }
        if stored.sound().is_none() {
            // The store may be a directory that is no longer mounted. Do not write there.
            self.archive.require().await?;
        }
        let topics = self.topics.borrow().clone();
        let mut document =
            self.own_document(stored.sound().or(copied.as_ref()), BucketTopics::clone(&topics));
        if releases {
            document.run.clear();
        }
        if stored.sound() != Some(&document) {
            self.archive.write(KEY, &document, stored.condition()).await?;
        }
        document.run.clear();
        if copied.as_ref() != Some(&document) {
            self.archive.write(COPY_KEY, &document, Condition::Always).await?;
            *copied = Some(document);
        }
        self.state.send_replace(if releases {
            OwnershipState::Unclaimed
        } else {
            OwnershipState::Owned(topics)
        });
        Ok(())
    }

    /// Confirms the ownership regularly, and whenever the topics change.
    pub async fn confirm_until_lost(self: Arc<Self>) {
        let mut changes = self.topics.subscribe();
        while !matches!(*self.state.borrow(), OwnershipState::Lost(_)) {
            let _ = timeout(READ_INTERVAL, changes.changed()).await;
            // The offloader reports an outage.
            let _ = self
                .confirm()
                .await
                .inspect_err(|error| tracing::debug!(%error, "cannot confirm the ownership"));
        }
    }

    /// Waits until the bucket has the current topics, but only briefly, so that an outage does not
    /// hold up clients.
    pub async fn wait_until_saved(&self) {
        let is_saved = |state: &OwnershipState| match state {
            OwnershipState::Owned(saved) => **saved == **self.topics.borrow(),
            OwnershipState::Unclaimed | OwnershipState::Lost(_) => true,
        };
        let _ = timeout(READ_INTERVAL, self.state.subscribe().wait_for(is_saved)).await;
    }
}
