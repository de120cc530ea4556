//! Numbers as messages and reports show them.

/// Such as "1 segment" or "2 segments".
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// In UTC, rounded up to the second.
pub fn date(time: super::Timestamp) -> String {
    jiff::Timestamp::from_second(time.0.saturating_add(999) / 1000)
        .map_or_else(|_| time.to_string(), |at| at.to_string())
}

/// The first few names, and how many more there are.
pub fn some_of(names: &[impl std::fmt::Display]) -> String {
    const SHOWN: usize = 5;
    let shown = Vec::from_iter(names.iter().take(SHOWN).map(ToString::to_string)).join(", ");
    match names.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
