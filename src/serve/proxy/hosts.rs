//! A host name for each broker, so that one port serves them all. A client says in its TLS handshake
//! which name it wants.

use serde::Deserialize;
use tokio_rustls::rustls::pki_types::DnsName;

use crate::base::{Error, Result};
use crate::client::NodeId;

/// A host name with a place for a broker's id.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct BrokerHost {
    before_id: String,
    after_id: String,
}

impl TryFrom<String> for BrokerHost {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let text = text.trim().trim_end_matches('.').to_lowercase();
        let host = text.split_once("{id}").map(|(before_id, after_id)| Self {
            before_id: before_id.to_owned(),
            after_id: after_id.to_owned(),
        });
        // Java sends a server name only if it has a dot.
        let is_usable = |host: &Self| {
            text.contains('.') && DnsName::try_from(host.of(NodeId(i32::MAX))).is_ok()
        };
        host.filter(is_usable).ok_or_else(|| {
            Error::usage(
                "expected a full host name with {id} in it and no port, such as \
                 \"broker-{id}.kafka.example.com\"",
            )
        })
    }
}

impl BrokerHost {
    pub fn of(&self, node: NodeId) -> String {
        format!("{}{node}{}", self.before_id, self.after_id)
    }

    /// The broker that has this name, which is in lower case. Any other name is for bootstrapping.
    pub fn owner(&self, name: &str) -> Option<NodeId> {
        let name = name.trim_end_matches('.');
        let id = name.strip_prefix(&self.before_id)?.strip_suffix(&self.after_id)?;
        id.parse().ok().map(NodeId).filter(|&node| node.0 >= 0 && self.of(node) == name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_broker_has_exactly_one_name() {
        let host = BrokerHost::try_from(" B{id}.Example.com.".to_owned()).unwrap();
        assert_eq!(host.of(NodeId(12)), "b12.example.com");
        assert_eq!(host.owner("b12.example.com"), Some(NodeId(12)));
        for other in ["b.example.com", "b012.example.com", "b-1.example.com", "b1.example.org"] {
            assert_eq!(host.owner(other), None, "{other}");
        }
        for wrong in
            ["b.example.com", "b{id}", "b{id}.example.com:9093", "{id}.{id}.com", "10.0.0.{id}"]
        {
            assert!(BrokerHost::try_from(wrong.to_owned()).is_err(), "{wrong}");
        }
    }
}
