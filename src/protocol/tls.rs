//! TLS for both sides, from files in PEM form.

use std::path::Path;
use std::sync::Arc;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};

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

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    let pem = blocking(|| std::fs::read(path)).doing("read", path)?;
    // The parser's own error could quote the key.
    PrivateKeyDer::from_pem_slice(&pem)
        .map_err(|_| Error::usage("it holds no unencrypted key in PEM form").at(path.display()))
}

/// TLS for connections from clients.
pub fn acceptor(cert_file: &Path, key_file: &Path) -> Result<TlsAcceptor> {
    let chain = certificates(cert_file)?;
    let key = private_key(key_file)?;
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|cause| Error::usage(cause).at(cert_file.display()))?;
    Ok(Arc::new(config).into())
}

/// TLS for Frostline's own connections. Trusts `ca_file` alone, or without it the system's roots.
/// `identity` names a client certificate and its key.
pub fn client_config(
    ca_file: Option<&Path>,
    identity: Option<(&Path, &Path)>,
) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca_file {
        Some(path) => certificates(path)?,
        None => blocking(rustls_native_certs::load_native_certs).certs,
    });
    if roots.is_empty() {
        return Err(Error::usage("no usable root certificate; set ca_file"));
    }
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.map_err(Error::usage)?.with_root_certificates(roots);
    let Some((cert_file, key_file)) = identity else { return Ok(builder.with_no_client_auth()) };
    builder
        .with_client_auth_cert(certificates(cert_file)?, private_key(key_file)?)
        .map_err(|cause| Error::usage(cause).at(cert_file.display()))
}
