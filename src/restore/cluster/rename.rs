//! `--rename OLD=NEW`.

use std::str::FromStr;

use crate::base::{Error, Result, TopicName};

/// Either two names, or two patterns in which one `*` stands for the same text.
#[derive(Clone, Debug)]
pub struct Rename {
    pub from: String,
    to: String,
}

impl FromStr for Rename {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let stars = |side: &str| side.matches('*').count();
        match text.split_once('=') {
            Some((from, to)) if stars(from) == stars(to) && stars(to) <= 1 => {
                Ok(Self { from: from.trim().to_owned(), to: to.trim().to_owned() })
            }
            _ => Err(Error::usage("write OLD=NEW, with one * on each side or none")),
        }
    }
}

impl Rename {
    /// `None` if `name` is not one that it renames.
    pub fn apply(&self, name: &str) -> Option<Result<TopicName>> {
        let renamed = match self.from.split_once('*') {
            Some((prefix, suffix)) => {
                self.to.replace('*', name.strip_prefix(prefix)?.strip_suffix(suffix)?)
            }
            None => (name == self.from).then(|| self.to.clone())?,
        };
        Some(renamed.parse().map_err(|cause| Error::usage(cause).at("--rename")))
    }
}
