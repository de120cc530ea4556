//! Addresses in the form HOST:PORT.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use serde::Deserialize;

use crate::base::{Error, Result};

/// A host name or IP address, and a port.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parsed = text.trim().rsplit_once(':').and_then(|(host, port)| {
            let host = host.trim_start_matches('[').trim_end_matches(']').to_owned();
            (!host.is_empty() && !host.contains('/'))
                .then_some(Self { host, port: port.parse().ok()? })
        });
        parsed.ok_or_else(|| {
            Error::usage(format_args!("{text:?} is not HOST:PORT, such as 127.0.0.1:9092"))
        })
    }
}

impl TryFrom<String> for Address {
    type Error = Error;
    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_canonical().to_string(), port: address.port() }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (open, close) = if self.host.contains(':') { ("[", "]") } else { ("", "") };
        write!(out, "{open}{}{close}:{}", self.host, self.port)
    }
}

impl Address {
    /// Looks the host up, and prefers an IPv4 address.
    pub async fn resolve(&self) -> Result<SocketAddr> {
        let found = tokio::net::lookup_host((self.host.as_str(), self.port)).await;
        let found = found.ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
        found
            .ok_or_else(|| Error::usage(format_args!("cannot resolve {self}; check the host name")))
    }
}
