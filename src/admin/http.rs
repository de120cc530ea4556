//! The admin address. No route changes anything.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Full, Limited};
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::{Board, Status, page, series};
use crate::error::{Error, Result};
use crate::wire::Address;

const MAX_CONNECTIONS: usize = 64;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_STATUS_LEN: usize = 256 << 20;
const SECONDS: &[f64] = &[0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0];
const TEXT: &str = "text/plain; charset=utf-8";
const NO_SCRIPTS: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; frame-ancestors 'none'";

/// Starts recording, and answers on `listener` for as long as the runtime lives.
pub fn start(listener: TcpListener, board: Arc<Board>) -> Result<()> {
    let builder = PrometheusBuilder::new().set_buckets(SECONDS).map_err(Error::usage)?;
    let metrics = builder.install_recorder().map_err(Error::usage)?;
    series::declare();
    let tended = metrics.clone();
    tokio::spawn(async move {
        // Histograms hold raw samples until this runs, even if nobody scrapes.
        loop {
            sleep(Duration::from_secs(5)).await;
            tended.run_upkeep();
        }
    });
    tokio::spawn(accept(listener, metrics, board));
    Ok(())
}

async fn accept(listener: TcpListener, metrics: PrometheusHandle, board: Arc<Board>) {
    let seats = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(seat) = seats.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (metrics, board) = (metrics.clone(), board.clone());
        tokio::spawn(async move {
            let service = service_fn(|request: Request<_>| {
                let (method, uri, metrics, board) =
                    (request.method().clone(), request.uri().clone(), &metrics, &board);
                async move { Ok::<_, Infallible>(respond(answer(&method, &uri, metrics, board).await)) }
            });
            let serve = http1::Builder::new()
                .keep_alive(false)
                .half_close(true)
                .serve_connection(TokioIo::new(socket), service);
            let _ = timeout(REQUEST_TIMEOUT, serve).await;
            drop(seat);
        });
    }
}

type Answer = (StatusCode, &'static str, String);

async fn answer(method: &Method, uri: &Uri, metrics: &PrometheusHandle, board: &Board) -> Answer {
    let plain = |status, text: &str| (status, TEXT, format!("{text}\n"));
    match uri.path() {
        "/reread" if method == Method::POST => match board.reread_manifests().await {
            true => plain(StatusCode::OK, "ok"),
            false => plain(StatusCode::NOT_FOUND, "no sidecar runs here"),
        },
        _ if ![Method::GET, Method::HEAD].contains(method) => {
            plain(StatusCode::METHOD_NOT_ALLOWED, "this address only reads")
        }
        "/healthz" => plain(StatusCode::OK, "ok"),
        "/readyz" if board.is_ready() => plain(StatusCode::OK, "ok"),
        "/readyz" => plain(StatusCode::SERVICE_UNAVAILABLE, "starting or stopping"),
        "/metrics" => {
            let mut text = metrics.render();
            series::groups(&mut text, &board.lags().await);
            if board.partition_metrics {
                series::partitions(&mut text, &*board.status().await);
            }
            (StatusCode::OK, "text/plain; version=0.0.4", text)
        }
        "/status.json" => match serde_json::to_string(&*board.status().await) {
            Ok(json) => (StatusCode::OK, "application/json", json),
            Err(cause) => plain(StatusCode::INTERNAL_SERVER_ERROR, &cause.to_string()),
        },
        "/" => {
            let search = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
                .find(|(name, _)| name == "q");
            (
                StatusCode::OK,
                "text/html; charset=utf-8",
                page::render(&*board.status().await, &search.unwrap_or_default().1),
            )
        }
        _ => plain(StatusCode::NOT_FOUND, "try /, /status.json, /metrics, /healthz or /readyz"),
    }
}

fn respond((status, content_type, body): Answer) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, NO_SCRIPTS),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// Asks a running process.
pub async fn fetch_status(address: &Address) -> Result<Status> {
    let body = ask(address, Method::GET, "/status.json").await;
    let status = body.and_then(|body| Ok(serde_json::from_slice(&body)?));
    status.map_err(|cause| {
        Error::unavailable(format_args!("no status from {address}: {cause}; check that Frostline is running, with that admin address"))
    })
}

/// Has a running sidecar read its manifests again.
pub async fn request_reread(address: &Address) -> Result<()> {
    let answer = ask(address, Method::POST, "/reread").await;
    answer.map(drop).map_err(|cause| {
        Error::unavailable(format_args!("no sidecar answers at {address}: {cause}"))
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
