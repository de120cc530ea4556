//! Reads certificates, keys and revocation lists from files.

use std::path::Path;

use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, PrivateKeyDer,
};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{Error as TlsError, InconsistentKeys};

use crate::base::{Error, IoContext, Result, blocking};

/// The first byte of any of these in DER form.
const SEQUENCE: u8 = 0x30;

/// Without the byte order mark that some editors add.
fn read(path: &Path) -> Result<Vec<u8>> {
    let bytes = blocking(|| std::fs::read(path)).doing("read", path)?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

/// `None` if there is none, or any is cut short.
fn all_in<T: PemObject>(pem: &[u8]) -> Option<Vec<T>> {
    let found: Option<Vec<_>> = T::pem_slice_iter(pem).map(Result::ok).collect();
    found.filter(|found| !found.is_empty())
}

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    all_in(&read(path)?)
        .ok_or_else(|| Error::usage("it holds no certificate in PEM form").at(path.display()))
}

/// Authorities publish these in DER form as often as in PEM.
pub fn revocation_lists(path: &Path) -> Result<Vec<CertificateRevocationListDer<'static>>> {
    let bytes = read(path)?;
    let lists =
        all_in(&bytes).or_else(|| bytes.starts_with(&[SEQUENCE]).then(|| vec![bytes.into()]));
    lists.ok_or_else(|| Error::usage("it holds no revocation list").at(path.display()))
}

pub fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    // The parser's own error could quote the key.
    PrivateKeyDer::from_pem_slice(&read(path)?)
        .map_err(|_| Error::usage("it holds no unencrypted key in PEM form").at(path.display()))
}

/// A chain of certificates, with the key of the first.
pub fn certified_key(cert_file: &Path, key_file: &Path) -> Result<CertifiedKey> {
    let chain = certificates(cert_file)?;
    CertifiedKey::from_der(chain, private_key(key_file)?, &super::provider()).map_err(|cause| {
        let error = match cause {
            TlsError::InconsistentKeys(InconsistentKeys::KeyMismatch) => Error::usage(
                format_args!("its first certificate is not for the key in {}", key_file.display()),
            ),
            other => Error::usage(other),
        };
        error.at(cert_file.display())
    })
}
