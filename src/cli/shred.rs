//! `frostline erase` and `frostline rotate-key`

use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use base64::Engine;
use serde::Serialize;

use super::{SMALL_CACHE, count, date, fail_with, open_archive, open_keys, say, say_json};
use crate::archive::{Archive, Topic, Topics};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::shred::{Erasure, Keys};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub struct Erase {
    /// The key or header value that names the subject, byte for byte
    #[arg(long, value_name = "VALUE", group = "which", allow_hyphen_values = true)]
    subject: Option<std::ffi::OsString>,
    /// The same in base64, for a subject that is not text
    #[arg(long, value_name = "VALUE", group = "which")]
    subject_base64: Option<String>,
    /// Do it; this cannot be undone
    #[arg(long)]
    yes: bool,
    /// Print the receipt as JSON
    #[arg(long)]
    json: bool,
}

/// It names the subject only by id, so that it can be kept.
#[derive(Serialize)]
struct Receipt {
    subject_id: String,
    key_store: String,
    key_store_id: String,
    key_destroyed: bool,
    /// The key store may keep what was overwritten, so the key is hidden and not destroyed.
    key_recoverable: bool,
    erased_at: String,
    effective_by: String,
    topics: Vec<String>,
    topics_not_shredded: Vec<String>,
    topics_unreadable: Vec<String>,
    /// Sealed under the shared key, which no erase destroys.
    records_without_subject: u64,
    /// Those of 0.1.0, which did not count such records.
    segments_not_counted: u64,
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

fn keys(config: &Config) -> Result<Arc<Keys>> {
    open_keys(config)?.ok_or_else(|| {
        Error::usage(
            "this needs --config, with a [shred] table that names key_store and master_key_file",
        )
    })
}

/// `id` is the key store's, if it has been set up.
pub fn check_sealed_under(keys: &Keys, id: Option<&String>, topics: &[Topic]) -> Result<()> {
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

impl Erase {
    pub async fn run(self, config: &Config) -> Result<()> {
        let subject = match (self.subject, &self.subject_base64) {
            (Some(subject), _) => subject.into_vec(),
            (None, encoded) => (base64::engine::general_purpose::STANDARD
                .decode(encoded.as_deref().unwrap_or_default()))
            .map_err(|cause| Error::usage(cause).at("--subject-base64"))?,
        };
        let (keys, archive) = (keys(config)?, open_archive(config, SMALL_CACHE)?);
        let id = keys.id().await?;
        if id.is_none() {
            // With neither store there, a mistyped URL would earn a receipt.
            archive.require().await?;
        }
        let Topics { found, mut unreadable } = archive.topics().await?;
        let (sealed, clear): (Vec<_>, Vec<_>) =
            found.into_iter().partition(|topic| topic.shredding.is_some());
        check_sealed_under(&keys, id.as_ref(), &sealed)?;
        if !self.yes {
            return Err(Error::usage(format_args!(
                "this would erase the subject for good from {}, later records included; add --yes to go ahead",
                count(sealed.len() as u64, "shredded topic")
            )));
        }
        let Erasure { subject_id, erased_at, destroyed_key } = keys.erase(&subject).await?;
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
            effective_by: date(archive.ambient.now() + keys.erase_delay),
            topics,
            topics_not_shredded,
            topics_unreadable: Vec::new(),
            records_without_subject: 0,
            segments_not_counted: 0,
        };
        for topic in &sealed {
            let counted = receipt.count_without_subject(&archive, topic).await;
            unreadable.extend(counted.err().map(|error| (topic.name.clone(), error)));
        }
        receipt.topics_unreadable = unreadable.iter().map(|(name, _)| name.to_string()).collect();
        if self.json { say_json(&receipt) } else { receipt.print() }?;
        let nothing_sealed = (sealed.is_empty() && !clear.is_empty()).then(|| {
            Error::refused("no archived topic is shredded, so none of their records was erased")
                .remedy("check that a [[topics]] rule with shred_by matches them")
        });
        fail_with(
            soft_delete
                .into_iter()
                .chain(nothing_sealed)
                .chain(unreadable.into_iter().map(|(_, error)| error)),
        )
    }
}

impl Receipt {
    fn print(&self) -> Result<()> {
        let list =
            |names: &[String]| if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        let mut without_subject = count(self.records_without_subject, "record");
        if self.segments_not_counted > 0 {
            without_subject +=
                &format!(", and any in {}", count(self.segments_not_counted, "older segment"));
        }
        let key = if self.key_recoverable {
            "hidden from readers, but the key store may still hold it"
        } else if self.key_destroyed {
            "destroyed"
        } else {
            "none found: it was erased before, or has no archived record under this exact spelling"
        };
        let lines = [
            ("Erased subject", self.subject_id.clone()),
            ("Key", key.to_owned()),
            ("Key store", format!("{} ({})", self.key_store, self.key_store_id)),
            ("Erased at", self.erased_at.clone()),
            ("Effective by", self.effective_by.clone()),
            ("Topics", list(&self.topics)),
            ("Not shredded", list(&self.topics_not_shredded)),
            ("Unreadable", list(&self.topics_unreadable)),
            ("No subject", without_subject),
            (
                "Not reached",
                "the brokers' disks, backups of the key store, and what consumers already hold"
                    .to_owned(),
            ),
        ];
        lines.iter().try_for_each(|(label, value)| say(format_args!("{label:16}{value}")))
    }
}

pub async fn rotate_key(config: &Config) -> Result<()> {
    let moved = keys(config)?.rotate().await?;
    say(format_args!(
        "Rewrapped {}. The key store now needs only shred.master_key_file.",
        count(moved, "object")
    ))
}
