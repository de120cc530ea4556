//! A client for the two look-ups of Confluent's schema registry API that a reader needs.

use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use serde::Deserialize;
use url::Url;

use super::{MAX_SCHEMA_LEN, SchemaId};
use crate::base::{Error, ErrorKind, Result};
use crate::client::describe_http_error;

const TIMEOUT: Duration = Duration::from_secs(20);
const ATTEMPTS: u32 = 3;
const MAX_REFERENCES: usize = 256;
/// The registry's own code for an id that it does not know. A bare 404 may be a gateway's.
const SCHEMA_NOT_FOUND: u32 = 40403;

#[derive(Clone)]
pub struct Registry {
    http: reqwest::Client,
    url: Url,
}

pub struct RegisteredSchema {
    /// `AVRO`, `PROTOBUF` or `JSON`.
    pub kind: String,
    pub text: String,
    /// The name and text of each schema that it uses, after those that this one uses in turn.
    pub references: Vec<(String, String)>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reply {
    schema: Option<String>,
    #[serde(rename = "schemaType")]
    kind: Option<String>,
    references: Option<Vec<Reference>>,
    error_code: u32,
}

#[derive(Deserialize)]
struct Reference {
    name: String,
    subject: String,
    version: i32,
}

impl Registry {
    /// A user and password in `url` are sent as basic authentication, and appear in no message.
    pub fn new(url: &str) -> Result<Self> {
        let url =
            url.trim().parse::<Url>().ok().filter(|it| ["http", "https"].contains(&it.scheme()));
        let url = url.ok_or_else(|| {
            Error::usage("write the schema registry as https://[USER:PASSWORD@]HOST[:PORT][/PATH]")
        })?;
        let builder = reqwest::Client::builder().timeout(TIMEOUT);
        let builder =
            if url.scheme() == "http" { builder.no_proxy().tls_certs_only([]) } else { builder };
        let http = builder.build().map_err(|cause| Error::usage(describe_http_error(cause)))?;
        Ok(Self { http, url })
    }

    /// `None` if the registry says that it has no such schema.
    pub async fn schema(&self, id: SchemaId) -> Result<Option<RegisteredSchema>> {
        let find = async {
            let Some(reply) = self.get(&["schemas", "ids", &id.to_string()]).await? else {
                return Ok(None);
            };
            let mut references = Vec::new();
            self.add_references(reply.references, &mut Vec::new(), &mut references).await?;
            let kind = reply.kind.unwrap_or("AVRO".to_owned());
            Ok(reply.schema.map(|text| RegisteredSchema { kind, text, references }))
        };
        let place = self.url.origin().ascii_serialization();
        find.await.map_err(|error: Error| error.at(format_args!("schema {id} at {place}")))
    }

    async fn add_references(
        &self,
        wanted: Option<Vec<Reference>>,
        asked: &mut Vec<String>,
        found: &mut Vec<(String, String)>,
    ) -> Result<()> {
        for Reference { name, subject, version } in wanted.into_iter().flatten() {
            if asked.contains(&name) {
                continue;
            }
            asked.push(name.clone());
            if asked.len() > MAX_REFERENCES {
                return Err(Error::refused(format_args!(
                    "it has over {MAX_REFERENCES} references"
                )));
            }
            let reply = self.get(&["subjects", &subject, "versions", &version.to_string()]).await?;
            let Reply { schema, references, .. } = reply.unwrap_or_default();
            Box::pin(self.add_references(references, asked, found)).await?;
            found.extend(schema.map(|text| (name, text)));
        }
        Ok(())
    }

    async fn get(&self, path: &[&str]) -> Result<Option<Reply>> {
        let mut url = self.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        // Old records may use a version that has since been retired.
        url.query_pairs_mut().append_pair("deleted", "true");
        let mut attempt = 1;
        loop {
            match self.try_get(url.clone()).await {
                Err(error) if error.kind() == ErrorKind::Unavailable && attempt < ATTEMPTS => {
                    tokio::time::sleep(Duration::from_millis(250) * attempt).await;
                    attempt += 1;
                }
                result => return result,
            }
        }
    }

    async fn try_get(&self, url: Url) -> Result<Option<Reply>> {
        let response = self.http.get(url).send().await.map_err(|cause| {
            Error::unavailable(describe_http_error(cause)).remedy("check --schema-registry")
        })?;
        let status = response.status();
        let body = Limited::new(reqwest::Body::from(response), 2 * MAX_SCHEMA_LEN).collect().await;
        let body =
            body.map_err(|cause| Error::unavailable(format!("its reply failed: {cause}")))?;
        let reply: Reply = serde_json::from_slice(&body.to_bytes()).unwrap_or_default();
        match status.as_u16() {
            200 if reply.schema.is_some() => Ok(Some(reply)),
            404 if reply.error_code == SCHEMA_NOT_FOUND => Ok(None),
            429 | 500.. => Err(Error::unavailable(format_args!("it answers {status}"))),
            _ => Err(Error::refused(format_args!("it answers {status}, with no schema"))
                .remedy("check the address, user and password in --schema-registry")),
        }
    }
}
