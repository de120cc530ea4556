//! Kafka's protocol: framing, limits, TLS and SASL.

mod address;
mod connection;
mod guard;
mod listener;
mod message;
mod pipe;
mod sasl;
mod socket;
pub mod tls;

pub use address::Address;
pub use connection::{ByteStream, Connection, Frame, SMALL_FRAME};
pub use guard::{Peer, decode};
pub use listener::{Acceptor, ClientConnection, ListenerLimits, bind};
pub use message::{
    Reply, Request, Versions, check_code, encode_request, text, unsupported_api_versions,
};
pub use sasl::{Authenticator, Login, Secret, User};
pub use socket::set_socket_options;

#[cfg(test)]
mod tests;
