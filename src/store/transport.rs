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

type Amend = dyn Fn(&mut HttpRequest) -> object_store::Result<()> + Send + Sync;

#[derive(Clone)]
pub struct Transport(Arc<Amend>);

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
        Ok(HttpClient::new(Connected { client, transport: self.clone() }))
    }
}

#[derive(Debug)]
struct Connected {
    client: HttpClient,
    transport: Transport,
}

#[async_trait]
impl HttpService for Connected {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        (self.transport.0)(&mut request)
            .map_err(|cause| HttpError::new(HttpErrorKind::Unknown, cause))?;
        let lists = has_parameter(&request, "list-type=2") || has_parameter(&request, "comp=list");
        let reads_object = request.method() == Method::GET && !lists;
        let query = request.uri().query().unwrap_or_default();
        let completes_upload = request.method() == Method::POST && query.starts_with("uploadId=");
        let may_repeat = [Method::PUT, Method::DELETE].contains(request.method());
        let reply = self.client.execute(request).await.map_err(|error| match error.kind() {
            // A store may drop a connection after refusing a write, and the next request then meets
            // that. The client repeats only this kind, and every caller allows for a repeat.
            HttpErrorKind::Interrupted if may_repeat => {
                HttpError::new(HttpErrorKind::Request, error)
            }
            _ => error,
        })?;
        if reads_object && reply.status().is_success() {
            // Its reader has a limit of its own.
            return Ok(reply);
        }
        let reply = reply.map(|body| {
            HttpResponseBody::new(Limited::new(body, MAX_REPLY_LEN).map_err(|cause| {
                let too_long = |cause| HttpError::new_boxed(HttpErrorKind::Decode, cause);
                cause.downcast().map_or_else(too_long, |cause| *cause)
            }))
        });
        if completes_upload { without_error_words(reply).await } else { Ok(reply) }
    }
}

/// S3 can report an error under status 200, so the client searches this reply for two error codes.
/// A success repeats the object's key, where a topic's name may hold either.
async fn without_error_words(reply: HttpResponse) -> Result<HttpResponse, HttpError> {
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
