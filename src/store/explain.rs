//! Turns a cloud's error into a kind and a remedy.

use object_store::Error as Cause;

use crate::base::{Error, ErrorKind};

/// What an error tells the user to check in one cloud. Each text follows the word "check".
pub struct Advice {
    pub credentials: &'static str,
    pub permissions: &'static str,
}

/// The HTTP status of the store's reply, if it replied. It is parsed from the error's text, because
/// `object_store` keeps the type that holds it private, and reports a listing's failures as
/// `Generic`.
pub fn status(cause: &Cause) -> Option<u16> {
    cause.to_string().split_once("status code: ")?.1.get(..3)?.parse().ok()
}

/// Keeps `cause` as the source unless the store answered. A store's reply can repeat the access key
/// and the request's signature, which must not reach a log.
pub fn explain(cause: Cause, advice: &Advice) -> Error {
    let error = classify(&cause, advice);
    if quotes_reply(&cause) { error } else { error.caused_by(cause) }
}

fn quotes_reply(cause: &Cause) -> bool {
    status(cause).is_some() || cause.to_string().contains("<Code>")
}

fn classify(cause: &Cause, advice: &Advice) -> Error {
    let Advice { credentials, permissions } = advice;
    let causes = std::iter::successors(Some(cause as &dyn std::error::Error), |&e| e.source());
    let text = cause.to_string();
    let root = causes.last().map(ToString::to_string).unwrap_or_default();
    let status = status(cause);
    let code = element(&text, "Code").filter(|code| code.len() <= 100).unwrap_or("no reason given");
    let is_permanent = matches!(status, Some(400..=404 | 409));
    let refusal_mentions = |word| is_permanent && code.to_ascii_lowercase().contains(word);
    // The text includes the object's key. Each phrase has a space, so no topic name can match it.
    if ["token request", "/latest/api/token "].iter().any(|words| text.contains(words)) {
        let kind = if is_permanent { ErrorKind::Refused } else { ErrorKind::Unavailable };
        let message = format_args!("cannot get credentials: {root:.300}; check {credentials}");
        return Error::new(kind, message);
    }
    let refusal = match code {
        "NoSuchBucket" => "the bucket does not exist; create it, or correct the store URL".into(),
        "ContainerNotFound" => "the container does not exist; create it, or correct the store URL \
                                or AZURE_STORAGE_ACCOUNT"
            .into(),
        "InvalidObjectState" | "BlobArchived" | "BlobBeingRehydrated" => format!(
            "it is in an offline storage class ({code}); restore it, and remove the lifecycle \
             rule that moved it"
        ),
        "InvalidStorageClass" | "BlobAccessTierNotSupportedForAccountType" => {
            format!("the store lacks that storage class ({code}); change storage.class")
        }
        "BlobImmutableDueToPolicy"
        | "BlobImmutableDueToLegalHold"
        | "RetentionPolicyNotMet"
        | "ObjectUnderActiveHold" => format!(
            "the store forbids changing it ({code}); manifests are rewritten, so use a bucket \
             without a retention lock"
        ),
        _ if (refusal_mentions("kms") || refusal_mentions("encryption"))
            && !refusal_mentions("throttl") =>
        {
            format!(
                "the store cannot use the encryption key ({code}); check storage.encryption_key, and \
             that the key is enabled and may be used"
            )
        }
        _ if status == Some(401) || BAD_CREDENTIALS.contains(&code) => {
            format!("the store rejects the credentials ({code}); check {credentials}")
        }
        _ if status == Some(403) => {
            format!("the store denies access ({code}); check the credentials and {permissions}")
        }
        _ => {
            return match cause {
                Cause::NotFound { .. } if NO_SUCH_OBJECT.contains(&code) => {
                    Error::new(ErrorKind::Missing, "it does not exist")
                }
                Cause::NotFound { .. } => Error::unavailable(format_args!(
                    "something answered 404 ({code}), but not as the store does for a missing \
                     object; check the endpoint, and any gateway in front of it"
                )),
                Cause::AlreadyExists { .. } | Cause::Precondition { .. } => {
                    Error::new(ErrorKind::Conflict, "another writer changed it first")
                }
                _ if status == Some(429) => Error::unavailable(format_args!(
                    "the store limits the rate of requests ({code}); if that lasts, look for \
                     other writers of this object, or raise storage.timeout"
                )),
                _ if quotes_reply(cause) => Error::unavailable(format_args!(
                    "the store answered {} ({code}): {:.300}",
                    status.map_or("with an error".to_owned(), |status| status.to_string()),
                    element(&text, "Message").unwrap_or("it gave no message").trim(),
                )),
                _ if text.contains(&root) => Error::unavailable(format_args!("{text:.600}")),
                _ => Error::unavailable(format_args!(
                    "cannot reach the store: {root:.200}; check the endpoint and the network \
                     ({text:.400})"
                )),
            };
        }
    };
    Error::refused(refusal)
}

/// A gateway with no route answers 404 too, so only these codes show that an object is absent.
const NO_SUCH_OBJECT: &[&str] = &["NoSuchKey", "NoSuchVersion", "NoSuchUpload", "BlobNotFound"];

const BAD_CREDENTIALS: &[&str] = &[
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "ExpiredToken",
    "InvalidToken",
    "AuthenticationFailed",
];

/// One element of an XML error reply. Messages quote only `Code` and `Message`, because the rest of
/// the reply can repeat the access key, the session token and the signature.
fn element<'a>(reply: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = reply.split_once(&format!("<{name}>"))?;
    rest.split_once('<').map(|(text, _)| text)
}
