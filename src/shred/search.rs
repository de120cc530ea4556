//! Looks for a first record that has a subject, and remembers what the others had instead.

use std::collections::BTreeSet;

use super::ShredBy;
use crate::base::Error;
use crate::base::words::count;
use crate::format::{Batch, BatchHeader};

const MAX_NAMES: usize = 256;
const MAX_NAME_CHARS: usize = 100;

pub struct SubjectSearch {
    by: ShredBy,
    records: u64,
    header_names: BTreeSet<String>,
}

impl SubjectSearch {
    pub fn new(by: ShredBy) -> Self {
        Self { by, records: 0, header_names: BTreeSet::new() }
    }

    /// A batch that cannot be read is left for its upload to report.
    pub fn finds_in(&mut self, batch: &Batch) -> bool {
        let Some(Ok((records, _lease))) =
            (!batch.header.has(BatchHeader::CONTROL)).then(|| batch.records_in_turn())
        else {
            return false;
        };
        for record in records.map_while(Result::ok) {
            if self.by.subject(&record).is_some() {
                return true;
            }
            self.records += 1;
            let room = MAX_NAMES.saturating_sub(self.header_names.len());
            let names = record
                .headers
                .iter()
                .take(room)
                .map(|(name, _)| format!("{:.MAX_NAME_CHARS$}", String::from_utf8_lossy(name)));
            self.header_names.extend(names);
        }
        false
    }

    /// `None` until it has seen a record.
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
        (self.records > 0).then(|| {
            Error::refused(format_args!(
                "shred_by = \"{}\" finds no subject in any of its {}, and {hint}; no erase could \
                 reach them, so they stay pinned until one has it or you correct shred_by",
                self.by,
                count(self.records, "record")
            ))
        })
    }
}
