//! One error type, classified by what the caller should do next.

use std::fmt::{self, Display};
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;

use futures::FutureExt;
use tokio::task::JoinError;

/// The result of anything that can fail in Frostline.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The failure may be temporary. Try again later.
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
    /// Frostline itself has failed, for example by a panic. Trying again may not help.
    Internal,
}

type Source = Arc<dyn std::error::Error + Send + Sync>;

/// A failure, with a message that names the place and the remedy.
///
/// The message is complete in itself. If another error was the cause, `source` returns that too.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    source: Option<Source>,
}

impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

/// What an `Error` is made from: a text, or another error, which it keeps as its source.
pub trait Reason: Display + Sized {
    fn into_source(self) -> Option<Source> {
        None
    }
}

impl<T: AsRef<str> + Display + ?Sized> Reason for &T {}
impl Reason for String {}
impl Reason for fmt::Arguments<'_> {}

/// Lets errors of these types be a `Reason`. A task's `JoinError` is left out on purpose: `?` turns
/// it into `ErrorKind::Internal`.
macro_rules! keep_as_source {
    ($($error:ty),* $(,)?) => {$(
        impl $crate::base::Reason for $error {
            fn into_source(self) -> Option<std::sync::Arc<dyn std::error::Error + Send + Sync>> {
                Some(std::sync::Arc::new(self))
            }
        }
    )*};
}
pub(crate) use keep_as_source;

keep_as_source!(
    Error,
    super::topic_name::InvalidTopicName,
    std::io::Error,
    std::num::ParseIntError,
    std::num::TryFromIntError,
    serde_json::Error,
    globset::Error,
    hyper::header::ToStrError,
    kafka_protocol::ResponseError,
    object_store::Error,
    object_store::path::Error,
    tokio_rustls::rustls::Error,
    url::ParseError,
);

impl Error {
    pub(crate) fn new(kind: ErrorKind, reason: impl Reason) -> Self {
        Self { kind, message: reason.to_string(), source: reason.into_source() }
    }

    pub(crate) fn unavailable(reason: impl Reason) -> Self {
        Self::new(ErrorKind::Unavailable, reason)
    }

    pub(crate) fn damaged(reason: impl Reason) -> Self {
        Self::new(ErrorKind::Damaged, reason)
    }

    pub(crate) fn refused(reason: impl Reason) -> Self {
        Self::new(ErrorKind::Refused, reason)
    }

    pub(crate) fn usage(reason: impl Reason) -> Self {
        Self::new(ErrorKind::Usage, reason)
    }

    pub(crate) fn internal(reason: impl Reason) -> Self {
        Self::new(ErrorKind::Internal, reason)
            .remedy("this is a bug in Frostline, so please report it")
    }

    /// What to do next.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Puts the file, object or partition in front of the message.
    pub(crate) fn at(self, place: impl Display) -> Self {
        Self { message: format!("{place}: {self}"), ..self }
    }

    /// Puts what the user should do after the message.
    pub(crate) fn remedy(self, remedy: impl Display) -> Self {
        Self { message: format!("{self}; {remedy}"), ..self }
    }

    /// Keeps `source` as the cause, for a message that was written around it.
    pub(crate) fn caused_by(
        self,
        source: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        Self { source: Some(source.into().into()), ..self }
    }
}

impl From<JoinError> for Error {
    fn from(cause: JoinError) -> Self {
        match cause.is_panic() {
            true => Self::internal(cause.to_string()),
            false => Self::unavailable("the process is stopping"),
        }
    }
}

/// Turns a panic into an `Internal` error. For a task whose result others wait for without holding
/// its `JoinHandle`.
pub async fn catch_panic<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let caught = AssertUnwindSafe(work).catch_unwind().await;
    caught.unwrap_or_else(|_| Err(Error::internal("a task panicked, as the log shows")))
}

/// Adds the action and the path that `io::Error` leaves out.
pub trait IoContext<T> {
    /// Makes the error "cannot `action` `path`: ...", with a kind and a remedy that fit the cause.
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
                .caused_by(cause)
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

#[cfg(test)]
mod tests {
    use std::error::Error as _;
    use std::io;

    use super::*;

    #[test]
    fn adding_a_place_or_a_remedy_keeps_the_source() {
        let cause = || io::Error::from(io::ErrorKind::PermissionDenied);
        let with_path = Err::<(), _>(cause()).doing("open", Path::new("a.log")).unwrap_err();
        for error in [with_path, Error::refused(cause())] {
            let error = error.at("orders-0").remedy("try this");
            let source = error.source().unwrap().downcast_ref::<io::Error>().unwrap();
            assert_eq!(source.kind(), io::ErrorKind::PermissionDenied);
        }
        assert!(Error::refused("a text").source().is_none());
    }

    #[tokio::test]
    async fn a_panic_is_a_bug_and_not_an_outage() {
        let joined = Error::from(tokio::spawn(async { panic!("boom") }).await.unwrap_err());
        assert!(joined.to_string().contains("boom"), "{joined}");
        let caught = catch_panic::<()>(async { panic!("boom") }).await.unwrap_err();
        assert_eq!([joined.kind(), caught.kind()], [ErrorKind::Internal; 2]);
    }
}
