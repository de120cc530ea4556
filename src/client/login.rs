//! The client's side of SASL: PLAIN (RFC 4616), SCRAM (RFC 5802) and OAUTHBEARER (RFC 7628).

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
};

use super::{MskSigner, Session, TokenEndpoint};
use crate::base::{Error, Result, blocking, unpredictable};
use crate::protocol::{ScramClient, ScramHash, Secret, text};

const MSK_REMEDY: &str = "check cluster.sasl.region, this machine's clock, and that its AWS role may kafka-cluster:Connect";

/// Where a password or a token comes from.
pub enum SecretSource {
    Given(Secret),
    /// Read for each login, so that a new secret needs no restart.
    File(PathBuf),
    Endpoint(Box<TokenEndpoint>),
    Msk(MskSigner),
}

impl SecretSource {
    pub async fn get(&self) -> Result<Secret> {
        match self {
            Self::Given(secret) => Ok(secret.clone()),
            Self::File(path) => Secret::read(path),
            Self::Endpoint(endpoint) => Box::pin(endpoint.token()).await,
            Self::Msk(signer) => Box::pin(signer.token()).await,
        }
    }
}

/// What Frostline logs in with. Each variant is a SASL mechanism.
pub enum Credentials {
    Plain { username: String, password: SecretSource },
    ScramSha256 { username: String, password: SecretSource },
    ScramSha512 { username: String, password: SecretSource },
    OAuthBearer { token: SecretSource, extensions: BTreeMap<String, String> },
}

impl Credentials {
    fn mechanism(&self) -> &'static str {
        match self {
            Self::Plain { .. } => "PLAIN",
            Self::ScramSha256 { .. } => "SCRAM-SHA-256",
            Self::ScramSha512 { .. } => "SCRAM-SHA-512",
            Self::OAuthBearer { .. } => "OAUTHBEARER",
        }
    }

    /// Logs in, for the first time or again. Returns how long the login lasts, if it expires.
    pub(super) async fn log_in(&self, session: &mut Session) -> Result<Option<Duration>> {
        let last_response = match self {
            Self::Plain { username, password } => {
                let message = format!("\0{username}\0{}", password.get().await?.0);
                self.begin(session, message).await?
            }
            Self::ScramSha256 { username, password } => {
                self.scram(session, ScramHash::SHA_256, username, password.get().await?).await?
            }
            Self::ScramSha512 { username, password } => {
                self.scram(session, ScramHash::SHA_512, username, password.get().await?).await?
            }
            Self::OAuthBearer { token, extensions } => {
                self.bear_token(session, token, extensions).await?
            }
        };
        let millis = u64::try_from(last_response.session_lifetime_ms).ok().filter(|&it| it > 0);
        Ok(millis.map(Duration::from_millis))
    }

    /// Names the mechanism, and sends its first message.
    async fn begin(
        &self,
        session: &mut Session,
        message: String,
    ) -> Result<SaslAuthenticateResponse> {
        let mechanism = self.mechanism();
        let handshake = SaslHandshakeRequest::default().with_mechanism(text(mechanism));
        let response = session.ask_to_log_in(&handshake).await?;
        match ResponseError::try_from_code(response.error_code) {
            None => self.authenticate(session, message).await,
            Some(ResponseError::UnsupportedSaslMechanism) => {
                let offered =
                    response.mechanisms.iter().take(8).map(|it| format!("{:.40?}", &**it));
                let offered = Vec::from_iter(offered).join(", ");
                Err(Error::refused(format_args!("it offers {offered}, and not {mechanism}"))
                    .remedy("correct cluster.sasl.mechanism"))
            }
            Some(_) => Err(Error::refused("this listener takes no SASL login")
                .remedy("name a SASL listener, or remove cluster.sasl")),
        }
    }

    async fn scram(
        &self,
        session: &mut Session,
        hash: ScramHash,
        username: &str,
        password: Secret,
    ) -> Result<SaslAuthenticateResponse> {
        let scram = ScramClient::new(hash, username, format!("{:032x}", unpredictable::<u128>()));
        let challenge = self.begin(session, scram.first_message()).await?;
        let (proof, signature) = blocking(|| scram.prove(&password, &challenge.auth_bytes))
            .ok_or_else(|| Error::refused("its SCRAM challenge is not valid"))?;
        let response = self.authenticate(session, proof).await?;
        match signature.is_in(&response.auth_bytes) {
            true => Ok(response),
            false => Err(Error::refused("it does not know the password, so it is not the broker")),
        }
    }

    async fn bear_token(
        &self,
        session: &mut Session,
        source: &SecretSource,
        extensions: &BTreeMap<String, String>,
    ) -> Result<SaslAuthenticateResponse> {
        let token = source.get().await?;
        let extensions: String =
            extensions.iter().map(|(name, value)| format!("{name}={value}\x01")).collect();
        let message = format!("n,,\x01auth=Bearer {}\x01{extensions}\x01", token.0.trim());
        let response = self.begin(session, message).await?;
        // A broker answers a bad token with a challenge, in place of an error.
        if response.auth_bytes.is_empty() {
            return Ok(response);
        }
        if let SecretSource::Endpoint(endpoint) = source {
            endpoint.forget_token();
        }
        Err(Error::refused("it refuses the OAuth token").remedy(match source {
            SecretSource::Msk(_) => MSK_REMEDY,
            _ => "check the token's expiry, audience and scope, and see the broker's log",
        }))
    }

    async fn authenticate(
        &self,
        session: &mut Session,
        message: String,
    ) -> Result<SaslAuthenticateResponse> {
        let request = SaslAuthenticateRequest::default().with_auth_bytes(message.into());
        let response = session.ask_to_log_in(&request).await?;
        // The broker's own message is left out, since it could quote the secret.
        match ResponseError::try_from_code(response.error_code) {
            None => Ok(response),
            Some(cause) => Err(Error::refused(format_args!("it refuses the login with {cause:?}"))
                .remedy(match self {
                    Self::OAuthBearer { token: SecretSource::Msk(_), .. } => MSK_REMEDY,
                    _ => "check the name and the secret under cluster.sasl",
                })),
        }
    }
}
