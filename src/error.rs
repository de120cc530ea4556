//! One error type, classified by what the caller should do next.

use std::fmt::Display;
use std::path::Path;

/// The result of anything that can fail in Frostline.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// It may pass by itself. Try again later.
    Unavailable,
    /// The file or object does not exist.
    Missing,
    /// Another writer came first. Read again, then decide again.
    Conflict,
    /// Stored bytes are wrong. Another copy is needed.
    Damaged,
    /// An operator must act, for example on a permission.
    Refused,
    /// This release cannot work with that store or format.
    Unsupported,
    /// A flag or setting is wrong.
    Usage,
}

/// A failure, with a message that names the place and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub(crate) fn unavailable(message: impl Display) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub(crate) fn damaged(message: impl Display) -> Self {
        Self::new(ErrorKind::Damaged, message)
    }

    pub(crate) fn refused(message: impl Display) -> Self {
        Self::new(ErrorKind::Refused, message)
    }

    pub(crate) fn usage(message: impl Display) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    /// What to do next.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn at(self, place: impl Display) -> Self {
        Self::new(self.kind, format_args!("{place}: {self}"))
    }

    pub(crate) fn remedy(self, remedy: impl Display) -> Self {
        Self::new(self.kind, format_args!("{self}; {remedy}"))
    }
}

/// Adds the action and the path that `io::Error` leaves out.
pub trait IoContext<T> {
    fn doing(self, action: &str, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for std::io::Result<T> {
    fn doing(self, action: &str, path: &Path) -> Result<T> {
        use std::io::ErrorKind as Io;
        self.map_err(|cause| {
            let (kind, remedy) = match cause.kind() {
                Io::NotFound | Io::NotADirectory => (ErrorKind::Missing, "; check the path"),
                Io::PermissionDenied | Io::ReadOnlyFilesystem => {
                    (ErrorKind::Refused, "; give Frostline's user access to it")
                }
                Io::StorageFull | Io::QuotaExceeded | Io::FileTooLarge => {
                    (ErrorKind::Unavailable, "; free space on that disk")
                }
                _ => (ErrorKind::Unavailable, ""),
            };
            Error::new(kind, format_args!("cannot {action} {}: {cause}{remedy}", path.display()))
        })
    }
}

/// Turns "does not exist" into `None`.
pub trait IfPresent<T> {
    fn if_present(self) -> Result<Option<T>>;
}

impl<T> IfPresent<T> for Result<T> {
    fn if_present(self) -> Result<Option<T>> {
        match self {
            Err(error) if error.kind == ErrorKind::Missing => Ok(None),
            other => other.map(Some),
        }
    }
}
