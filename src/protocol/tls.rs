//! TLS for both sides. The upstream side has no client certificate, by design: the broker would
//! take every client of the proxy for the certificate's owner.

use std::path::Path;
use std::sync::Arc;

use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::base::{Error, IoContext, Result, blocking};

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let pem = blocking(|| std::fs::read(path)).doing("read", path)?;
    let found: Option<Vec<_>> = CertificateDer::pem_slice_iter(&pem).map(Result::ok).collect();
    let found = found.filter(|found| !found.is_empty());
    found.ok_or_else(|| Error::usage("it holds no certificate in PEM form").at(path.display()))
}

/// TLS for connections from clients.
pub fn acceptor(cert_file: &Path, key_file: &Path) -> Result<TlsAcceptor> {
    let chain = certificates(cert_file)?;
    let pem = blocking(|| std::fs::read(key_file)).doing("read", key_file)?;
    // The parser's own error could quote the key.
    let key = PrivateKeyDer::from_pem_slice(&pem).map_err(|_| {
        Error::usage("it holds no unencrypted key in PEM form").at(key_file.display())
    })?;
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|cause| Error::usage(cause).at(cert_file.display()))?;
    Ok(Arc::new(config).into())
}

/// TLS for connections to brokers. Trusts `ca_file` alone, or without it the system's roots.
pub fn connector(ca_file: Option<&Path>) -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca_file {
        Some(path) => certificates(path)?,
        None => blocking(rustls_native_certs::load_native_certs).certs,
    });
    if roots.is_empty() {
        return Err(Error::usage("no usable root certificate; set serve.upstream_tls.ca_file"));
    }
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let config = builder.map_err(Error::usage)?.with_root_certificates(roots).with_no_client_auth();
    Ok(Arc::new(config).into())
}
