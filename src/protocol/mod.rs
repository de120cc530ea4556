//! Kafka's protocol: framing, limits, TLS and SASL.

mod address;
mod connection;
mod guard;
mod listener;
mod message;
mod own_client;
mod pipe;
mod sasl;
mod scram;
mod secret;
mod socket;
pub mod tls;

pub use address::Address;
pub use connection::{ByteStream, Connection, Frame, SMALL_FRAME};
pub use guard::{Peer, decode};
pub use listener::{Acceptor, ClientConnection, ListenerLimits, bind};
pub use message::{
    Reply, Request, Versions, check_code, encode_request, text, unsupported_api_versions,
};
pub use own_client::{OWN_CLIENT_ID, is_own_listener};
pub use sasl::{Authenticator, Login, User};
pub use scram::{ScramClient, ScramHash};
pub use secret::Secret;
pub use socket::set_socket_options;

#[cfg(test)]
mod tests;
