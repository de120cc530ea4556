//! Builds the S3 client from the usual `AWS_*` variables.

use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key, Checksum};
use object_store::{BackoffConfig, ClientConfigKey, ClientOptions, RetryConfig};

use super::cloud::Cloud;
use crate::error::{Error, Result};

pub fn open(bucket: &str, prefix: &str, variables: &[(String, String)]) -> Result<Cloud<AmazonS3>> {
    // `Store` sets a deadline that fits each call. The client's own would cut off a slow part.
    let options =
        ClientOptions::new().with_timeout_disabled().with_connect_timeout(Duration::from_secs(3));
    // Enough for a dropped connection. Callers back off and retry for anything longer.
    let retry = RetryConfig {
        backoff: BackoffConfig::default(),
        max_retries: 2,
        retry_timeout: Duration::from_secs(5),
    };
    // The store verifies CRC-64 on arrival, at a fraction of the cost of signing the payload.
    let mut builder = AmazonS3Builder::new()
        .with_client_options(options)
        .with_retry(retry)
        .with_unsigned_payload(true)
        .with_checksum_algorithm(Checksum::CRC64NVME);
    for (name, value) in variables.iter().filter(|(_, value)| !value.is_empty()) {
        if let Some(key) = name.strip_prefix("AWS_").and(name.to_ascii_lowercase().parse().ok()) {
            builder = builder.with_config(key, value);
        }
    }
    check_endpoint(&builder)?;
    Cloud::new(builder.with_bucket_name(bucket).build().map_err(Error::usage)?, prefix)
}

fn check_endpoint(builder: &AmazonS3Builder) -> Result<()> {
    let value = |key| builder.get_config_value(&key);
    let Some(endpoint) = value(Key::S3Endpoint).or(value(Key::Endpoint)) else { return Ok(()) };
    let scheme = url::Url::parse(&endpoint).map(|url| url.scheme().to_owned()).unwrap_or_default();
    let allows_http = value(Key::Client(ClientConfigKey::AllowHttp)).is_some_and(|flag| {
        ["1", "true", "on", "yes", "y"].contains(&flag.to_ascii_lowercase().as_str())
    });
    match scheme.as_str() {
        "https" => {}
        "http" if allows_http => {}
        "http" => {
            return Err(Error::usage(
                "AWS_ENDPOINT_URL is plain HTTP; use https://, or set AWS_ALLOW_HTTP=true",
            ));
        }
        _ => return Err(Error::usage("AWS_ENDPOINT_URL must look like https://HOST[:PORT]")),
    }
    // Without one of these the client would ask the instance-metadata address, and then send
    // the machine's own role to a store that is not AWS.
    let sources: [&[Key]; 4] = [
        &[Key::AccessKeyId, Key::SecretAccessKey],
        &[Key::WebIdentityTokenFile, Key::RoleArn],
        &[Key::ContainerCredentialsRelativeUri],
        &[Key::ContainerCredentialsFullUri, Key::ContainerAuthorizationTokenFile],
    ];
    if !sources.iter().any(|keys| keys.iter().all(|&key| value(key).is_some())) {
        return Err(Error::refused(
            "AWS_ENDPOINT_URL is set but credentials are missing; set AWS_ACCESS_KEY_ID and \
             AWS_SECRET_ACCESS_KEY",
        ));
    }
    Ok(())
}
