//! Who a client is, and which topics it may use.

use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};

use crate::error::{Error, Result};
use crate::wire::{Authenticator, Login, Reply, Request, User, text};

pub enum Access<'a> {
    Anyone,
    Unknown(&'a Authenticator),
    LoggingIn(&'a Authenticator, Login),
    User(Arc<User>),
    Refused(&'static str),
}

impl<'a> Access<'a> {
    pub fn new(authenticator: Option<&'a Authenticator>) -> Self {
        authenticator.map_or(Self::Anyone, Self::Unknown)
    }

    pub fn is_granted(&self) -> bool {
        matches!(self, Self::Anyone | Self::User(_))
    }

    pub fn user(&self) -> Option<&User> {
        if let Self::User(user) = self { Some(user) } else { None }
    }

    pub fn may_read(&self, topic: &str) -> bool {
        matches!(self, Self::Anyone) || self.user().is_some_and(|user| user.read.matches(topic))
    }

    /// A producer needs a topic's metadata too.
    pub fn may_see(&self, topic: &str) -> bool {
        self.may_read(topic) || self.may_write(topic)
    }

    pub fn may_write(&self, topic: &str) -> bool {
        matches!(self, Self::Anyone) || self.user().is_some_and(|user| user.write.matches(topic))
    }

    /// A refusal is sent first, so that the client can report it, and then ends the connection.
    pub fn check_not_refused(&self) -> Result<()> {
        if let Self::Refused(reason) = self { Err(Error::refused(reason)) } else { Ok(()) }
    }

    pub fn handshake(&mut self, request: &Request) -> Result<Reply> {
        let asked: SaslHandshakeRequest = request.body()?;
        let (error, next) = match (&*self, Authenticator::begin(&asked.mechanism)) {
            _ if request.version == 0 => (
                Some(ResponseError::UnsupportedVersion),
                Self::Refused("SASL handshake 0 is too old"),
            ),
            (Self::Unknown(users), Some(login)) => (None, Self::LoggingIn(users, login)),
            (Self::Unknown(_), None) => (
                Some(ResponseError::UnsupportedSaslMechanism),
                Self::Refused("unknown SASL mechanism"),
            ),
            _ => (Some(ResponseError::IllegalSaslState), Self::Refused("SASL was not expected")),
        };
        *self = next;
        let response = SaslHandshakeResponse::default()
            .with_error_code(error.map_or(0, |error| error.code()))
            .with_mechanisms(Authenticator::MECHANISMS.map(text).into());
        request.reply(&response)
    }

    pub fn authenticate(&mut self, request: &Request) -> Result<Reply> {
        const WRONG: &str = "Authentication failed: wrong user name or password";
        let asked: SaslAuthenticateRequest = request.body()?;
        let Self::LoggingIn(users, login) = self else {
            return Err(Error::refused("SaslAuthenticate came without a handshake"));
        };
        let response = SaslAuthenticateResponse::default();
        request.reply(&match users.step(login, &asked.auth_bytes) {
            Some((answer, user)) => {
                if let Some(user) = user {
                    *self = Self::User(user);
                }
                response.with_auth_bytes(answer.into())
            }
            None => {
                *self = Self::Refused(WRONG);
                let code = ResponseError::SaslAuthenticationFailed.code();
                response.with_error_code(code).with_error_message(Some(text(WRONG)))
            }
        })
    }
}
