//! The admin address: health, metrics and the status page. No route changes stored data.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::middleware::map_response;
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::{AdminState, page, series};
use crate::base::{Error, Result};

const MAX_CONNECTIONS: usize = 64;
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// The buckets of every histogram, in seconds.
const HISTOGRAM_BUCKETS: &[f64] = &[0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0];
const CONTENT_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; frame-ancestors 'none'";

/// Starts recording metrics, and serves HTTP on `listener` for as long as the runtime lives.
pub fn start(listener: TcpListener, admin: Arc<AdminState>) -> Result<()> {
    let builder = PrometheusBuilder::new()
        .set_buckets(HISTOGRAM_BUCKETS)
        .map_err(|cause| Error::internal(cause.to_string()).caused_by(cause))?;
    let metrics = builder
        .install_recorder()
        .map_err(|cause| Error::internal(cause.to_string()).caused_by(cause))?;
    series::declare();
    let upkeep_handle = metrics.clone();
    tokio::spawn(async move {
        // Histograms hold raw samples until this runs, even if nobody scrapes.
        loop {
            sleep(Duration::from_secs(5)).await;
            upkeep_handle.run_upkeep();
        }
    });
    tokio::spawn(accept(listener, routes(metrics, admin)));
    Ok(())
}

fn routes(metrics: PrometheusHandle, admin: Arc<AdminState>) -> Router {
    Router::new()
        .route("/", get(status_page))
        .route("/status.json", get(status_json))
        .route("/metrics", get(move |admin| scrape(admin, metrics.clone())))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .route("/reread", post(reread))
        .method_not_allowed_fallback(async || {
            (StatusCode::METHOD_NOT_ALLOWED, "this route does not take that method\n")
        })
        .fallback((StatusCode::NOT_FOUND, "try /, /status.json, /metrics, /healthz or /readyz\n"))
        .layer(map_response(add_security_headers))
        .with_state(admin)
}

/// In place of `axum::serve`, which limits neither the number of connections nor their time.
async fn accept(listener: TcpListener, routes: Router) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .serve_connection(TokioIo::new(socket), TowerToHyperService::new(routes.clone()));
        tokio::spawn(async move {
            let _ = timeout(REQUEST_TIMEOUT, connection).await;
            drop(permit);
        });
    }
}

type Admin = State<Arc<AdminState>>;

async fn status_page(admin: Admin, Query(query): Query<Vec<(String, String)>>) -> Html<String> {
    let search = query.iter().find(|(name, _)| name == "q").map_or("", |(_, value)| value);
    Html(page::render(&*admin.status().await, search).into_string())
}

async fn status_json(admin: Admin) -> Response {
    Json(&*admin.status().await).into_response()
}

async fn scrape(admin: Admin, metrics: PrometheusHandle) -> impl IntoResponse {
    let mut text = metrics.render();
    series::write_group_lags(&mut text, &admin.lags().await);
    if let Some(progress) = admin.cluster_progress() {
        series::write_cluster(&mut text, &progress);
    }
    if admin.partition_metrics {
        series::write_partitions(&mut text, &*admin.status().await);
    }
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text)
}

async fn ready(admin: Admin) -> impl IntoResponse {
    match admin.is_ready() {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "starting or stopping\n"),
    }
}

async fn reread(admin: Admin) -> impl IntoResponse {
    match admin.reread_manifests().await {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::NOT_FOUND, "no sidecar runs here\n"),
    }
}

async fn add_security_headers(response: Response) -> impl IntoResponse {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (headers, response)
}
