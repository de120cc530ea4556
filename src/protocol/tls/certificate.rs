//! What Frostline needs to know of an X.509 certificate.

use tokio_rustls::rustls::sign::CertifiedKey;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::Subject;
use crate::base::{Error, Result, Timestamp};

#[derive(Clone, Debug)]
pub struct Certificate {
    pub subject: Subject,
    pub version: u32,
    pub not_after: Timestamp,
    /// Whether it may sign other certificates.
    pub is_authority: bool,
}

impl Certificate {
    /// Checks no signature.
    pub fn parse(der: &[u8]) -> Result<Self> {
        let (_, parsed) = X509Certificate::from_der(der)
            .map_err(|_| Error::refused("a certificate is malformed"))?;
        let may_sign =
            parsed.key_usage().is_ok_and(|usage| usage.is_none_or(|it| it.value.key_cert_sign()));
        Ok(Self {
            subject: Subject::of(parsed.subject()),
            version: parsed.version().0.saturating_add(1),
            not_after: Timestamp(parsed.validity().not_after.timestamp().saturating_mul(1000)),
            is_authority: parsed.is_ca() && may_sign,
        })
    }

    /// The certificate of a key from the config. One that has expired is a mistake there.
    pub(super) fn first_in(key: &CertifiedKey, now: Timestamp) -> Result<Self> {
        let certificate = Self::parse(key.end_entity_cert().map_err(Error::usage)?);
        let current = certificate.and_then(|it| it.check_not_expired(now).map(|()| it));
        current.map_err(|error| Error::usage(error.to_string()))
    }

    pub fn check_not_expired(&self, now: Timestamp) -> Result<()> {
        if now > self.not_after {
            let message = format_args!("the certificate of {} has expired", self.subject);
            return Err(Error::refused(message));
        }
        Ok(())
    }
}
