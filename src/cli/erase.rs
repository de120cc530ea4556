//! `frostline erase`

use std::os::unix::ffi::OsStringExt;

use base64::Engine;

use super::output::{Column, fail_if_any, print_json, print_line, table};
use crate::app::erase::{Eraser, Receipt};
use crate::base::words::count;
use crate::base::{Error, Result};
use crate::config::Config;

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

impl Erase {
    pub async fn run(self, config: &Config) -> Result<()> {
        let subject = match (self.subject, &self.subject_base64) {
            (Some(subject), _) => subject.into_vec(),
            (None, encoded) => (base64::engine::general_purpose::STANDARD
                .decode(encoded.as_deref().unwrap_or_default()))
            .map_err(|cause| {
                Error::usage(cause.to_string()).caused_by(cause).at("--subject-base64")
            })?,
        };
        let eraser = Eraser::open(config).await?;
        if !self.yes {
            return Err(Error::usage(format_args!(
                "this would erase the subject for good from {}, later records included; add --yes to go ahead",
                count(eraser.sealed.len() as u64, "shredded topic")
            )));
        }
        let (receipt, shortfalls) = eraser.erase(&subject).await?;
        if self.json { print_json(&receipt) } else { print(&receipt) }?;
        fail_if_any(shortfalls)
    }
}

fn print(receipt: &Receipt) -> Result<()> {
    let list =
        |names: &[String]| if names.is_empty() { "none".to_owned() } else { names.join(", ") };
    let mut without_subject = count(receipt.records_without_subject, "record");
    if receipt.segments_not_counted > 0 {
        without_subject +=
            &format!(", and any in {}", count(receipt.segments_not_counted, "older segment"));
    }
    let key = if receipt.key_recoverable {
        "hidden from readers, but the key store may still hold it"
    } else if receipt.key_destroyed {
        "destroyed"
    } else {
        "none found: it was erased before, or has no archived record under this exact spelling"
    };
    let lines = [
        ("Erased subject", receipt.subject_id.clone()),
        ("Key", key.to_owned()),
        ("Key store", format!("{} ({})", receipt.key_store, receipt.key_store_id)),
        ("Erased at", receipt.erased_at.clone()),
        ("Effective by", receipt.effective_by.clone()),
        ("Topics", list(&receipt.topics)),
        ("Not shredded", list(&receipt.topics_not_shredded)),
        ("Unreadable", list(&receipt.topics_unreadable)),
        ("No subject", without_subject),
        ("Not reached", receipt.not_reached.join(", ")),
        ("Exports", receipt.exports.to_owned()),
    ];
    let rows = lines.iter().map(|(label, value)| [*label, value]);
    table([Column::Left(0); 2], rows).iter().try_for_each(print_line)
}
