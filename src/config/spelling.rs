//! Expands `${VAR}` and `~` in the parsed file, and names our key where it finds one of Kafka's.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// A message, and where in the file it belongs.
pub type Complaint = (Range<usize>, String);

pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Kafka's topic configs are its own here.
const KAFKAS_TABLE: &str = "topic_defaults";

const KAFKAS_KEYS: &[(&str, &str)] = &[
    ("retention.ms", "`retention` under [[topics]], with a unit, such as \"7d\""),
    ("retention.hours", "`retention` under [[topics]], with a unit, such as \"7d\""),
    ("retention.minutes", "`retention` under [[topics]], with a unit, such as \"7d\""),
    ("retention.bytes", "`retention_bytes` under [[topics]]"),
    ("cleanup.policy", "`cleanup` under [[topics]]"),
    ("delete.retention.ms", "`delete_retention` under [[topics]], with a unit, such as \"1d\""),
    ("min.cleanable.dirty.ratio", "`min_cleanable_dirty_ratio` under [[topics]]"),
    ("min.compaction.lag.ms", "`min_compaction_lag` under [[topics]], with a unit"),
    ("max.compaction.lag.ms", "`max_compaction_lag` under [[topics]], with a unit"),
    ("local.retention.ms", "it on the broker, or under [embedded.topic_defaults]"),
    ("local.retention.bytes", "it on the broker, or under [embedded.topic_defaults]"),
    ("segment.bytes", "it on the broker, or under [embedded.topic_defaults]"),
    ("segment.ms", "it on the broker, or under [embedded.topic_defaults]"),
    ("dirs", "`log_dirs` under [offload]"),
    ("dir", "`log_dirs` under [offload]"),
    ("bootstrap.servers", "`upstream` under [serve]"),
    ("listeners", "`listen` under [serve]"),
    ("advertised.listeners", "`advertise` under [serve]"),
];

/// `path` holds the keys that lead to `table`.
pub fn respell(table: &mut DeTable<'_>, path: &str, variables: Variables) -> Result<(), Complaint> {
    for (key, value) in table.iter_mut() {
        let path = format!("{path}.{}", key.get_ref());
        // A broker's own spelling starts with `log.`, and an unquoted one parses as nested tables.
        let matching = KAFKAS_KEYS.iter().filter(|(name, _)| path.ends_with(&format!(".{name}")));
        if let Some((name, ours)) =
            matching.max_by_key(|(name, _)| name.len()).filter(|_| !path.contains(KAFKAS_TABLE))
        {
            let prefix = if path.ends_with(&format!(".log.{name}")) { "log." } else { "" };
            return Err((
                key.span(),
                format!("`{prefix}{name}` is Kafka's spelling; write {ours}"),
            ));
        }
        respell_value(value, &path, variables)?;
    }
    Ok(())
}

fn respell_value(
    value: &mut Spanned<DeValue<'_>>,
    path: &str,
    variables: Variables,
) -> Result<(), Complaint> {
    let span = value.span();
    match value.get_mut() {
        DeValue::Table(table) => respell(table, path, variables),
        DeValue::Array(items) => {
            items.iter_mut().try_for_each(|item| respell_value(item, path, variables))
        }
        DeValue::String(text) => {
            let is_path =
                ["_dir", "_dirs", "_file", "_files"].iter().any(|end| path.ends_with(end));
            let spelled = match text.trim().strip_prefix('~').filter(|_| is_path) {
                Some(rest) if rest.is_empty() || rest.starts_with('/') => {
                    format!("${{HOME}}{rest}")
                }
                Some(_) => {
                    return Err((
                        span,
                        "`~` stands only for your own home; write the path out".into(),
                    ));
                }
                None if is_path => text.trim().to_owned(),
                None => text.to_string(),
            };
            *text = expand(&spelled, variables).map_err(|message| (span, message))?.into();
            Ok(())
        }
        _ => Ok(()),
    }
}

/// `${NAME}` and `${NAME:-default}`. `$${` is a literal `${`.
fn expand(mut text: &str, variables: Variables) -> Result<String, String> {
    let mut out = String::new();
    while let Some((before, after)) = text.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            (out, text) = (out + before + "${", after);
            continue;
        }
        let unclear = || {
            "`${` must begin a variable such as ${NAME}; write `$${` for the characters themselves"
                .to_owned()
        };
        let (inside, rest) = after.split_once('}').ok_or_else(unclear)?;
        let (name, default) =
            inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default)));
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        {
            return Err(unclear());
        }
        // An empty one would turn `s3://bucket/${PREFIX}` into another store without a word.
        let value =
            variables(name).filter(|value| !value.is_empty()).or(default.map(str::to_owned));
        let value = value.ok_or_else(|| {
            format!("the variable {name} is not set; set it, or write ${{{name}:-default}}")
        })?;
        (out, text) = (out + before + &value, rest);
    }
    Ok(out + text)
}
