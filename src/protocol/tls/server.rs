//! TLS for connections from clients, and the checks on their certificates.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::client::verify_server_name;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::server::{
    NoServerSessionStorage, ParsedCertificate, WebPkiClientVerifier,
};
use tokio_rustls::rustls::sign::SingleCertAndKey;
use tokio_rustls::rustls::{CertificateError, Error as TlsError, ServerConfig};
use tokio_rustls::server::TlsStream;
use x509_parser::prelude::{CertificateRevocationList, FromDer};

use super::refusal::{ExplainingVerifier, explanation_in};
use super::{Certificate, pem, provider, roots};
use crate::base::{Error, Result, Timestamp};

/// Which clients' certificates are trusted.
#[derive(Clone)]
pub struct ClientTrust {
    pub ca_file: PathBuf,
    pub crl_files: Vec<PathBuf>,
    /// If not, a client without a certificate gets as far as a login.
    pub is_required: bool,
}

impl ClientTrust {
    /// With any revocation list, each CA in a client's chain needs one that has not expired. Also
    /// returns when the first of them does.
    fn verifier(&self, now: Timestamp) -> Result<(Arc<dyn ClientCertVerifier>, Option<Timestamp>)> {
        let roots = Arc::new(roots(Some(&self.ca_file))?);
        let mut builder = WebPkiClientVerifier::builder_with_provider(roots, provider())
            .enforce_revocation_expiration();
        if !self.is_required {
            builder = builder.allow_unauthenticated();
        }
        let mut expiries = Vec::new();
        for path in &self.crl_files {
            let lists = pem::revocation_lists(path)?;
            expiries.extend(lists.iter().filter_map(|list| next_update(list)));
            builder = builder.with_crls(lists);
            let fault = match builder.clone().build() {
                Err(cause) => format!("it is no revocation list of version 2 ({cause})"),
                Ok(_) if expiries.iter().any(|&expiry| expiry < now) => "it has expired".to_owned(),
                Ok(_) => continue,
            };
            return Err(Error::usage(fault)
                .at(path.display())
                .remedy("issue it again; `openssl ca -gencrl` needs `crlnumber` in its config"));
        }
        let verifier = builder
            .build()
            .map_err(|cause| Error::usage(cause.to_string()).at(self.ca_file.display()));
        Ok((verifier?, expiries.into_iter().min()))
    }
}

fn next_update(list: &[u8]) -> Option<Timestamp> {
    let (_, list) = CertificateRevocationList::from_der(list).ok()?;
    Some(Timestamp(list.next_update()?.timestamp().saturating_mul(1000)))
}

/// A listener's certificate, and how it verifies its clients'.
pub struct ServerTls {
    pub certificate: Certificate,
    pub crls_expire_at: Option<Timestamp>,
    der: CertificateDer<'static>,
    acceptor: TlsAcceptor,
    verifier: Arc<dyn ClientCertVerifier>,
}

impl ServerTls {
    pub fn load(
        cert_file: &Path,
        key_file: &Path,
        clients: Option<&ClientTrust>,
        now: Timestamp,
    ) -> Result<Self> {
        let key = pem::certified_key(cert_file, key_file)?;
        let certificate =
            Certificate::first_in(&key, now).map_err(|error| error.at(cert_file.display()))?;
        let der = key.end_entity_cert().map_err(Error::usage)?.clone().into_owned();
        let (verifier, crls_expire_at) = match clients {
            Some(clients) => clients.verifier(now)?,
            None => (WebPkiClientVerifier::no_client_auth(), None),
        };
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(Error::usage)?
            .with_client_cert_verifier(Arc::new(ExplainingVerifier(verifier.clone())))
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
        if clients.is_some() {
            // A resumed session would skip the checks on the client's certificate.
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
        }
        Ok(Self { certificate, crls_expire_at, der, acceptor: Arc::new(config).into(), verifier })
    }

    /// Whether a client would take its certificate for that of `host`.
    pub fn is_valid_for(&self, host: &str) -> bool {
        let parsed =
            ParsedCertificate::try_from(&self.der).ok().zip(ServerName::try_from(host).ok());
        parsed.is_some_and(|(certificate, name)| verify_server_name(&certificate, &name).is_ok())
    }

    pub async fn accept(
        self: Arc<Self>,
        socket: TcpStream,
    ) -> Result<(TlsStream<TcpStream>, Option<VerifiedClient>)> {
        let stream = self.acceptor.accept(socket).await.map_err(|cause| match cause.kind() {
            // As a load balancer's health check does.
            std::io::ErrorKind::UnexpectedEof | std::io::ErrorKind::ConnectionReset => {
                Error::unavailable(cause).at("TLS")
            }
            _ => explanation_in(&cause).unwrap_or_else(|| Error::refused(cause)).at("TLS"),
        })?;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let certificate = chain.first().map(|der| Certificate::parse(der)).transpose()?;
        Ok((
            stream,
            certificate.map(|it| VerifiedClient { certificate: it, chain, checked_by: self }),
        ))
    }
}

/// A client whose certificate passed the handshake.
pub struct VerifiedClient {
    pub certificate: Certificate,
    chain: Vec<CertificateDer<'static>>,
    checked_by: Arc<ServerTls>,
}

impl VerifiedClient {
    /// Fails once the certificate has expired, or `current` lists it as revoked. Other changes of
    /// trust leave an open connection alone.
    pub fn check_again(&mut self, current: Arc<ServerTls>, now: Timestamp) -> Result<()> {
        self.certificate.check_not_expired(now)?;
        if !Arc::ptr_eq(&self.checked_by, &current)
            && let Some((first, rest)) = self.chain.split_first()
        {
            let verdict = current.verifier.verify_client_cert(first, rest, UnixTime::now());
            if matches!(verdict, Err(TlsError::InvalidCertificate(CertificateError::Revoked))) {
                let subject = &self.certificate.subject;
                return Err(Error::refused(format_args!(
                    "the certificate of {subject} is revoked"
                )));
            }
            self.checked_by = current;
        }
        Ok(())
    }
}
