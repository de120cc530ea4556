//! TLS for both sides, and client certificates as identities.

mod certificate;
mod issuer;
mod pem;
mod refusal;
mod server;
mod subject;

use std::path::Path;
use std::sync::Arc;

use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

pub use certificate::Certificate;
pub use issuer::Issuer;
pub use server::{ClientTrust, ServerTls, VerifiedClient};
pub use subject::{Subject, SubjectPattern};

use crate::base::{Error, Result, blocking};

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

/// The certificates in `ca_file` alone, or without it the system's.
fn roots(ca_file: Option<&Path>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca_file {
        Some(path) => pem::certificates(path)?,
        None => blocking(rustls_native_certs::load_native_certs).certs,
    });
    if roots.is_empty() {
        return Err(Error::usage("no usable root certificate; set ca_file"));
    }
    Ok(roots)
}

/// TLS for Frostline's own connections. `identity` names a client certificate and its key.
pub fn client_config(
    ca_file: Option<&Path>,
    identity: Option<(&Path, &Path)>,
) -> Result<ClientConfig> {
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.map_err(Error::usage)?.with_root_certificates(roots(ca_file)?);
    let Some((cert_file, key_file)) = identity else { return Ok(builder.with_no_client_auth()) };
    builder
        .with_client_auth_cert(pem::certificates(cert_file)?, pem::private_key(key_file)?)
        .map_err(|cause| Error::usage(cause).at(cert_file.display()))
}

#[cfg(test)]
mod tests;
