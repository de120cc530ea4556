//! Builds the Google Cloud Storage client from the usual `GOOGLE_*` variables.

use async_trait::async_trait;
use hyper::header::AUTHORIZATION;
use hyper::{Method, Request};
use object_store::ClientConfigKey;
use object_store::client::{HttpClient, HttpConnector, HttpRequestBody};
use object_store::gcp::{GoogleCloudStorage, GoogleCloudStorageBuilder, GoogleConfigKey as Key};
use url::Url;

use super::Options;
use super::cloud::{Cloud, Provider, generic_error, send};
use super::explain::{Advice, status};
use super::settings::{self, EndpointVariables, StorageClasses};
use super::transport::{Transport, has_parameter};
use crate::base::{Error, Result};

const ENDPOINT: EndpointVariables = EndpointVariables {
    variable: "GOOGLE_BASE_URL",
    allow_http: "GOOGLE_ALLOW_HTTP",
    credentials: "GOOGLE_APPLICATION_CREDENTIALS or GOOGLE_BEARER_TOKEN",
};
/// Unlike the archive classes of S3 and Azure, `ARCHIVE` can be read at once.
const CLASSES: StorageClasses =
    StorageClasses { readable: &["STANDARD", "NEARLINE", "COLDLINE", "ARCHIVE"], offline: &[] };

pub struct Gcs {
    client: GoogleCloudStorage,
    http: HttpClient,
    /// Where the JSON API lists the bucket's objects.
    objects: Url,
}

#[async_trait]
impl Provider for Gcs {
    type Client = GoogleCloudStorage;
    const ADVICE: Advice = Advice {
        credentials: "GOOGLE_APPLICATION_CREDENTIALS, or the machine's service account",
        permissions: "the bucket's IAM roles (replacing an object needs storage.objects.delete)",
    };

    fn client(&self) -> &GoogleCloudStorage {
        &self.client
    }

    async fn has_soft_deleted(&self, prefix: &str) -> object_store::Result<bool> {
        let token = &self.client.credentials().get_credential().await?.bearer;
        if token.is_empty() {
            // This is an emulator. Its address is only in the credentials file, so it cannot be
            // asked.
            return Ok(false);
        }
        let mut url = self.objects.clone();
        url.query_pairs_mut().extend_pairs([("softDeleted", "true"), ("prefix", prefix)]);
        let request = Request::get(url.as_str()).header(AUTHORIZATION, format!("Bearer {token}"));
        match send(&self.http, request.body(HttpRequestBody::empty()).map_err(generic_error)?).await
        {
            // A bucket without a soft delete policy refuses this listing.
            Err(cause) if status(&cause) == Some(400) => Ok(false),
            listing => {
                let listing: serde_json::Value =
                    serde_json::from_str(&listing?).map_err(generic_error)?;
                Ok(listing["items"].get(0).is_some())
            }
        }
    }
}

pub fn open(
    bucket: &str,
    prefix: &str,
    variables: &[(String, String)],
    options: &Options,
) -> Result<Cloud<Gcs>> {
    let mut builder = GoogleCloudStorageBuilder::new()
        .with_client_options(settings::client_options())
        .with_retry(settings::retries())
        .with_http_connector(transport(options)?);
    for (name, value) in settings::non_empty(variables) {
        let key = name.strip_prefix("GOOGLE_").and(name.to_ascii_lowercase().parse().ok());
        builder = match key {
            // The client would take the secret for a file name, and print it in its error.
            Some(Key::ApplicationCredentials | Key::ServiceAccount) if value.contains('{') => {
                return Err(Error::usage(format_args!(
                    "{name} must name a file; the key itself goes in GOOGLE_SERVICE_ACCOUNT_KEY"
                )));
            }
            Some(Key::BearerToken) => {
                settings::header_value(name, value)?;
                builder.with_bearer_token(value)
            }
            Some(Key::BaseUrl) => builder.with_base_url(value.trim_end_matches('/')),
            Some(key) => builder.with_config(key, value),
            None => builder,
        };
    }
    check_endpoint(&builder)?;
    let value = |key| builder.get_config_value(&key);
    let ignored = ["GOOGLE_IMPERSONATE_SERVICE_ACCOUNT"];
    settings::refuse_ignored(variables, &ignored, ENDPOINT.credentials)?;
    let base = value(Key::BaseUrl).unwrap_or_else(|| "https://storage.googleapis.com".into());
    let objects = Url::parse(&format!("{base}/storage/v1/b/{bucket}/o")).map_err(Error::usage)?;
    let mut http_options = settings::client_options();
    for (name, value) in
        settings::non_empty(variables).filter(|(name, _)| name.starts_with("GOOGLE_"))
    {
        if let Ok(Key::Client(key)) = name.to_ascii_lowercase().parse() {
            http_options = http_options.with_config(key, value);
        }
    }
    let http = Transport::plain().connect(&http_options).map_err(Error::usage)?;
    let client = builder.with_bucket_name(bucket).build().map_err(|cause| {
        Error::usage(cause).remedy(
            "GOOGLE_APPLICATION_CREDENTIALS must name a JSON file of type service_account or \
             authorized_user",
        )
    })?;
    Cloud::new(Gcs { client, http, objects }, prefix, CLASSES.choose(options)?, options)
}

fn check_endpoint(builder: &GoogleCloudStorageBuilder) -> Result<()> {
    let value = |key| builder.get_config_value(&key);
    let Some(endpoint) = value(Key::BaseUrl) else { return Ok(()) };
    let credential_sources = [
        Key::ApplicationCredentials,
        Key::ServiceAccount,
        Key::ServiceAccountKey,
        Key::BearerToken,
    ];
    ENDPOINT.check(
        &endpoint,
        settings::is_on(value(Key::Client(ClientConfigKey::AllowHttp))),
        credential_sources.into_iter().any(|key| value(key).is_some()),
    )
}

/// A transport that adds the encryption key to the two requests that create an object.
fn transport(options: &Options) -> Result<Transport> {
    let Some(key) = settings::encryption_key(options)? else { return Ok(Transport::plain()) };
    let parts: Vec<_> = key.to_str().unwrap_or_default().split('/').collect();
    if !matches!(parts[..], ["projects", _, "locations", _, "keyRings", _, "cryptoKeys", _]) {
        return Err(Error::usage(
            "write storage.encryption_key as \
             projects/PROJECT/locations/LOCATION/keyRings/RING/cryptoKeys/KEY",
        ));
    }
    Ok(Transport::amending(move |request| {
        let is_single_put = request.method() == Method::PUT && request.uri().query().is_none();
        if is_single_put || has_parameter(request, "uploads=") {
            request.headers_mut().insert("x-goog-encryption-kms-key-name", key.clone());
        }
        Ok(())
    }))
}
