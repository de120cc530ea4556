//! Certificate authorities, and a tunnel that lets the bare client speak TLS.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer,
    DistinguishedName, DnType, IsCa, KeyIdMethod, KeyPair, RevokedCertParams, SerialNumber,
    date_time_ymd,
};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use super::wire::Client;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    dir: PathBuf,
    pub cert_file: String,
    pub key_file: String,
}

/// With the subject `CN=<name>,O=Example`, and the name as its serial number.
fn params_for(name: &str) -> CertificateParams {
    let hosts = ["127.0.0.1", "*.kafka.test"].map(str::to_owned);
    let mut params = CertificateParams::new(hosts).unwrap();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "Example");
    params.distinguished_name.push(DnType::CommonName, name);
    params.serial_number = Some(SerialNumber::from_slice(name.as_bytes()));
    params
}

fn write(dir: &Path, name: &str, text: &str) -> String {
    std::fs::write(dir.join(name), text).unwrap();
    dir.join(name).display().to_string()
}

impl Authority {
    pub fn new(dir: &Path, name: &str) -> Self {
        let mut params = params_for(name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let key = KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap();
        let key_file = write(dir, &format!("{name}.key"), &key.serialize_pem());
        let issuer = CertifiedIssuer::self_signed(params, key).unwrap();
        let cert_file = write(dir, &format!("{name}.crt"), &issuer.pem());
        Self { issuer, dir: dir.to_owned(), cert_file, key_file }
    }

    /// Returns a file with both key and certificate, which suits a client or a server.
    pub fn issue(&self, name: &str) -> String {
        self.issue_with(name, |_| {})
    }

    pub fn issue_with(&self, name: &str, adjust: impl FnOnce(&mut CertificateParams)) -> String {
        let mut params = params_for(name);
        adjust(&mut params);
        let key = KeyPair::generate().unwrap();
        let pem = key.serialize_pem() + &params.signed_by(&key, &self.issuer).unwrap().pem();
        write(&self.dir, &format!("{name}-{:x}.pem", rand::random::<u32>()), &pem)
    }

    /// Writes the one revocation list, and returns its path.
    pub fn revoke(&self, names: &[&str]) -> String {
        let revoked = names.iter().map(|name| RevokedCertParams {
            serial_number: SerialNumber::from_slice(name.as_bytes()),
            revocation_time: date_time_ymd(2020, 1, 1),
            reason_code: None,
            invalidity_date: None,
        });
        let list = CertificateRevocationListParams {
            this_update: date_time_ymd(2020, 1, 1),
            next_update: date_time_ymd(2200, 1, 1),
            crl_number: SerialNumber::from(1 + names.len() as u64),
            issuing_distribution_point: None,
            revoked_certs: revoked.collect(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        write(&self.dir, "revoked.crl", &list.signed_by(&self.issuer).unwrap().pem().unwrap())
    }

    /// Settings for a Java client that trusts this authority, and has the certificate `identity`.
    pub fn java_settings(&self, identity: &str) -> Vec<String> {
        let hosts = (0..10).map(|id| format!("127.0.0.1 b{id}.kafka.test\n")).collect::<String>();
        vec![
            format!("jdk.net.hosts.file={}", write(&self.dir, "hosts", &hosts)),
            "security.protocol=SSL".into(),
            "ssl.truststore.type=PEM".into(),
            format!("ssl.truststore.location={}", self.cert_file),
            "ssl.keystore.type=PEM".into(),
            format!("ssl.keystore.location={identity}"),
        ]
    }

    /// The same for kcat.
    pub fn kcat_settings(&self, identity: &str) -> String {
        format!(
            "-X security.protocol=SSL -X ssl.ca.location={} -X ssl.certificate.location={identity} \
             -X ssl.key.location={identity}",
            self.cert_file
        )
    }

    /// Connects to `port` on loopback as the host `name`, trusting this authority. If the handshake
    /// fails, the client finds its connection closed.
    pub fn connect(&self, name: &str, port: u16, identity: Option<&str>) -> Client {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).unwrap();
        let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        let builder =
            builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        let config = match identity {
            None => builder.with_no_client_auth(),
            Some(file) => {
                let chain = vec![CertificateDer::from_pem_file(file).unwrap()];
                builder
                    .with_client_auth_cert(chain, PrivateKeyDer::from_pem_file(file).unwrap())
                    .unwrap()
            }
        };
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = Client::new(listener.local_addr().unwrap().port());
        let (near, _) = listener.accept().unwrap();
        near.set_nonblocking(true).unwrap();
        let name = ServerName::try_from(name.to_owned()).unwrap();
        let tunnel = async move {
            let far = tokio::net::TcpStream::connect(("127.0.0.1", port)).await?;
            far.set_nodelay(true)?;
            let mut far = TlsConnector::from(Arc::new(config)).connect(name, far).await?;
            tokio::io::copy_bidirectional(&mut tokio::net::TcpStream::from_std(near)?, &mut far)
                .await
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        std::thread::spawn(move || runtime.block_on(tunnel));
        client
    }
}
