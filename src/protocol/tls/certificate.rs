//! What Frostline needs to know of an X.509 certificate.

use x509_parser::prelude::{FromDer, X509Certificate};

use super::Subject;
use crate::base::{Error, Result, Timestamp};

#[derive(Clone, Debug)]
pub struct Certificate {
    pub subject: Subject,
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
            not_after: Timestamp(parsed.validity().not_after.timestamp().saturating_mul(1000)),
            is_authority: parsed.is_ca() && may_sign,
        })
    }

    pub fn check_not_expired(&self, now: Timestamp) -> Result<()> {
        if now > self.not_after {
            let message = format_args!("the certificate of {} has expired", self.subject);
            return Err(Error::refused(message));
        }
        Ok(())
    }
}
