//! Looks for the first record that has a subject. It collects the header names of the other
//! records, to suggest a correction to `shred_by`.

use std::collections::BTreeSet;

use super::ShredBy;
use crate::base::Error;
use crate::base::words::count;
use crate::format::{Batch, BatchHeader};

const MAX_NAMES: usize = 256;
const MAX_NAME_CHARS: usize = 100;

/// Tests `shred_by` against real records, before a topic is first uploaded.
pub struct SubjectSearch {
    by: ShredBy,
    records_without_subject: u64,
    header_names: BTreeSet<String>,
}

impl SubjectSearch {
    pub fn new(by: ShredBy) -> Self {
        Self { by, records_without_subject: 0, header_names: BTreeSet::new() }
    }

    /// Whether a record of `batch` has a subject. An unreadable batch gives false, and its upload
    /// reports the damage.
    pub fn finds_subject_in(&mut self, batch: &Batch) -> bool {
        let Some(Ok((records, _lease))) =
            (!batch.header.has(BatchHeader::CONTROL)).then(|| batch.records_within_budget())
        else {
            return false;
        };
        for record in records.map_while(Result::ok) {
            if self.by.subject(&record).is_some() {
                return true;
            }
            self.records_without_subject += 1;
            let names_left = MAX_NAMES.saturating_sub(self.header_names.len());
            let names = record
                .headers
                .iter()
                .take(names_left)
                .map(|(name, _)| format!("{:.MAX_NAME_CHARS$}", String::from_utf8_lossy(name)));
            self.header_names.extend(names);
        }
        false
    }

    /// The error to report while no subject has been found. `None` if no record has been seen.
    pub fn failure(&self) -> Option<Error> {
        let wanted =
            if let ShredBy::Header(name) = &self.by { name.to_lowercase() } else { String::new() };
        let nearest = self
            .header_names
            .iter()
            .min_by_key(|name| strsim::levenshtein(&name.to_lowercase(), &wanted));
        let hint = match nearest {
            Some(name) if self.by == ShredBy::Key => format!("they have headers such as {name:?}"),
            Some(name) => format!("the nearest header is {name:?}"),
            None => "they have no headers".to_owned(),
        };
        (self.records_without_subject > 0).then(|| {
            Error::refused(format_args!(
                "shred_by = \"{}\" finds no subject in any of its {}, and {hint}; no erase could \
                 reach them, so none is archived until one has it or you correct shred_by",
                self.by,
                count(self.records_without_subject, "record")
            ))
        })
    }
}
