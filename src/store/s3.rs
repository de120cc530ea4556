//! Builds the S3 client from the usual `AWS_*` variables.

use std::sync::Arc;
use std::time::Duration;

use object_store::ClientConfigKey;
use object_store::aws::{
    AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential, AwsCredentialProvider,
    Checksum,
};
use tokio::time::timeout;

use super::Options;
use super::cloud::{Cloud, Provider};
use super::explain::{Advice, explain};
use super::settings::{self, EndpointVariables, StorageClasses};
use super::transport::Transport;
use crate::base::{Error, Result};

const CREDENTIALS_TIMEOUT: Duration = Duration::from_secs(10);
const KEY_VARIABLES: &str = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
const ENDPOINT: EndpointVariables = EndpointVariables {
    variable: "AWS_ENDPOINT_URL",
    allow_http: "AWS_ALLOW_HTTP",
    credentials: KEY_VARIABLES,
};
const CLASSES: StorageClasses = StorageClasses {
    readable: &[
        "STANDARD",
        "STANDARD_IA",
        "ONEZONE_IA",
        "INTELLIGENT_TIERING",
        "GLACIER_IR",
        "REDUCED_REDUNDANCY",
    ],
    offline: &["GLACIER", "DEEP_ARCHIVE"],
};

impl Provider for AmazonS3 {
    type Client = Self;
    const ADVICE: Advice = Advice {
        credentials: "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the machine's role",
        permissions: "the bucket's policy",
    };

    fn client(&self) -> &Self {
        self
    }
}

/// The credentials that an S3 store would use, for another AWS service.
pub struct AwsCredentials(AwsCredentialProvider);

impl AwsCredentials {
    pub fn from_variables(variables: &[(String, String)]) -> Result<Self> {
        // Only a client gives its credentials out, and it needs a bucket's name, though not a bucket.
        let client =
            builder(variables)?.with_bucket_name("unused").build().map_err(Error::usage)?;
        Ok(Self(client.credentials().clone()))
    }

    pub async fn get(&self) -> Result<Arc<AwsCredential>> {
        let found = timeout(CREDENTIALS_TIMEOUT, self.0.get_credential()).await;
        let found = found.map_err(|_| Error::unavailable("no AWS credentials came in time"));
        let found = found.and_then(|it| it.map_err(|cause| explain(cause, &AmazonS3::ADVICE)));
        found.map_err(|error| {
            error.remedy(format_args!("set {KEY_VARIABLES}, or give the machine a role"))
        })
    }
}

pub fn open(
    bucket: &str,
    prefix: &str,
    variables: &[(String, String)],
    options: &Options,
) -> Result<Cloud<AmazonS3>> {
    let mut builder = builder(variables)?;
    if let Some(key) = settings::encryption_key(options)? {
        builder = builder.with_sse_kms_encryption(key.to_str().map_err(Error::usage)?);
    }
    let client = builder.with_bucket_name(bucket).build().map_err(Error::usage)?;
    Cloud::new(client, prefix, CLASSES.choose(options)?, options)
}

fn builder(variables: &[(String, String)]) -> Result<AmazonS3Builder> {
    // The store verifies CRC-64 on arrival, at a fraction of the cost of signing the payload.
    let mut builder = AmazonS3Builder::new()
        .with_client_options(settings::client_options())
        .with_retry(settings::retries())
        .with_http_connector(Transport::plain())
        .with_unsigned_payload(true)
        .with_checksum_algorithm(Checksum::CRC64NVME)
        // A bulk delete would report a denial inside a successful reply.
        .with_disable_bulk_delete(true);
    for (name, value) in settings::non_empty(variables) {
        if let Some(key) = name.strip_prefix("AWS_").and(name.to_ascii_lowercase().parse().ok()) {
            builder = builder.with_config(key, value);
        }
    }
    let is_set = |key| builder.get_config_value(&key).is_some();
    if !is_set(Key::AccessKeyId) {
        let ignored = ["AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_SHARED_CREDENTIALS_FILE"];
        let instead = "the variables that `aws configure export-credentials --format env` prints";
        settings::refuse_ignored(variables, &ignored, instead)?;
    }
    if !is_set(Key::AccessKeyId) && !is_set(Key::WebIdentityTokenFile) {
        settings::refuse_ignored(variables, &["AWS_ROLE_ARN"], "AWS_WEB_IDENTITY_TOKEN_FILE too")?;
    }
    check_endpoint(&builder).map(|()| builder)
}

fn check_endpoint(builder: &AmazonS3Builder) -> Result<()> {
    let value = |key| builder.get_config_value(&key);
    let Some(endpoint) = value(Key::S3Endpoint).or(value(Key::Endpoint)) else { return Ok(()) };
    let credential_sources: [&[Key]; 4] = [
        &[Key::AccessKeyId, Key::SecretAccessKey],
        &[Key::WebIdentityTokenFile, Key::RoleArn],
        &[Key::ContainerCredentialsRelativeUri],
        &[Key::ContainerCredentialsFullUri, Key::ContainerAuthorizationTokenFile],
    ];
    ENDPOINT.check(
        &endpoint,
        settings::is_on(value(Key::Client(ClientConfigKey::AllowHttp))),
        credential_sources.iter().any(|keys| keys.iter().all(|&key| value(key).is_some())),
    )
}
