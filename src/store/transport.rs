//! The HTTP client under `object_store`. It adds the headers that the crate has no setting for,
//! and bounds the replies that the crate reads whole.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use http_body_util::{BodyExt, Limited};
use hyper::Method;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService, ReqwestConnector,
};

/// Several times the longest page of a listing.
pub const MAX_REPLY_LEN: usize = 32 << 20;

type AmendRequest = dyn Fn(&mut HttpRequest) -> object_store::Result<()> + Send + Sync;

#[derive(Clone)]
pub struct Transport(Arc<AmendRequest>);

impl Transport {
    pub fn plain() -> Self {
        Self::amending(|_| Ok(()))
    }

    /// `amend` sees each request after it has been signed.
    pub fn amending(
        amend: impl Fn(&mut HttpRequest) -> object_store::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(amend))
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Transport")
    }
}

impl HttpConnector for Transport {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let client = ReqwestConnector::default().connect(options)?;
        Ok(HttpClient::new(TransportClient { client, transport: self.clone() }))
    }
}

#[derive(Debug)]
struct TransportClient {
    client: HttpClient,
    transport: Transport,
}

#[async_trait]
impl HttpService for TransportClient {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        (self.transport.0)(&mut request)
            .map_err(|cause| HttpError::new(HttpErrorKind::Unknown, cause))?;
        let lists = has_parameter(&request, "list-type=2") || has_parameter(&request, "comp=list");
        let reads_object = request.method() == Method::GET && !lists;
        let query = request.uri().query().unwrap_or_default();
        let completes_upload = request.method() == Method::POST && query.starts_with("uploadId=");
        let may_repeat = [Method::PUT, Method::DELETE].contains(request.method());
        let reply = self.client.execute(request).await.map_err(|error| match error.kind() {
            // A store may drop a connection after refusing a write, which interrupts the next
            // request on it. The client retries only errors of kind `Request`, and every caller
            // tolerates a repeated PUT or DELETE.
            HttpErrorKind::Interrupted if may_repeat => {
                HttpError::new(HttpErrorKind::Request, error)
            }
            _ => error,
        })?;
        if reads_object && reply.status().is_success() {
            // The code that reads an object applies its own limit.
            return Ok(reply);
        }
        let reply = reply.map(|body| {
            HttpResponseBody::new(Limited::new(body, MAX_REPLY_LEN).map_err(|cause| {
                let too_long = |cause| HttpError::new_boxed(HttpErrorKind::Decode, cause);
                cause.downcast().map_or_else(too_long, |cause| *cause)
            }))
        });
        if completes_upload { strip_error_codes_from_success(reply).await } else { Ok(reply) }
    }
}

/// S3 can report an error under status 200, so the client searches the reply to a completed upload
/// for two error codes. A successful reply repeats the object's key, where a topic's name may
/// contain either code, so remove them from it.
async fn strip_error_codes_from_success(reply: HttpResponse) -> Result<HttpResponse, HttpError> {
    let (head, body) = reply.into_parts();
    let mut text = String::from_utf8_lossy(&body.bytes().await?).into_owned();
    if text.contains("<CompleteMultipartUploadResult") {
        text = text.replace("InternalError", "").replace("SlowDown", "");
    }
    Ok(HttpResponse::from_parts(head, text.into()))
}

pub fn has_parameter(request: &HttpRequest, parameter: &str) -> bool {
    request.uri().query().is_some_and(|query| query.split('&').any(|other| other == parameter))
}
