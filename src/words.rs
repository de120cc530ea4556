//! Numbers as messages and reports show them.

pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// A range that is not empty.
pub fn span(offsets: &std::ops::Range<crate::format::Offset>) -> String {
    format!("offsets {} to {}", offsets.start, offsets.end + -1)
}
