//! Builds the Azure Blob Storage client from the usual `AZURE_*` variables.

use async_trait::async_trait;
use hyper::header::{AUTHORIZATION, CONTENT_LENGTH, HeaderValue};
use hyper::{Method, Request};
use object_store::ClientConfigKey;
use object_store::azure::{
    AzureAccessKey, AzureAuthorizer, AzureConfigKey as Key, AzureCredential, MicrosoftAzure,
    MicrosoftAzureBuilder,
};
use object_store::client::{HttpClient, HttpConnector, HttpRequestBody};
use object_store::path::Path;
use url::Url;

use super::Options;
use super::cloud::{Cloud, Provider, generic_error, gets_storage_class, send};
use super::explain::Advice;
use super::settings::{self, EndpointVariables, StorageClasses};
use super::transport::{Transport, has_parameter};
use crate::base::{Error, Result};

const ENDPOINT: EndpointVariables = EndpointVariables {
    variable: "AZURE_STORAGE_ENDPOINT",
    allow_http: "AZURE_ALLOW_HTTP",
    credentials: "AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN, or AZURE_CLIENT_ID with \
                  AZURE_TENANT_ID and AZURE_CLIENT_SECRET",
};
const CLASSES: StorageClasses =
    StorageClasses { readable: &["Hot", "Cool", "Cold"], offline: &["Archive"] };

pub struct Azure {
    client: MicrosoftAzure,
    http: HttpClient,
    account: String,
    container: Url,
}

#[async_trait]
impl Provider for Azure {
    type Client = MicrosoftAzure;
    const ADVICE: Advice = Advice {
        credentials: "AZURE_STORAGE_ACCOUNT and its key, signature or identity",
        permissions: "their Storage Blob Data role, and the account's firewall",
    };

    fn client(&self) -> &MicrosoftAzure {
        &self.client
    }

    /// Sends its own request. The client deletes only in batches, which hide why a delete failed,
    /// and it can panic on a bad index in the reply.
    async fn delete(&self, path: &Path) -> object_store::Result<()> {
        let mut url = self.container.clone();
        url.path_segments_mut().map_err(|()| generic_error("not a base URL"))?.extend(path.parts());
        self.send(Method::DELETE, url).await.map(drop)
    }

    async fn has_soft_deleted(&self, prefix: &str) -> object_store::Result<bool> {
        let mut url = self.container.clone();
        let query = [("restype", "container"), ("comp", "list"), ("include", "deleted")];
        url.query_pairs_mut().extend_pairs(query).append_pair("prefix", prefix);
        Ok(self.send(Method::GET, url).await?.contains("<Deleted>true</Deleted>"))
    }
}

impl Azure {
    async fn send(&self, method: Method, url: Url) -> object_store::Result<String> {
        let request = Request::builder().method(method).uri(url.as_str()).header(CONTENT_LENGTH, 0);
        let mut request = request.body(HttpRequestBody::empty()).map_err(generic_error)?;
        let credential = self.client.credentials().get_credential().await?;
        AzureAuthorizer::new(&credential, &self.account).try_authorize(&mut request)?;
        send(&self.http, request).await
    }
}

pub fn open(
    container: &str,
    prefix: &str,
    variables: &[(String, String)],
    options: &Options,
) -> Result<Cloud<Azure>> {
    let mut http_options = settings::client_options();
    let mut builder = MicrosoftAzureBuilder::new().with_retry(settings::retries());
    for (key, value) in config_from_variables(variables)? {
        match key {
            Key::Client(key) => http_options = http_options.with_config(key, value),
            key => builder = builder.with_config(key, value),
        }
    }
    let builder = builder.with_client_options(http_options.clone());
    let (account, endpoint) = account_and_endpoint(&builder)?;
    let credential_keys =
        [Key::AccessKey, Key::SasKey, Key::Token, Key::ClientSecret, Key::FederatedTokenFile];
    if credential_keys.iter().all(|key| builder.get_config_value(key).is_none()) {
        let ignored = ["AZURE_CLIENT_CERTIFICATE_PATH", "AZURE_USERNAME"];
        settings::refuse_ignored(variables, &ignored, ENDPOINT.credentials)?;
    }
    let transport = transport(&builder, &account, options)?;
    let azure = Azure {
        http: transport.connect(&http_options).map_err(Error::usage)?,
        container: Url::parse(&format!("{endpoint}/{container}")).map_err(Error::usage)?,
        account,
        client: builder
            .with_endpoint(endpoint)
            .with_container_name(container)
            .with_http_connector(transport)
            .build()
            .map_err(|cause| Error::usage(cause).remedy("check the AZURE_* variables"))?,
    };
    // The transport sets the access tier, because the client cannot set it on a multipart upload.
    Cloud::new(azure, prefix, None, options)
}

/// The client's settings. A connection string's come first, so that the other variables override
/// them.
fn config_from_variables(variables: &[(String, String)]) -> Result<Vec<(Key, String)>> {
    let mut found = Vec::new();
    for (name, value) in settings::non_empty(variables) {
        let key = match name {
            "AZURE_STORAGE_CONNECTION_STRING" => {
                found.splice(..0, parse_connection_string(value)?);
                continue;
            }
            // The Azure CLI's names, and App Service's.
            "AZURE_STORAGE_ACCOUNT" => Some(Key::AccountName),
            "AZURE_STORAGE_KEY" => Some(Key::AccessKey),
            "IDENTITY_ENDPOINT" => Some(Key::MsiEndpoint),
            _ => name.strip_prefix("AZURE_").and(name.to_ascii_lowercase().parse().ok()),
        };
        if key == Some(Key::Token) {
            settings::header_value(name, value)?;
        }
        found.extend(key.map(|key| (key, value.to_owned())));
    }
    Ok(found)
}

fn parse_connection_string(text: &str) -> Result<Vec<(Key, String)>> {
    let field = |name: &str| {
        let mut fields = text.split(';').filter_map(|field| field.trim().split_once('='));
        fields
            .find(|(other, _)| other.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.to_owned())
    };
    if field("AccountKey").or(field("SharedAccessSignature")).is_none() {
        return Err(Error::usage(
            "AZURE_STORAGE_CONNECTION_STRING needs an AccountKey or a SharedAccessSignature",
        ));
    }
    let by_suffix = field("AccountName").zip(field("EndpointSuffix"));
    let by_suffix = by_suffix.map(|(account, suffix)| format!("https://{account}.blob.{suffix}"));
    let found = [
        (Key::AccountName, field("AccountName")),
        (Key::AccessKey, field("AccountKey")),
        (Key::SasKey, field("SharedAccessSignature")),
        (Key::Endpoint, field("BlobEndpoint").or(by_suffix)),
    ];
    Ok(found.into_iter().filter_map(|(key, value)| Some((key, value?))).collect())
}

/// The account's name and URL.
fn account_and_endpoint(builder: &MicrosoftAzureBuilder) -> Result<(String, String)> {
    let value = |key| builder.get_config_value(&key);
    if settings::is_on(value(Key::UseEmulator)) {
        return Err(Error::usage(
            "AZURE_STORAGE_USE_EMULATOR is not supported; set AZURE_STORAGE_ENDPOINT and \
             AZURE_STORAGE_KEY",
        ));
    }
    let legal = |name: &String| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric());
    let account = value(Key::AccountName).filter(legal).ok_or_else(|| {
        Error::usage("set AZURE_STORAGE_ACCOUNT to the account's name, which is letters and digits")
    })?;
    let Some(endpoint) = value(Key::Endpoint) else {
        let endpoint = format!("https://{account}.blob.core.windows.net");
        return Ok((account, endpoint));
    };
    let credential_sources: [&[Key]; 5] = [
        &[Key::AccessKey],
        &[Key::SasKey],
        &[Key::Token],
        &[Key::ClientId, Key::AuthorityId, Key::ClientSecret],
        &[Key::ClientId, Key::AuthorityId, Key::FederatedTokenFile],
    ];
    ENDPOINT.check(
        &endpoint,
        settings::is_on(value(Key::Client(ClientConfigKey::AllowHttp))),
        credential_sources.iter().any(|keys| keys.iter().all(|&key| value(key).is_some()))
            && value(Key::CredentialType).as_deref() != Some("managed_identity"),
    )?;
    Ok((account, endpoint.trim_end_matches('/').to_owned()))
}

/// A transport that adds the encryption scope to every write, and the access tier to writes that
/// complete a segment.
fn transport(
    builder: &MicrosoftAzureBuilder,
    account: &str,
    options: &Options,
) -> Result<Transport> {
    let tier = CLASSES.choose(options)?.map(HeaderValue::from_static);
    let scope = settings::encryption_key(options)?;
    let account = account.to_owned();
    let key = builder.get_config_value(&Key::AccessKey).map(|key| AzureAccessKey::try_new(&key));
    let key = key.transpose().map_err(|_| {
        Error::usage("AZURE_STORAGE_KEY is not base64; copy one of the account's access keys")
    })?;
    let key = key.map(AzureCredential::AccessKey);
    Ok(Transport::amending(move |request| {
        if request.method() != Method::PUT {
            return Ok(());
        }
        let gets_tier =
            gets_storage_class(request.uri().path()) && !has_parameter(request, "comp=block");
        let headers = request.headers_mut();
        if let Some(tier) = tier.as_ref().filter(|_| gets_tier) {
            headers.insert("x-ms-access-tier", tier.clone());
        }
        if let Some(scope) = &scope {
            headers.insert("x-ms-encryption-scope", scope.clone());
        }
        // A shared key's signature covers those headers, so sign again. A token does not cover
        // them.
        let is_shared_key = |value: &HeaderValue| value.as_bytes().starts_with(b"SharedKey ");
        match key.as_ref().filter(|_| headers.get(AUTHORIZATION).is_some_and(is_shared_key)) {
            Some(key) => {
                headers.remove(AUTHORIZATION);
                AzureAuthorizer::new(key, &account).try_authorize(request)
            }
            None => Ok(()),
        }
    }))
}
