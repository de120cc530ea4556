//! Who a client is, and which topics it may use.

use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};

use crate::archive::Topic;
use crate::base::globs::Globs;
use crate::base::{Error, Result};
use crate::protocol::tls::Certificate;
use crate::protocol::{Authenticator, Login, Reply, Request, User, text};

const WRONG_LOGIN: &str = "Authentication failed: wrong user name or password";

#[derive(Clone, Copy)]
pub enum TopicRight {
    Read,
    Write,
    /// To get a topic's metadata, which both consumers and producers need.
    Describe,
}

/// Where a connection is in its login.
pub enum Access {
    /// The listener needs no login.
    Anyone,
    AwaitingHandshake(Arc<Authenticator>),
    LoggingIn {
        users: Arc<Authenticator>,
        login: Login,
        /// After version 0 of the handshake, tokens travel in frames without Kafka's headers.
        bare_tokens: bool,
    },
    User {
        user: Arc<User>,
        /// Where `user` is from.
        users: Arc<Authenticator>,
        /// As on a broker, such a client may still log in with a password.
        by_certificate: bool,
    },
    Refused(&'static str),
}

impl Access {
    pub fn new(users: Option<Arc<Authenticator>>, certificate: Option<&Certificate>) -> Self {
        let Some(users) = users else { return Self::Anyone };
        match certificate.and_then(|it| users.with_subject(&it.subject)) {
            Some(user) => Self::User { user, users, by_certificate: true },
            None => Self::AwaitingHandshake(users),
        }
    }

    /// Takes the client's rights from the `current` users. One that is no longer among them has none.
    pub fn follow(&mut self, current: Arc<Authenticator>, certificate: Option<&Certificate>) {
        match self {
            Self::AwaitingHandshake(users) => *users = current,
            Self::User { user, users, by_certificate } if !Arc::ptr_eq(users, &current) => {
                let found = match certificate.filter(|_| *by_certificate) {
                    Some(certificate) => current.with_subject(&certificate.subject),
                    None => current.with_password(&user.name),
                };
                let removed = || User { name: user.name.clone(), ..User::default() }.into();
                *user = found.unwrap_or_else(removed);
                *users = current;
            }
            _ => {}
        }
    }

    pub fn is_granted(&self) -> bool {
        matches!(self, Self::Anyone | Self::User { .. })
    }

    pub fn user(&self) -> Option<&User> {
        if let Self::User { user, .. } = self { Some(user) } else { None }
    }

    /// Whether any pattern that grants `right` passes the test.
    fn grants(&self, right: TopicRight, test: impl Fn(&Globs) -> bool) -> bool {
        let holds = |user: &User| match right {
            TopicRight::Read => test(&user.read),
            TopicRight::Write => test(&user.write),
            TopicRight::Describe => test(&user.read) || test(&user.write),
        };
        matches!(self, Self::Anyone) || self.user().is_some_and(holds)
    }

    pub fn has(&self, right: TopicRight, name: &str) -> bool {
        self.grants(right, |globs| globs.matches(name))
    }

    /// Whether the client has `right` on `topic`. An earlier incarnation may have had another
    /// owner. So it needs a grant that spells out its served name, or one pattern that matches both
    /// its served name and its original name.
    pub fn has_on_topic(&self, right: TopicRight, topic: &Topic) -> bool {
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
        self.has(TopicRight::Read, topic)
    }

    pub fn may_write(&self, topic: &str) -> bool {
        self.has(TopicRight::Write, topic)
    }

    /// Fails after a refused login, which closes the connection. Call it after the reply is sent,
    /// so that the client can report the refusal.
    pub fn check_not_refused(&self) -> Result<()> {
        if let Self::Refused(reason) = self { Err(Error::refused(reason)) } else { Ok(()) }
    }

    pub fn handshake(&mut self, request: &Request) -> Result<Reply> {
        let asked: SaslHandshakeRequest = request.body()?;
        let users = match self {
            Self::AwaitingHandshake(users) | Self::User { users, by_certificate: true, .. } => {
                Some(users.clone())
            }
            _ => None,
        };
        let (error, next) = match (users, Authenticator::begin(&asked.mechanism)) {
            (Some(users), Some(login)) => {
                (None, Self::LoggingIn { users, login, bare_tokens: request.version == 0 })
            }
            (Some(_), None) => (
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
            *self = Self::User { user, users: users.clone(), by_certificate: false };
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

    /// Answers a token that came without Kafka's headers. The reply has no field for an error, so a
    /// failed login closes the connection, as on a broker.
    pub fn bare_token(&mut self, token: &[u8]) -> Result<Reply> {
        let answer = self.step(token)?.ok_or_else(|| Error::refused(WRONG_LOGIN))?;
        Ok(Reply::of(answer.into()))
    }
}
