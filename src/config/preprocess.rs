//! A pass over the parsed file before it is deserialized. It expands `${VAR}` and `~`, and rejects
//! Kafka's config names with a hint at Frostline's key.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// The byte range in the file that is wrong, and the message.
pub type SpannedError = (Range<usize>, String);

/// Looks up an environment variable.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The one table in which Kafka's own config names are valid.
const KAFKA_CONFIG_TABLE: &str = "topic_defaults";

/// Kafka's config names, each with what to write instead.
const KAFKA_KEY_HINTS: &[(&str, &str)] = &[
    ("retention.ms", "`retention` under [[topics]], with a unit, such as \"7d\""),
    ("retention.hours", "`retention` under [[topics]], with a unit, such as \"7d\""),
    ("retention.minutes", "`retention` under [[topics]], with a unit, such as \"7d\""),
    ("retention.bytes", "`retention_bytes` under [[topics]]"),
    ("cleanup.policy", "`cleanup` under [[topics]]"),
    ("delete.retention.ms", "`delete_retention` under [[topics]], with a unit, such as \"1d\""),
    ("min.cleanable.dirty.ratio", "`min_cleanable_dirty_ratio` under [[topics]]"),
    ("min.compaction.lag.ms", "`min_compaction_lag` under [[topics]], with a unit"),
    ("max.compaction.lag.ms", "`max_compaction_lag` under [[topics]], with a unit"),
    (
        "local.retention.ms",
        "`local_retention` under [[topics]], or this key under [embedded.topic_defaults]",
    ),
    (
        "local.retention.bytes",
        "`local_retention_bytes` under [[topics]], or this key under [embedded.topic_defaults]",
    ),
    ("segment.bytes", "it on the broker, or under [embedded.topic_defaults]"),
    ("segment.ms", "it on the broker, or under [embedded.topic_defaults]"),
    ("dirs", "`log_dirs` under [offload]"),
    ("dir", "`log_dirs` under [offload]"),
    ("bootstrap.servers", "`bootstrap` under [cluster], or `upstream` under [serve]"),
    ("security.protocol", "the tables `tls` and `sasl` under [cluster]"),
    ("sasl.jaas.config", "`username` and `password_file` under [cluster.sasl]"),
    ("ssl.truststore.location", "`ca_file` under [cluster.tls], with a file in PEM form"),
    (
        "ssl.keystore.location",
        "`cert_file` and `key_file` under [cluster.tls], with files in PEM form",
    ),
    ("listeners", "`listen` under [serve]"),
    ("advertised.listeners", "`advertise` under [serve]"),
];

/// `path` holds the keys that lead to `table`.
pub fn preprocess_table(
    table: &mut DeTable<'_>,
    path: &str,
    variables: Variables,
) -> Result<(), SpannedError> {
    for (key, value) in table.iter_mut() {
        let path = format!("{path}.{}", key.get_ref());
        // Matches by suffix, because a broker's config names start with `log.`, and an unquoted
        // dotted name parses as nested tables.
        let matching =
            KAFKA_KEY_HINTS.iter().filter(|(name, _)| path.ends_with(&format!(".{name}")));
        if let Some((name, hint)) = matching
            .max_by_key(|(name, _)| name.len())
            .filter(|_| !path.contains(KAFKA_CONFIG_TABLE))
        {
            let prefix = if path.ends_with(&format!(".log.{name}")) { "log." } else { "" };
            return Err((
                key.span(),
                format!("`{prefix}{name}` is Kafka's spelling; write {hint}"),
            ));
        }
        preprocess_value(value, &path, variables)?;
    }
    Ok(())
}

fn preprocess_value(
    value: &mut Spanned<DeValue<'_>>,
    path: &str,
    variables: Variables,
) -> Result<(), SpannedError> {
    let span = value.span();
    match value.get_mut() {
        DeValue::Table(table) => preprocess_table(table, path, variables),
        DeValue::Array(items) => {
            items.iter_mut().try_for_each(|item| preprocess_value(item, path, variables))
        }
        DeValue::String(text) => {
            let is_path =
                ["_dir", "_dirs", "_file", "_files"].iter().any(|end| path.ends_with(end));
            let unexpanded = match text.trim().strip_prefix('~').filter(|_| is_path) {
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
            *text =
                expand(&unexpanded, variables).map_err(|message| (span.clone(), message))?.into();
            if is_path && text.is_empty() {
                return Err((span, "the path is empty; write one, or remove the key".into()));
            }
            Ok(())
        }
        _ => Ok(()),
    }
}

/// Expands `${NAME}` and `${NAME:-default}`. `$${` is a literal `${`.
fn expand(mut text: &str, variables: Variables) -> Result<String, String> {
    let mut out = String::new();
    while let Some((before, after)) = text.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            out = out + before + "${";
            text = after;
            continue;
        }
        let bad_syntax = || {
            "`${` must begin a variable such as ${NAME}; write `$${` for the characters themselves"
                .to_owned()
        };
        let (inside, rest) = after.split_once('}').ok_or_else(bad_syntax)?;
        let (name, default) =
            inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default)));
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        {
            return Err(bad_syntax());
        }
        // An empty variable counts as unset, or `s3://bucket/${PREFIX}` would silently name another
        // store.
        let value =
            variables(name).filter(|value| !value.is_empty()).or(default.map(str::to_owned));
        let value = value.ok_or_else(|| {
            format!("the variable {name} is not set; set it, or write ${{{name}:-default}}")
        })?;
        out = out + before + &value;
        text = rest;
    }
    Ok(out + text)
}
