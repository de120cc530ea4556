//! A small HTTP server on loopback that remembers its requests, and a client for setting up stores.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use object_store::client::HttpRequest;
use tokio::runtime::{Builder, Runtime};

pub type Request = hyper::Request<Bytes>;
pub type Response = hyper::Response<Bytes>;
/// A request without its body, and the status of its reply.
pub type Exchange = (hyper::Request<()>, u16);

pub struct Server {
    pub url: String,
    seen: Arc<Mutex<Vec<Exchange>>>,
    runtime: Option<Runtime>,
}

impl Server {
    pub fn start(answer: impl FnMut(&Request) -> Response + Send + 'static) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let seen = Arc::new(Mutex::new(Vec::new()));
        let answer = Arc::new(Mutex::new(answer));
        let log = seen.clone();
        let service = service_fn(move |request: hyper::Request<Incoming>| {
            let answer = answer.clone();
            let log = log.clone();
            async move {
                let (head, body) = request.into_parts();
                let request = Request::from_parts(head, body.collect().await?.to_bytes());
                let reply = answer.lock().unwrap()(&request);
                log.lock().unwrap().push((request.map(drop), reply.status().as_u16()));
                Ok::<_, hyper::Error>(reply.map(Full::new))
            }
        });
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_io().build().unwrap();
        runtime.spawn(async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((socket, _)) = listener.accept().await {
                let socket = TokioIo::new(socket);
                tokio::spawn(http1::Builder::new().serve_connection(socket, service.clone()));
            }
        });
        Self { url, seen, runtime: Some(runtime) }
    }

    pub fn seen(&self) -> Vec<Exchange> {
        self.seen.lock().unwrap().clone()
    }
}

/// A runtime may not simply be dropped inside another.
impl Drop for Server {
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
    }
}

pub fn reply(status: u16, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Response {
    let start = hyper::Response::builder().status(status);
    let head = headers.iter().fold(start, |head, (name, value)| head.header(*name, *value));
    head.body(body.into()).unwrap()
}

/// An error reply in the XML form that S3, GCS and Azure share.
pub fn failure(status: u16, code: &str) -> Response {
    reply(status, &[], format!("<?xml version='1.0'?><Error><Code>{code}</Code></Error>"))
}

pub fn header<'a, B>(request: &'a hyper::Request<B>, name: &str) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap())
}

/// Sends a signed request, and returns the whole reply, which must be a success.
#[track_caller]
pub fn send(request: &HttpRequest) -> String {
    let uri = request.uri();
    let mut reply = String::new();
    let host = uri.authority().unwrap().as_str();
    let mut head = format!("{} {} HTTP/1.0\r\n", request.method(), uri.path_and_query().unwrap());
    if !request.headers().contains_key("host") {
        head += &format!("host: {host}\r\n");
    }
    for (name, value) in request.headers() {
        head += &format!("{name}: {}\r\n", value.to_str().unwrap());
    }
    let mut socket = TcpStream::connect(host).unwrap();
    socket
        .write_all(&[head.as_bytes(), b"\r\n", request.body().as_bytes().unwrap()].concat())
        .unwrap();
    socket.read_to_string(&mut reply).unwrap();
    assert!(
        reply.split(' ').nth(1).is_some_and(|status| status.starts_with('2')),
        "{uri}: {reply}"
    );
    reply
}

pub fn variables(all: &[(&str, &str)]) -> Vec<(String, String)> {
    all.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect()
}
