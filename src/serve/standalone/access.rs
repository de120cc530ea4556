//! Who a client is, and which topics it may use.

use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};

use crate::archive::Topic;
use crate::base::globs::Globs;
use crate::base::{Error, Result};
use crate::protocol::{Authenticator, Login, Reply, Request, User, text};

const WRONG_LOGIN: &str = "Authentication failed: wrong user name or password";

#[derive(Clone, Copy)]
pub enum Right {
    Read,
    Write,
    /// To get a topic's metadata, which both consumers and producers need.
    See,
}

pub enum Access<'a> {
    Anyone,
    Unknown(&'a Authenticator),
    /// After version 0 of the handshake, tokens travel in frames without Kafka's headers.
    LoggingIn {
        users: &'a Authenticator,
        login: Login,
        bare_tokens: bool,
    },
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

    /// Whether any pattern that grants `right` passes the test.
    fn grants(&self, right: Right, test: impl Fn(&Globs) -> bool) -> bool {
        let holds = |user: &User| match right {
            Right::Read => test(&user.read),
            Right::Write => test(&user.write),
            Right::See => test(&user.read) || test(&user.write),
        };
        matches!(self, Self::Anyone) || self.user().is_some_and(holds)
    }

    pub fn has(&self, right: Right, name: &str) -> bool {
        self.grants(right, |globs| globs.matches(name))
    }

    /// An earlier topic of a name may have had another owner. So it takes a grant that spells out
    /// the name it is served under, or one pattern that matches both that and its original name.
    pub fn has_on(&self, right: Right, topic: &Topic) -> bool {
        if topic.current {
            return self.has(right, topic.name.as_str());
        }
        let served = topic.public_name();
        self.grants(right, |globs| {
            let original = globs.matching(topic.name.as_str());
            globs.matching(&served).iter().any(|it| *it == served || original.contains(it))
        })
    }

    pub fn may_read(&self, topic: &str) -> bool {
        self.has(Right::Read, topic)
    }

    pub fn may_write(&self, topic: &str) -> bool {
        self.has(Right::Write, topic)
    }

    /// A refusal is sent first, so that the client can report it, and then ends the connection.
    pub fn check_not_refused(&self) -> Result<()> {
        if let Self::Refused(reason) = self { Err(Error::refused(reason)) } else { Ok(()) }
    }

    pub fn handshake(&mut self, request: &Request) -> Result<Reply> {
        let asked: SaslHandshakeRequest = request.body()?;
        let (error, next) = match (&*self, Authenticator::begin(&asked.mechanism)) {
            (Self::Unknown(users), Some(login)) => {
                (None, Self::LoggingIn { users, login, bare_tokens: request.version == 0 })
            }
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

    /// The answer to one of the client's tokens. `None` if the login has failed.
    fn step(&mut self, token: &[u8]) -> Result<Option<String>> {
        let Self::LoggingIn { users, login, .. } = self else {
            return Err(Error::refused("SaslAuthenticate came without a handshake"));
        };
        let Some((answer, user)) = users.step(login, token) else {
            *self = Self::Refused(WRONG_LOGIN);
            return Ok(None);
        };
        if let Some(user) = user {
            *self = Self::User(user);
        }
        Ok(Some(answer))
    }

    pub fn authenticate(&mut self, request: &Request) -> Result<Reply> {
        let asked: SaslAuthenticateRequest = request.body()?;
        let response = SaslAuthenticateResponse::default();
        request.reply(&match self.step(&asked.auth_bytes)? {
            Some(answer) => response.with_auth_bytes(answer.into()),
            None => response
                .with_error_code(ResponseError::SaslAuthenticationFailed.code())
                .with_error_message(Some(text(WRONG_LOGIN))),
        })
    }

    pub fn expects_bare_token(&self) -> bool {
        matches!(self, Self::LoggingIn { bare_tokens: true, .. })
    }

    /// Such a frame has no place for an error, so a broker just closes the connection.
    pub fn bare_token(&mut self, token: &[u8]) -> Result<Reply> {
        let answer = self.step(token)?.ok_or_else(|| Error::refused(WRONG_LOGIN))?;
        Ok(Reply::of(answer.into()))
    }
}
