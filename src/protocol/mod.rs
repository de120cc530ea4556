//! Kafka's protocol: framing, limits, TLS and SASL.

mod connection;
mod guard;
mod listener;
mod message;
mod pipe;
mod sasl;
mod socket;
pub mod tls;

pub use connection::{Connection, Frame, SMALL_FRAME, Stream};
pub use guard::{Peer, decode};
pub use listener::{Acceptor, Address, ClientConnection, Limits, bind};
pub use message::{
    Reply, Request, Versions, check_code, encode_request, text, unsupported_api_versions,
};
pub use sasl::{Authenticator, Login, Secret, User};
pub use socket::tune;

#[cfg(test)]
mod tests;
