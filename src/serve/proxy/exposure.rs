//! Protects a proxy that other machines can reach against anonymous clients and plaintext
//! passwords.

use kafka_protocol::messages::{ApiKey, SaslHandshakeRequest};

use super::session::is_allowed_before_login;
use crate::base::{Error, Result};
use crate::protocol::Request;

/// Why the proxy refuses to start in front of brokers that need no login.
pub const ANONYMOUS_ACCESS_MESSAGE: &str = "the brokers need no login, so anyone who reaches this address could \
    do what they allow this host; use a SASL listener, or set serve.allow_anonymous = true if that is meant";

/// What the proxy demands of each connection, beyond the broker's own rules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Exposure {
    pub requires_login: bool,
    /// Set if the client's or the broker's connection would carry passwords over the network
    /// without TLS.
    pub refuses_passwords: bool,
}

impl Exposure {
    pub(super) fn admits(self, has_begun_login: bool) -> bool {
        has_begun_login || !self.requires_login
    }

    /// Fails if `request` breaks these rules. `has_begun_login` means that the broker accepted a
    /// SASL handshake, after which the broker itself enforces the rest of the login.
    pub(super) fn check(self, request: &Request, has_begun_login: bool) -> Result<()> {
        if !self.admits(has_begun_login) && !is_allowed_before_login(request.api) {
            return Err(Error::refused(
                "the client has not logged in, and serve.allow_anonymous is not set",
            ));
        }
        let sends_password = |it: SaslHandshakeRequest| it.mechanism.as_str() != "GSSAPI";
        if self.refuses_passwords
            && request.api == ApiKey::SaslHandshake
            && sends_password(request.body()?)
        {
            return Err(Error::refused(
                "the client's password would cross the network in clear; add [serve.tls] and \
                 [serve.upstream_tls], or set serve.allow_plaintext_passwords = true",
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::MetadataRequest;

    use super::*;
    use crate::protocol::text;
    use crate::testing::ArchiveFixture;
    use crate::testing::proxy::TestProxy;
    use crate::testing::upstream::ModelBroker;

    #[tokio::test(start_paused = true)]
    async fn login_and_password_rules_apply_whatever_the_broker_allows() {
        for (requires_login, refuses_passwords, mechanism, is_served) in [
            (false, true, None, true),
            (true, false, None, false),
            (true, false, Some("PLAIN"), true),
            (false, true, Some("PLAIN"), false),
            (false, true, Some("OAUTHBEARER"), false),
            (true, true, Some("GSSAPI"), true),
        ] {
            let broker = ModelBroker::new();
            let fixture = ArchiveFixture::new();
            let exposure = Exposure { requires_login, refuses_passwords };
            let proxy =
                TestProxy::build(&broker, fixture.archive, Default::default(), |settings| {
                    settings.exposure = exposure;
                });
            let mut client = proxy.consumer().connection;
            if let Some(mechanism) = mechanism {
                let handshake = SaslHandshakeRequest::default().with_mechanism(text(mechanism));
                assert_eq!(client.ask(&handshake, 1).await.is_ok(), is_served);
            }
            let request = MetadataRequest::default().with_topics(Some(Vec::new()));
            assert_eq!(client.ask(&request, 4).await.is_ok(), is_served, "{exposure:?}");
        }
    }
}
