//! Erases one subject from every shredded topic, and writes the receipt.

use std::sync::Arc;

use serde::Serialize;

use super::{SMALL_CACHE, open_archive, require_keys};
use crate::archive::{Archive, Topic, Topics};
use crate::base::words::date;
use crate::base::{Error, Result, TopicName};
use crate::config::Config;
use crate::shred::{Erasure, KeyStore};

/// The record of an erasure. It names the subject only by id, so that it is safe to keep.
#[derive(Serialize)]
pub struct Receipt {
    pub subject_id: String,
    pub key_store: String,
    pub key_store_id: String,
    pub key_destroyed: bool,
    /// The key store may keep what was overwritten, so the key is hidden and not destroyed.
    pub key_recoverable: bool,
    pub erased_at: String,
    pub effective_by: String,
    pub topics: Vec<String>,
    pub topics_not_shredded: Vec<String>,
    pub topics_unreadable: Vec<String>,
    /// Records that are sealed under the shared key, which no erase destroys.
    pub records_without_subject: u64,
    /// Segments written by release 0.1.0, which did not count records without a subject.
    pub segments_not_counted: u64,
    pub not_reached: [&'static str; 3],
    pub exports: &'static str,
}

impl Receipt {
    async fn count_without_subject(&mut self, archive: &Archive, topic: &Topic) -> Result<()> {
        for partition in topic.partition_ids().map(|id| archive.partition(id)) {
            let manifest = partition.manifest().await?;
            let set_aside = manifest.divergences.iter().map(|divergence| &divergence.entries);
            for entries in set_aside.chain([&manifest.entries]).collect::<Vec<_>>() {
                for segment in partition.segments(entries).await? {
                    self.records_without_subject += segment.without_subject.unwrap_or(0);
                    self.segments_not_counted += u64::from(segment.without_subject.is_none());
                }
            }
        }
        Ok(())
    }
}

/// Fails if a topic is sealed under another key store. `id` is this key store's id, or `None` if it
/// has not been set up.
pub fn check_sealed_under(keys: &KeyStore, id: Option<&String>, topics: &[Topic]) -> Result<()> {
    let other =
        topics.iter().find(|topic| topic.shredding.as_ref().is_some_and(|by| Some(&by.keys) != id));
    other.map_or(Ok(()), |topic| {
        Err(Error::refused(format_args!(
            "{} is sealed under another key store; correct shred.key_store",
            topic.public_name()
        ))
        .at(keys.url()))
    })
}

/// An erasure that has passed its checks, and has changed nothing yet.
pub struct Eraser {
    keys: Arc<KeyStore>,
    archive: Archive,
    pub sealed: Vec<Topic>,
    clear: Vec<Topic>,
    unreadable: Vec<(TopicName, Error)>,
}

impl Eraser {
    pub async fn open(config: &Config) -> Result<Self> {
        let keys = require_keys(config)?;
        let archive = open_archive(config, SMALL_CACHE)?;
        let id = keys.id().await?;
        if id.is_none() {
            // If neither store exists, a URL is probably mistyped, and a receipt would mislead.
            archive.require().await?;
        }
        let Topics { found, unreadable } = archive.topics().await?;
        let (sealed, clear): (Vec<_>, Vec<_>) =
            found.into_iter().partition(|topic| topic.shredding.is_some());
        check_sealed_under(&keys, id.as_ref(), &sealed)?;
        Ok(Self { keys, archive, sealed, clear, unreadable })
    }

    /// Returns the receipt, and each reason why the erasure may fall short of what the user expects.
    pub async fn erase(self, subject: &[u8]) -> Result<(Receipt, Vec<Error>)> {
        let Self { keys, archive, sealed, clear, mut unreadable } = self;
        let Erasure { subject_id, erased_at, destroyed_key } = keys.erase(subject).await?;
        let soft_delete = keys.check_soft_delete().await.err();
        let [topics, topics_not_shredded] =
            [&sealed, &clear].map(|all| all.iter().map(|topic| topic.public_name()).collect());
        let mut receipt = Receipt {
            subject_id,
            key_store: keys.url(),
            key_store_id: keys.prepare().await?,
            key_destroyed: destroyed_key && soft_delete.is_none(),
            key_recoverable: soft_delete.is_some(),
            erased_at: date(erased_at),
            effective_by: date(archive.system.now() + keys.erase_delay),
            topics,
            topics_not_shredded,
            topics_unreadable: Vec::new(),
            records_without_subject: 0,
            segments_not_counted: 0,
            not_reached: [
                "the brokers' disks",
                "backups of the key store",
                "what consumers already hold",
            ],
            exports: "exports are copies: run each export to a directory again, and delete other exported files",
        };
        for topic in &sealed {
            let counted = receipt.count_without_subject(&archive, topic).await;
            unreadable.extend(counted.err().map(|error| (topic.name.clone(), error)));
        }
        receipt.topics_unreadable = unreadable.iter().map(|(name, _)| name.to_string()).collect();
        let nothing_sealed = (sealed.is_empty() && !clear.is_empty()).then(|| {
            Error::refused("no archived topic is shredded, so none of their records was erased")
                .remedy("check that a [[topics]] rule with shred_by matches them")
        });
        let unreadable = unreadable.into_iter().map(|(_, error)| error);
        Ok((receipt, soft_delete.into_iter().chain(nothing_sealed).chain(unreadable).collect()))
    }
}
