//! An HTTP client for another process's admin address.

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{Method, Request, header};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::Status;
use super::http::REQUEST_TIMEOUT;
use crate::base::{Error, Result};
use crate::protocol::Address;

const MAX_STATUS_LEN: usize = 256 << 20;

/// Fetches the status of a running process.
pub async fn fetch_status(address: &Address) -> Result<Status> {
    let body = send_request(address, Method::GET, "/status.json").await;
    let status = body.and_then(|body| Ok(serde_json::from_slice(&body)?));
    status.map_err(|cause| {
        Error::unavailable(format_args!("no status from {address}: {cause}; check that Frostline is running, with that admin address")).caused_by(cause)
    })
}

/// Asks a running sidecar to read its manifests again.
pub async fn request_reread(address: &Address) -> Result<()> {
    let response = send_request(address, Method::POST, "/reread").await;
    response.map(drop).map_err(|cause| {
        Error::unavailable(format_args!("no sidecar answers at {address}: {cause}"))
            .caused_by(cause)
    })
}

async fn send_request(
    address: &Address,
    method: Method,
    path: &str,
) -> Result<Bytes, Box<dyn std::error::Error + Send + Sync>> {
    let exchange = async {
        let socket = TcpStream::connect((address.host.as_str(), address.port)).await?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
        tokio::spawn(connection);
        let request =
            Request::builder().method(method).uri(path).header(header::HOST, address.to_string());
        let response = sender.send_request(request.body(Empty::<Bytes>::new())?).await?;
        if !response.status().is_success() {
            return Err(response.status().to_string().into());
        }
        Ok(Limited::new(response.into_body(), MAX_STATUS_LEN).collect().await?.to_bytes())
    };
    timeout(REQUEST_TIMEOUT, exchange).await?
}
