//! What the three clouds' clients are built from, and the checks that they share.

use std::time::Duration;

use hyper::header::HeaderValue;
use object_store::{BackoffConfig, ClientOptions, RetryConfig};

use super::Options;
use crate::base::{Error, Result};

/// `Store` sets a deadline that fits each call. The client's own would cut off a slow part.
pub fn client_options() -> ClientOptions {
    ClientOptions::new().with_timeout_disabled().with_connect_timeout(Duration::from_secs(3))
}

/// Enough for a dropped connection. Callers back off and retry for anything longer.
pub fn retries() -> RetryConfig {
    RetryConfig {
        backoff: BackoffConfig::default(),
        max_retries: 2,
        retry_timeout: Duration::from_secs(5),
    }
}

/// The variables that have a value. One that was read from a file often ends in a newline.
pub fn given(variables: &[(String, String)]) -> impl Iterator<Item = (&str, &str)> {
    let all = variables.iter().map(|(name, value)| (name.as_str(), value.trim()));
    all.filter(|(_, value)| !value.is_empty())
}

/// The cloud's own tools choose an identity by these variables, and this client would use another.
pub fn refuse_ignored(
    variables: &[(String, String)],
    ignored: &[&str],
    instead: &str,
) -> Result<()> {
    match given(variables).find(|(name, _)| ignored.contains(name)) {
        Some((name, _)) => Err(Error::usage(format_args!(
            "Frostline cannot honour {name}, and would act as another identity; unset it, or set {instead}"
        ))),
        None => Ok(()),
    }
}

pub fn is_on(flag: Option<String>) -> bool {
    flag.is_some_and(|flag| {
        ["1", "true", "on", "yes", "y"].contains(&flag.to_ascii_lowercase().as_str())
    })
}

/// An address other than the cloud's own, and the variables that errors about it name.
pub struct Endpoint {
    pub variable: &'static str,
    pub allow_http: &'static str,
    pub credentials: &'static str,
}

impl Endpoint {
    /// Without credentials the client would ask the instance-metadata address, and then send the
    /// machine's own role to a store that is not its cloud's.
    pub fn check(&self, url: &str, allows_http: bool, has_credentials: bool) -> Result<()> {
        let Self { variable, allow_http, credentials } = self;
        let plain = |url: &url::Url| url.query().is_none() && url.password().is_none();
        let parsed = url::Url::parse(url).ok().filter(plain);
        match parsed.filter(|_| url.parse::<hyper::Uri>().is_ok()).as_ref().map(url::Url::scheme) {
            Some("http") if !allows_http => Err(Error::usage(format_args!(
                "{variable} is plain HTTP; use https://, or set {allow_http}=true"
            ))),
            Some("http" | "https") if has_credentials => Ok(()),
            Some("http" | "https") => Err(Error::refused(format_args!(
                "{variable} is set but credentials are missing; set {credentials}"
            ))),
            _ => Err(Error::usage(format_args!("{variable} must look like https://HOST[:PORT]"))),
        }
    }
}

/// A cloud's storage classes.
pub struct Classes {
    pub readable: &'static [&'static str],
    /// Objects in these must be restored before they can be read.
    pub offline: &'static [&'static str],
}

impl Classes {
    /// The chosen class, in the cloud's own case.
    pub fn choose(&self, options: &Options) -> Result<Option<&'static str>> {
        let Some(class) = &options.storage_class else { return Ok(None) };
        let find = |names: &[&'static str]| {
            names.iter().copied().find(|name| name.eq_ignore_ascii_case(class.trim()))
        };
        let cause = match (find(self.readable), find(self.offline)) {
            (Some(name), _) => return Ok(Some(name)),
            (None, Some(_)) => "cannot be read at once, so consumers could not replay it",
            (None, None) => "is not a class of this store",
        };
        let choices = self.readable.join(", ");
        Err(Error::usage(format_args!("storage.class {class:?} {cause}; use one of {choices}")))
    }
}

pub fn encryption_key(options: &Options) -> Result<Option<HeaderValue>> {
    let key = options.encryption_key.as_deref();
    key.map(|key| header("storage.encryption_key", key.trim())).transpose()
}

/// The client panics on some values that cannot be sent.
pub fn header(name: &str, value: &str) -> Result<HeaderValue> {
    let legal = !value.is_empty() && value.chars().all(|c| c.is_ascii_graphic());
    HeaderValue::from_str(value).ok().filter(|_| legal).ok_or_else(|| {
        Error::usage(format_args!("{name} must be one word of ASCII; correct it, or leave it out"))
    })
}
