//! Says whose certificate was refused, and why, in an operator's words.

use std::sync::Arc;

use tokio_rustls::rustls::client::danger::HandshakeSignatureValid;
use tokio_rustls::rustls::pki_types::{CertificateDer, UnixTime};
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error as TlsError, OtherError,
    SignatureScheme,
};

use super::Certificate;
use crate::base::Error;

/// Decides exactly as the verifier in it does. Only its errors say more.
#[derive(Debug)]
pub struct ExplainingVerifier(pub Arc<dyn ClientCertVerifier>);

fn explain(cause: &TlsError, client: &Certificate) -> String {
    use CertificateError::*;
    let TlsError::InvalidCertificate(fault) = cause else { return format!("is refused: {cause}") };
    let reason = match fault {
        _ if client.version < 3 => {
            "is of X.509 version 1; issue it again with any extension, such as extendedKeyUsage=clientAuth"
        }
        Revoked => "is revoked",
        Expired | ExpiredContext { .. } => "has expired, or its CA's has",
        NotValidYet | NotValidYetContext { .. } => "is not valid yet; check the clocks",
        UnknownIssuer | BadSignature => {
            "is from no CA in ca_file; add its CA, or have the client send its intermediate ones"
        }
        UnknownRevocationStatus => "has a CA in its chain that has no list in crl_files",
        ExpiredRevocationList | ExpiredRevocationListContext { .. } => {
            "cannot be checked, because a list in crl_files has expired"
        }
        InvalidPurpose | InvalidPurposeContext { .. } => "lacks clientAuth in its extendedKeyUsage",
        Other(_) if client.is_authority => {
            "is a CA's; issue it again with CA:FALSE in basicConstraints"
        }
        _ => return format!("is refused: {cause}"),
    };
    reason.to_owned()
}

/// The explanation in the error of a failed handshake, if it has one.
pub fn explanation_in(cause: &std::io::Error) -> Option<Error> {
    match cause.get_ref()?.downcast_ref()? {
        TlsError::InvalidCertificate(CertificateError::Other(other)) => {
            other.0.downcast_ref().cloned()
        }
        _ => None,
    }
}

impl ClientCertVerifier for ExplainingVerifier {
    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, TlsError> {
        self.0.verify_client_cert(certificate, intermediates, now).map_err(|cause| {
            let Ok(client) = Certificate::parse(certificate) else { return cause };
            let (subject, reason) = (client.subject.to_string(), explain(&cause, &client));
            let error = Error::refused(format_args!("the certificate of {subject:.500} {reason}"));
            CertificateError::Other(OtherError(Arc::new(error))).into()
        })
    }

    fn offer_client_auth(&self) -> bool {
        self.0.offer_client_auth()
    }

    fn client_auth_mandatory(&self) -> bool {
        self.0.client_auth_mandatory()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.0.root_hint_subjects()
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, TlsError> {
        self.0.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, TlsError> {
        self.0.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
