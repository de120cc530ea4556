//! What the three clouds' clients are built from, and the checks that they share.

use std::time::Duration;

use hyper::header::HeaderValue;
use object_store::{BackoffConfig, ClientOptions, RetryConfig};

use super::Options;
use crate::base::{Error, Result};

/// Turns off the client's timeout, which would cut off a slow part. `Store` sets a deadline that
/// fits each call.
/// This process's variables.
pub fn environment() -> Vec<(String, String)> {
    let all = std::env::vars_os();
    all.filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok())).collect()
}

pub fn client_options() -> ClientOptions {
    ClientOptions::new().with_timeout_disabled().with_connect_timeout(Duration::from_secs(3))
}

/// Enough retries for a dropped connection. Callers back off and retry for longer failures.
pub fn retries() -> RetryConfig {
    RetryConfig {
        // The first pause is short, because the usual cause is a connection that the store dropped
        // after refusing a conditional write. The second is up to 300 ms.
        backoff: BackoffConfig {
            init_backoff: Duration::from_millis(5),
            base: 60.0,
            ..BackoffConfig::default()
        },
        max_retries: 2,
        retry_timeout: Duration::from_secs(5),
    }
}

/// The variables that have a value, trimmed: a value that was read from a file often ends in a
/// newline.
pub fn non_empty(variables: &[(String, String)]) -> impl Iterator<Item = (&str, &str)> {
    let all = variables.iter().map(|(name, value)| (name.as_str(), value.trim()));
    all.filter(|(_, value)| !value.is_empty())
}

/// Fails if any of the `ignored` variables is set. The cloud's own tools choose an identity by
/// them, but this client would silently use another identity.
pub fn refuse_ignored(
    variables: &[(String, String)],
    ignored: &[&str],
    instead: &str,
) -> Result<()> {
    match non_empty(variables).find(|(name, _)| ignored.contains(name)) {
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

/// The names of the variables that configure a custom endpoint, for error messages.
pub struct EndpointVariables {
    pub variable: &'static str,
    pub allow_http: &'static str,
    pub credentials: &'static str,
}

impl EndpointVariables {
    /// Checks a custom endpoint's URL, and requires explicit credentials. Without them the client
    /// would ask the instance-metadata address, and then send the machine's own credentials to a
    /// store outside its cloud.
    pub fn check(&self, url: &str, allows_http: bool, has_credentials: bool) -> Result<()> {
        let Self { variable, allow_http, credentials } = self;
        let has_no_secret = |url: &url::Url| url.query().is_none() && url.password().is_none();
        let parsed = url::Url::parse(url).ok().filter(has_no_secret);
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
pub struct StorageClasses {
    pub readable: &'static [&'static str],
    /// Objects in these must be restored before they can be read.
    pub offline: &'static [&'static str],
}

impl StorageClasses {
    /// The configured class, spelled as the cloud spells it. Fails if it is not a readable class.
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
    key.map(|key| header_value("storage.encryption_key", key.trim())).transpose()
}

/// Checks that the setting `name` can be sent as an HTTP header. The client panics on some values
/// that cannot.
pub fn header_value(name: &str, value: &str) -> Result<HeaderValue> {
    let legal = !value.is_empty() && value.chars().all(|c| c.is_ascii_graphic());
    HeaderValue::from_str(value).ok().filter(|_| legal).ok_or_else(|| {
        Error::usage(format_args!("{name} must be one word of ASCII; correct it, or leave it out"))
    })
}
