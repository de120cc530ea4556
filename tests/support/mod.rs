//! Real servers and clients for the end-to-end tests.

pub mod authority;
pub mod azurite;
pub mod browser;
pub mod clients;
pub mod frostline;
pub mod gcs;
#[allow(dead_code, reason = "shared with the store's own tests, which use the rest")]
pub mod http;
pub mod kafka;
pub mod logs;
#[allow(dead_code, reason = "shared with the store's own tests, which use the rest")]
pub mod minio;
pub mod process;
pub mod readers;
pub mod seaweed;
pub mod secured;
pub mod tap;
pub mod wire;
pub mod zookeeper;

use std::path::Path;

/// A self-signed certificate for 127.0.0.1. Returns its path, its key's, and one file with both.
pub fn certificate(dir: &Path) -> [String; 3] {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned(), "localhost".to_owned()])
        .unwrap();
    let cert = made.cert.pem();
    let key = made.signing_key.serialize_pem();
    [("both.pem", format!("{key}{cert}")), ("cert.pem", cert), ("key.pem", key)]
        .into_iter()
        .for_each(|(name, pem)| std::fs::write(dir.join(name), pem).unwrap());
    ["cert.pem", "key.pem", "both.pem"].map(|name| dir.join(name).display().to_string())
}

/// Like `assert_eq!`, but shows only the first difference between two long lists.
#[track_caller]
pub fn assert_same<T: PartialEq + std::fmt::Debug>(what: &str, got: &[T], expected: &[T]) {
    assert!(!expected.is_empty(), "{what}: nothing was expected");
    let at = got.iter().zip(expected).take_while(|(left, right)| left == right).count();
    assert_eq!(
        got.get(at),
        expected.get(at),
        "{what}: item {at} of {} and {}",
        got.len(),
        expected.len()
    );
}
