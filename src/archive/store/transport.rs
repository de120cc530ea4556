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
const MAX_REPLY_LEN: usize = 32 << 20;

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
        let reply = self.client.execute(request).await?;
        if reads_object && reply.status().is_success() {
            // Its reader has a limit of its own.
            return Ok(reply);
        }
        Ok(reply.map(|body| {
            HttpResponseBody::new(Limited::new(body, MAX_REPLY_LEN).map_err(|cause| {
                let too_long = |cause| HttpError::new_boxed(HttpErrorKind::Decode, cause);
                cause.downcast().map_or_else(too_long, |cause| *cause)
            }))
        }))
    }
}

pub fn has_parameter(request: &HttpRequest, parameter: &str) -> bool {
    request.uri().query().is_some_and(|query| query.split('&').any(|other| other == parameter))
}
