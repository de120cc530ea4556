//! The formats of an archived segment, and the extensions that tell them apart.

/// How a segment is stored, which its object's extension shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SegmentFormat {
    One,
    Two,
    /// Format 2, with each piece encrypted.
    Encrypted,
}

impl SegmentFormat {
    pub const ALL: [Self; 3] = [Self::One, Self::Two, Self::Encrypted];

    pub const fn extension(self) -> &'static str {
        match self {
            Self::One => "log",
            Self::Two => "log.zst",
            Self::Encrypted => "log.enc",
        }
    }

    /// The format of the object or file with this name. `None` if it is no segment.
    pub fn of_name(name: &str) -> Option<Self> {
        let ends_name = |format: &Self| {
            name.strip_suffix(format.extension()).is_some_and(|stem| stem.ends_with('.'))
        };
        Self::ALL.into_iter().find(ends_name)
    }
}

/// Whether `key` names a segment's object, in any format.
pub fn is_segment(key: &str) -> bool {
    SegmentFormat::of_name(key).is_some()
}
