//! The TOML file, and its translation into each module's own settings.

mod access;
mod cluster;
mod file;
mod keys;
mod lifecycle;
mod preprocess;
mod proxy;
mod settings;
mod values;

use std::path::Path;

use serde::Deserialize;

pub use file::ConfigFile;
pub use keys::{Config, LogFormat};
pub use lifecycle::DedupWindow;
pub use values::{Size, Span, parse_time};

use crate::base::{Error, FileStamps, Result};

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let stamps = path.is_file().then(|| FileStamps::of([path.to_owned()]));
        let text = std::fs::read_to_string(path).map_err(|cause| {
            Error::usage(format_args!(
                "cannot read {}: {cause}; it must be UTF-8 TOML",
                path.display()
            ))
            .caused_by(cause)
        })?;
        let file = stamps.map(|stamps| ConfigFile::new(path.to_owned(), stamps, &text));
        Ok(Self { file, ..Self::parse(&text).map_err(|error| error.at(path.display()))? })
    }

    /// Errors give the line's number and key but never its value, which may be a password.
    pub fn parse(text: &str) -> Result<Self> {
        let config = Self::parse_with(text, &|name| std::env::var(name).ok())?;
        config.check_rules().map(|()| config)
    }

    fn parse_with(text: &str, variables: preprocess::Variables) -> Result<Self> {
        let error_at_span = |(span, message): preprocess::SpannedError| {
            let before = text.get(..span.start).unwrap_or_default();
            let line = before.rsplit('\n').next().unwrap_or_default();
            let key = line
                .split_once('=')
                .map(|(key, _)| format!(", {}", key.trim()))
                .unwrap_or_default();
            Error::usage(format_args!("line {}{key}: {message}", before.matches('\n').count() + 1))
        };
        let from_toml_error = |cause: toml::de::Error| {
            error_at_span((
                cause.span().unwrap_or_default(),
                suggest_key(cause.message())
                    .or_else(|| without_value(cause.message()))
                    .unwrap_or_else(|| cause.message().to_owned()),
            ))
        };
        let mut table = toml::de::DeTable::parse(text).map_err(from_toml_error)?;
        preprocess::preprocess_table(table.get_mut(), "", variables).map_err(error_at_span)?;
        Self::deserialize(toml::Deserializer::from(table)).map_err(from_toml_error)
    }
}

/// Rewrites serde's "unknown field `x`, expected one of `a`, `b`" to suggest the most similar key.
/// `None` for any other message.
fn suggest_key(message: &str) -> Option<String> {
    let mut quoted = message.strip_prefix("unknown field ")?.split('`').skip(1).step_by(2);
    let unknown = quoted.next()?;
    let similarity =
        |known: &&str| (strsim::jaro_winkler(&unknown.to_lowercase(), known) * 1000.0) as u32;
    Some(match quoted.max_by_key(similarity).filter(|nearest| similarity(nearest) > 700) {
        Some(nearest) => format!("unknown key `{unknown}`; the nearest here is `{nearest}`"),
        None => format!(
            "unknown key `{unknown}`; remove it, or see config.example.toml for every key, and \
             CHANGELOG.md for those that have gone"
        ),
    })
}

/// Rewrites serde's "invalid type: string "x", expected a sequence", which quotes the value. `None` for
/// any other message.
fn without_value(message: &str) -> Option<String> {
    let (_, expected) = message.strip_prefix("invalid ")?.rsplit_once(", expected ")?;
    Some(match expected {
        "a sequence" => "expected a list, such as [\"one\", \"two\"]".to_owned(),
        "i32" | "i64" | "u16" | "a nonzero usize" => {
            "expected a whole number, without quotes".to_owned()
        }
        _ if expected.starts_with("struct ") => {
            "expected a table, such as { key = \"value\" }".to_owned()
        }
        _ => format!("expected {expected}"),
    })
}

#[cfg(test)]
mod tests;
