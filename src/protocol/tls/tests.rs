//! Subjects, their patterns, and the certificates that are issued for them.

use std::time::Duration;

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, DnValue, IsCa, KeyPair,
};
use tokio_rustls::rustls::pki_types::UnixTime;
use tokio_rustls::rustls::server::WebPkiClientVerifier;

use super::*;
use crate::base::Timestamp;

/// The attributes are in Kafka's order.
fn certificate(attributes: &[(DnType, DnValue)]) -> Certificate {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    for (name, value) in attributes.iter().rev().cloned() {
        params.distinguished_name.push(name, value);
    }
    Certificate::parse(params.self_signed(&KeyPair::generate().unwrap()).unwrap().der()).unwrap()
}

fn named(name: &str, organisation: &str) -> Certificate {
    certificate(&[
        (DnType::CommonName, name.into()),
        (DnType::OrganizationName, organisation.into()),
    ])
}

fn matches(pattern: &str, certificate: &Certificate) -> bool {
    pattern.parse::<SubjectPattern>().unwrap().matches(&certificate.subject)
}

#[test]
fn a_pattern_as_people_write_it_matches_its_subject() {
    let subject = named("app-1.eu", "Ärger, Inc.");
    assert_eq!(subject.subject.to_string(), r"CN=app-1.eu,O=Ärger\, Inc.");
    for pattern in [
        r"CN=app-1.eu,O=Ärger\, Inc.",
        r#" cn = app-1.eu , o = "Ärger, Inc." "#,
        "User:CN=app-*,O=*",
        "2.5.4.3=*-*.eu,O=Ä*",
        "CN=#0C086170702d312e6575,O=*",
        "*",
    ] {
        assert!(matches(pattern, &subject), "{pattern}");
    }
    for pattern in
        ["CN=*", "O=*,CN=*", "CN=*+O=*", "CN=App-*,O=*", "CN=app-1,O=*", "CN=app-1.eu*u,O=*"]
    {
        assert!(!matches(pattern, &subject), "{pattern}");
    }
    for wrong in
        ["", "ana", "/O=Example/CN=ana", "CN=a,", "CN=Acme, Inc.", "CN=\"a", r"CN=\C3\84", "XY=a"]
    {
        assert!(wrong.parse::<SubjectPattern>().is_err(), "{wrong}");
    }
}

#[test]
fn an_attribute_without_a_name_in_kafka_matches_in_each_tools_spelling() {
    let email = DnType::CustomDnType(vec![1, 2, 840, 113_549, 1, 9, 1]);
    let subject = certificate(&[
        (email, DnValue::Ia5String("a@b".try_into().unwrap())),
        (DnType::CommonName, "a=b".into()),
    ]);
    let principal = r"1.2.840.113549.1.9.1=#1603614062,CN=a\=b";
    assert_eq!(subject.subject.to_string(), principal);
    for pattern in [principal, "subject=emailAddress=a@b,CN=a=b", r#"EMAILADDRESS=*@b, CN="a=b""#] {
        assert!(matches(pattern, &subject), "{pattern}");
    }
}

#[test]
fn no_value_passes_for_another_attribute_or_breaks_a_log_line() {
    let one_attribute = certificate(&[(DnType::CommonName, "app-1,O=Example".into())]);
    assert!(!matches("CN=app-*,O=Example", &one_attribute));
    assert!(!matches("*", &certificate(&[])));
    for name in ["*", "a+OU=b", "#0c0161", " a", "a\nb\u{1b}", "\"a\"\\", ""] {
        let subject = named(name, "x");
        let shown = subject.subject.to_string();
        assert!(!shown.contains(char::is_control) && matches(&shown, &subject), "{shown}");
        assert!(!matches(&shown, &named("a", "x")), "{shown}");
    }
}

fn issuer_with(key: &KeyPair, is_ca: IsCa, now: Timestamp) -> (Result<Issuer>, RootCertStore) {
    let dir = tempfile::tempdir().unwrap();
    let mut params = CertificateParams::default();
    params.is_ca = is_ca;
    let [cert_file, key_file] = ["cert", "key"].map(|name| dir.path().join(name));
    let pem = params.self_signed(key).unwrap().pem().replace('\n', "\r\n");
    std::fs::write(&cert_file, format!("\u{feff}{pem}")).unwrap();
    std::fs::write(&key_file, key.serialize_pem()).unwrap();
    let subjects = vec!["CN=*,O=Example".parse().unwrap()];
    (Issuer::load(&cert_file, &key_file, subjects, now), roots(Some(&cert_file)).unwrap())
}

#[test]
fn an_issued_certificate_has_the_clients_subject_and_never_outlasts_it() {
    let is_ca = || IsCa::Ca(BasicConstraints::Unconstrained);
    let [this_century, next] = [1_800_000_000_000, 4_200_000_000_000].map(Timestamp);
    for (algorithm, now) in [
        (&rcgen::PKCS_ECDSA_P256_SHA256, this_century),
        (&rcgen::PKCS_ECDSA_P384_SHA384, next),
        (&rcgen::PKCS_ECDSA_P521_SHA512, this_century),
        (&rcgen::PKCS_ED25519, this_century),
        (&rcgen::PKCS_RSA_SHA256, this_century),
    ] {
        let (issuer, roots) = issuer_with(&KeyPair::generate_for(algorithm).unwrap(), is_ca(), now);
        let issuer = issuer.unwrap();
        let client = certificate(&[
            (DnType::CommonName, DnValue::TeletexString("ana".try_into().unwrap())),
            (DnType::OrganizationName, DnValue::PrintableString("Example".try_into().unwrap())),
        ]);
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
        let verifier = verifier.build().unwrap();
        for (remaining, lasts) in [(10, 10), (100_000, 300)] {
            let client =
                Certificate { not_after: now + Duration::from_secs(remaining), ..client.clone() };
            let chain = &issuer.issue(&client, now).unwrap().cert;
            let issued = Certificate::parse(&chain[0]).unwrap();
            assert_eq!((&issued.subject.der, issued.is_authority), (&client.subject.der, false));
            let is_valid_after = |seconds: u64| {
                let at =
                    UnixTime::since_unix_epoch(Duration::from_secs(now.0 as u64 / 1000 + seconds));
                verifier.verify_client_cert(&chain[0], &chain[1..], at).is_ok()
            };
            assert_eq!([0, lasts, lasts + 1].map(is_valid_after), [true, true, false]);
        }
        let expired = Certificate { not_after: now - Duration::from_secs(1), ..client };
        assert!(
            issuer.issue(&expired, now).is_err()
                && issuer.issue(&named("ana", "Other"), now).is_err()
        );
    }
    let key = KeyPair::generate().unwrap();
    let refusal = |is_ca, now| issuer_with(&key, is_ca, now).0.err().unwrap().to_string();
    assert!(refusal(IsCa::NoCa, this_century).contains("CA:TRUE"));
    assert!(refusal(is_ca(), Timestamp(i64::MAX)).contains("has expired"));
}
