//! Issues the certificate with which the proxy reaches a broker for one client. It has the client's
//! subject and nothing else of the client's certificate, and a new key that never leaves memory.
//!
//! The certificate is assembled here, because the usual crates encode a subject anew, and a broker
//! must see the same bytes as from the client.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair};
use tokio_rustls::rustls::SignatureScheme;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use tokio_rustls::rustls::sign::{CertifiedKey, Signer};
use yasna::models::ObjectIdentifier;
use yasna::tags::{TAG_GENERALIZEDTIME, TAG_UTCTIME};
use yasna::{DERWriter, Tag, construct_der};

use super::{Certificate, SubjectPattern, pem, provider};
use crate::base::{Error, Result, Timestamp, unpredictable};

/// A broker checks a certificate only in the handshake, so this need only cover a difference of
/// clocks, in either direction.
const VALID_FOR: Duration = Duration::from_secs(300);

/// Each kind of issuing key, and the object identifier of its signatures.
const ALGORITHMS: &[(SignatureScheme, &[u64])] = &[
    (SignatureScheme::ECDSA_NISTP256_SHA256, &[1, 2, 840, 10045, 4, 3, 2]),
    (SignatureScheme::ECDSA_NISTP384_SHA384, &[1, 2, 840, 10045, 4, 3, 3]),
    (SignatureScheme::ECDSA_NISTP521_SHA512, &[1, 2, 840, 10045, 4, 3, 4]),
    (SignatureScheme::ED25519, &[1, 3, 101, 112]),
    (SignatureScheme::RSA_PKCS1_SHA256, &[1, 2, 840, 113_549, 1, 1, 11]),
];
const COMMON_NAME: &[u64] = &[2, 5, 4, 3];
const EXTENDED_KEY_USAGE: &[u64] = &[2, 5, 29, 37];
const CLIENT_AUTHENTICATION: &[u64] = &[1, 3, 6, 1, 5, 5, 7, 3, 2];
/// How X.509 numbers its version 3.
const VERSION: u8 = 2;

/// An issuing key that the brokers trust, and the subjects that it may be used for.
pub struct Issuer {
    pub certificate: Certificate,
    chain: Vec<CertificateDer<'static>>,
    signer: Box<dyn Signer>,
    algorithm: &'static [u64],
    subjects: Vec<SubjectPattern>,
}

impl Issuer {
    pub fn load(
        cert_file: &Path,
        key_file: &Path,
        subjects: Vec<SubjectPattern>,
        now: Timestamp,
    ) -> Result<Self> {
        let certified = pem::certified_key(cert_file, key_file)?;
        let at_file = |error: Error| error.at(cert_file.display());
        let certificate = Certificate::first_in(&certified, now).map_err(at_file)?;
        let CertifiedKey { cert: chain, key, .. } = certified;
        if !certificate.is_authority {
            return Err(at_file(Error::usage("it may not sign certificates"))
                .remedy("give it CA:TRUE in basicConstraints, and keyCertSign in keyUsage"));
        }
        let usable =
            ALGORITHMS.iter().find_map(|&(scheme, id)| Some((key.choose_scheme(&[scheme])?, id)));
        let (signer, algorithm) = usable.ok_or_else(|| {
            Error::usage("it is no RSA, ECDSA or Ed25519 key").at(key_file.display())
        })?;
        Ok(Self { certificate, chain, signer, algorithm, subjects })
    }

    /// Whether `ca_file` lists this issuer's own certificate.
    pub fn is_in(&self, ca_file: &Path) -> bool {
        pem::certificates(ca_file)
            .is_ok_and(|all| self.chain.first().is_some_and(|own| all.contains(own)))
    }

    /// For a client whose certificate was verified. Fails unless its subject is allowed.
    pub fn issue(&self, client: &Certificate, now: Timestamp) -> Result<Arc<CertifiedKey>> {
        let subject = &client.subject;
        if !self.subjects.iter().any(|pattern| pattern.matches(subject)) {
            let message = format_args!("{subject} is not in serve.client_certificates.subjects");
            return Err(Error::refused(message));
        }
        client.check_not_expired(now)?;
        self.sign(&subject.der, client.not_after, now)
    }

    /// For `check`, to see whether the brokers trust this issuer.
    pub fn issue_for_check(&self, now: Timestamp) -> Result<Arc<CertifiedKey>> {
        let attribute = |out: DERWriter| {
            out.write_sequence(|out| {
                out.next().write_oid(&ObjectIdentifier::from_slice(COMMON_NAME));
                out.next().write_utf8_string("frostline-check");
            });
        };
        let subject = construct_der(|out| {
            out.write_sequence(|out| out.next().write_set(|out| attribute(out.next())));
        });
        self.sign(&subject, now + VALID_FOR, now)
    }

    fn sign(
        &self,
        subject: &[u8],
        not_after: Timestamp,
        now: Timestamp,
    ) -> Result<Arc<CertifiedKey>> {
        self.certificate.check_not_expired(now).map_err(|error| error.at("issuer_cert_file"))?;
        let no_key = || Error::internal("cannot make a key");
        let key =
            EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, &SystemRandom::new());
        let key = PrivatePkcs8KeyDer::from(key.map_err(|_| no_key())?.as_ref().to_vec());
        let key = provider().key_provider.load_private_key(key.into()).map_err(Error::internal)?;
        let public_key = key.public_key().ok_or_else(no_key)?;
        let validity = [now - VALID_FOR, not_after.min(now + VALID_FOR)];
        let signed = construct_der(|out| {
            out.write_sequence(|out| {
                out.next().write_tagged(Tag::context(0), |out| out.write_u8(VERSION));
                out.next().write_u64(unpredictable::<u64>().max(1));
                self.write_algorithm(out.next());
                out.next().write_der(&self.certificate.subject.der);
                out.next().write_sequence(|out| validity.map(|time| write_time(out.next(), time)));
                out.next().write_der(subject);
                out.next().write_der(&public_key);
                out.next().write_tagged(Tag::context(3), write_extensions);
            });
        });
        let signature = self.signer.sign(&signed).map_err(Error::internal)?;
        let issued = construct_der(|out| {
            out.write_sequence(|out| {
                out.next().write_der(&signed);
                self.write_algorithm(out.next());
                out.next().write_bitvec_bytes(&signature, 8 * signature.len());
            });
        });
        let chain = [issued.into()].into_iter().chain(self.chain.iter().cloned());
        Ok(Arc::new(CertifiedKey::new(chain.collect(), key)))
    }

    fn write_algorithm(&self, out: DERWriter) {
        out.write_sequence(|out| {
            out.next().write_oid(&ObjectIdentifier::from_slice(self.algorithm));
            if self.signer.scheme() == SignatureScheme::RSA_PKCS1_SHA256 {
                out.next().write_null();
            }
        });
    }
}

/// X.509 writes years before 2050 with two digits.
fn write_time(out: DERWriter, time: Timestamp) {
    let time = jiff::Timestamp::from_millisecond(time.0).unwrap_or_default();
    let text = time.strftime("%Y%m%d%H%M%SZ").to_string();
    let (tag, skipped) =
        if text.as_str() < "2050" { (TAG_UTCTIME, 2) } else { (TAG_GENERALIZEDTIME, 0) };
    out.write_tagged_implicit(tag, |out| out.write_bytes(&text.as_bytes()[skipped..]));
}

/// The only one says that the certificate is for a TLS client, so that it cannot pass for a broker's.
fn write_extensions(out: DERWriter) {
    let usages = construct_der(|out| {
        out.write_sequence(|out| {
            out.next().write_oid(&ObjectIdentifier::from_slice(CLIENT_AUTHENTICATION))
        });
    });
    out.write_sequence(|out| {
        out.next().write_sequence(|out| {
            out.next().write_oid(&ObjectIdentifier::from_slice(EXTENDED_KEY_USAGE));
            out.next().write_bytes(&usages);
        });
    });
}
