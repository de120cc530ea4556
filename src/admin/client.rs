//! Asks another process's admin address.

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

/// Asks a running process.
pub async fn fetch_status(address: &Address) -> Result<Status> {
    let body = ask(address, Method::GET, "/status.json").await;
    let status = body.and_then(|body| Ok(serde_json::from_slice(&body)?));
    status.map_err(|cause| {
        Error::unavailable(format_args!("no status from {address}: {cause}; check that Frostline is running, with that admin address")).caused_by(cause)
    })
}

/// Has a running sidecar read its manifests again.
pub async fn request_reread(address: &Address) -> Result<()> {
    let answer = ask(address, Method::POST, "/reread").await;
    answer.map(drop).map_err(|cause| {
        Error::unavailable(format_args!("no sidecar answers at {address}: {cause}"))
            .caused_by(cause)
    })
}

async fn ask(
    address: &Address,
    method: Method,
    path: &str,
) -> Result<Bytes, Box<dyn std::error::Error + Send + Sync>> {
    let ask = async {
        let socket = TcpStream::connect((address.host.as_str(), address.port)).await?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
        tokio::spawn(connection);
        let request =
            Request::builder().method(method).uri(path).header(header::HOST, address.to_string());
        let reply = sender.send_request(request.body(Empty::<Bytes>::new())?).await?;
        if !reply.status().is_success() {
            return Err(reply.status().to_string().into());
        }
        Ok(Limited::new(reply.into_body(), MAX_STATUS_LEN).collect().await?.to_bytes())
    };
    timeout(REQUEST_TIMEOUT, ask).await?
}
