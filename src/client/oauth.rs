//! Gets access tokens by OAuth's client credentials grant (RFC 6749, section 4.4).

use std::error::Error as _;
use std::sync::Mutex;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use reqwest::redirect::Policy;
use serde_json::Value;
use tokio::time::Instant;
use tokio_rustls::rustls::ClientConfig;
use url::Url;
use url::form_urlencoded::byte_serialize;

use super::SecretSource;
use crate::base::{Error, Result, lock};
use crate::protocol::Secret;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_LEN: usize = 1 << 20;

/// An identity provider's token endpoint, and the last token from it.
pub struct TokenEndpoint {
    http: reqwest::Client,
    url: Url,
    client_id: String,
    client_secret: SecretSource,
    scope: Option<String>,
    /// The token, and until when it is reused.
    cached: Mutex<Option<(Secret, Instant)>>,
}

impl TokenEndpoint {
    /// `tls` is `None` for an `http` URL.
    pub fn new(
        url: Url,
        tls: Option<ClientConfig>,
        client_id: String,
        client_secret: SecretSource,
        scope: Option<String>,
    ) -> Result<Self> {
        // A redirect, or an HTTP proxy from the environment, could show the secret to another host.
        let builder = reqwest::Client::builder().timeout(TIMEOUT).redirect(Policy::none());
        let builder = match tls {
            Some(tls) => builder.tls_backend_preconfigured(tls),
            None => builder.no_proxy().tls_certs_only([]),
        };
        let http = builder.build().map_err(|cause| Error::usage(describe_http_error(cause)))?;
        Ok(Self { http, url, client_id, client_secret, scope, cached: Mutex::default() })
    }

    /// A token that has at least half of its lifetime left.
    pub(super) async fn token(&self) -> Result<Secret> {
        let now = Instant::now();
        if let Some((token, _)) = lock(&self.cached).clone().filter(|(_, until)| now < *until) {
            return Ok(token);
        }
        let (token, lifetime) =
            self.request().await.map_err(|error| error.at("cluster.sasl.token_url"))?;
        *lock(&self.cached) = now.checked_add(lifetime / 2).map(|until| (token.clone(), until));
        Ok(token)
    }

    pub(super) fn forget_token(&self) {
        lock(&self.cached).take();
    }

    /// Returns a new token, and its lifetime. That is zero if the endpoint does not say.
    async fn request(&self) -> Result<(Secret, Duration)> {
        let encode = |text: &str| byte_serialize(text.as_bytes()).collect::<String>();
        let secret = self.client_secret.get().await?;
        let form = [("grant_type", Some("client_credentials")), ("scope", self.scope.as_deref())];
        let request = (self.http.post(self.url.clone()))
            .basic_auth(encode(&self.client_id), Some(encode(&secret.0)))
            .header("accept", "application/json")
            .form(&form);
        let reply =
            request.send().await.map_err(|cause| Error::unavailable(describe_http_error(cause)))?;
        let status = reply.status();
        let body = Limited::new(reqwest::Body::from(reply), MAX_REPLY_LEN).collect().await;
        let body =
            body.map_err(|cause| Error::unavailable(format!("its reply failed: {cause}")))?;
        let fields: Value = serde_json::from_slice(&body.to_bytes()).unwrap_or_default();
        // Nothing of the body is quoted, since it could echo the secret.
        match fields["access_token"].as_str() {
            _ if status.is_server_error() || status.as_u16() == 429 => {
                Err(Error::unavailable(format_args!("it answers {status}")))
            }
            Some(token) if status.is_success() => {
                let lifetime = Duration::from_secs(fields["expires_in"].as_u64().unwrap_or(0));
                Ok((Secret(token.to_owned()), lifetime))
            }
            _ => Err(Error::refused(format_args!("it answers {status}, with no access_token"))
                .remedy("check the URL, client_id, client_secret and scope")),
        }
    }
}

/// The error with its causes, which its own message leaves out.
pub fn describe_http_error(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}"))
}
