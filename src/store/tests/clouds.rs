//! What each cloud's client sends, and what it makes of the replies.

use std::collections::HashMap;
use std::sync::Mutex;

use aws_lc_rs::encoding::AsDer;
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};

use super::*;
use crate::archive::Archive;
use crate::base::System;
use crate::testing::azurite;
use crate::testing::http::{Request, Response, Server, failure, header, reply, variables};

const KMS_KEY: &str = "projects/p/locations/eu/keyRings/r/cryptoKeys/k";

/// Opens a store at `endpoint`, with some variables replaced.
fn open_at(
    scheme: &str,
    endpoint: &str,
    changes: &[(&str, &str)],
    options: &Options,
) -> Result<Store> {
    let mut all = match scheme {
        "s3" => Minio::variables_for(endpoint),
        "gs" => Gcs::variables_for(endpoint),
        _ => Azurite::variables_for(endpoint),
    };
    all.retain(|(name, _)| changes.iter().all(|(changed, _)| name != changed));
    all.extend(variables(changes));
    Store::open(&format!("{scheme}://archive").parse()?, &all, options)
}

fn options(class: Option<&str>, key: Option<&str>) -> Options {
    let storage_class = class.map(Into::into);
    let encryption_key = key.map(Into::into);
    Options { storage_class, encryption_key, ..Options::default() }
}

/// A reply that any cloud's client takes for a successful write.
fn accept(_: &Request) -> Response {
    reply(200, &[("etag", "\"1\"")], "<Result><UploadId>1</UploadId><ETag>1</ETag></Result>")
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind, cause: &str) {
    let error = result.err().unwrap_or_else(|| panic!("no error about {cause:?}"));
    let text = error.to_string();
    assert!(error.kind() == kind && text.contains(cause), "wanted {cause:?} in {error:?}");
    assert!(!text.contains("hunter2"), "{text}");
}

#[tokio::test]
async fn only_segments_get_the_class_and_every_object_gets_the_key() {
    // `expected` has two letters for each request: `c` if it names the class, and `k` if it names
    // the key. The requests write a manifest, a small segment, and then a segment in parts.
    for (scheme, class, class_header, key_header, expected) in [
        (
            "s3",
            "GLACIER_IR",
            "x-amz-storage-class",
            "x-amz-server-side-encryption-aws-kms-key-id",
            "-k ck ck -- --",
        ),
        (
            "gs",
            "ARCHIVE",
            "x-goog-storage-class",
            "x-goog-encryption-kms-key-name",
            "-k ck ck -- --",
        ),
        ("az", "Cold", "x-ms-access-tier", "x-ms-encryption-scope", "-k ck -k ck"),
    ] {
        let server = Server::start(accept);
        let options = options(Some(&class.to_lowercase()), Some(KMS_KEY));
        let store = open_at(scheme, &server.url, &[], &options).unwrap();
        store.put("t.log/manifest.json", data("x"), Condition::Absent).await.unwrap();
        store.put("t/small.log", data("x"), Condition::Always).await.unwrap();
        let upload = store.begin_upload("t/large.log").await.unwrap();
        let part = Part { index: 0, position: Position(0), data: data("x") };
        let receipt = store.put_part(&upload, part).await.unwrap();
        store.complete_upload(&upload, vec![receipt]).await.unwrap();
        let summaries = server.seen().into_iter().map(|(request, _)| {
            let letter = |name, value, letter| match header(&request, name) {
                None => '-',
                Some(sent) if sent == value => letter,
                Some(_) => '?',
            };
            String::from_iter([letter(class_header, class, 'c'), letter(key_header, KMS_KEY, 'k')])
        });
        assert_eq!(summaries.collect::<Vec<_>>().join(" "), expected, "{scheme}");
    }
}

#[test]
fn a_class_or_key_that_cannot_work_is_refused() {
    let server = Server::start(accept);
    for (scheme, class, key, cause) in [
        ("s3", Some("GLACIER"), None, "cannot be read at once"),
        ("s3", Some("deep_archive"), None, "cannot be read at once"),
        ("az", Some("Archive"), None, "use one of Hot, Cool, Cold"),
        ("gs", Some("STANDARD_IA"), None, "is not a class of this store"),
        ("gs", None, Some("my-key"), "projects/PROJECT/locations"),
        ("s3", None, Some(""), "storage.encryption_key must be one word"),
        ("az", None, Some("a\nb"), "storage.encryption_key must be one word"),
        ("file", Some("STANDARD"), None, "remove storage.class"),
        ("file", None, Some("key"), "remove storage.encryption_key"),
    ] {
        let result = open_at(scheme, &server.url, &[], &options(class, key));
        assert_fails(result, ErrorKind::Usage, cause);
    }
}

#[test]
fn variables_that_cannot_work_are_refused_before_any_request() {
    use ErrorKind::{Refused, Usage};
    let server = Server::start(accept);
    for (scheme, name, value, kind, cause) in [
        ("s3", "AWS_ACCESS_KEY_ID", "", Refused, "credentials are missing"),
        ("gs", "GOOGLE_BEARER_TOKEN", "", Refused, "credentials are missing"),
        ("az", "AZURE_STORAGE_KEY", "", Refused, "credentials are missing"),
        ("az", "AZURE_CREDENTIAL_TYPE", "managed_identity", Refused, "credentials are missing"),
        ("gs", "GOOGLE_ALLOW_HTTP", "", Usage, "set GOOGLE_ALLOW_HTTP=true"),
        ("az", "AZURE_ALLOW_HTTP", "", Usage, "set AZURE_ALLOW_HTTP=true"),
        ("gs", "GOOGLE_BASE_URL", "127.0.0.1:1", Usage, "must look like"),
        ("az", "AZURE_STORAGE_ENDPOINT", "http://127.0.0.1:1?sig=hunter2", Usage, "must look like"),
        ("gs", "GOOGLE_APPLICATION_CREDENTIALS", "{\"key\": \"hunter2\"}", Usage, "name a file"),
        ("gs", "GOOGLE_SERVICE_ACCOUNT", "/absent.json", Usage, "/absent.json"),
        ("az", "AZURE_STORAGE_ACCOUNT", "", Usage, "set AZURE_STORAGE_ACCOUNT"),
        ("az", "AZURE_STORAGE_KEY", "hunter2!", Usage, "is not base64"),
        ("az", "AZURE_STORAGE_TOKEN", "hunter2\nx", Usage, "must be one word"),
        ("az", "AZURE_STORAGE_CONNECTION_STRING", "hunter2", Usage, "needs an AccountKey"),
        ("az", "AZURE_STORAGE_USE_EMULATOR", "true", Usage, "set AZURE_STORAGE_ENDPOINT"),
    ] {
        let result = open_at(scheme, &server.url, &[(name, value)], &Options::default());
        assert_fails(result, kind, cause);
    }
}

/// Writes an object with these variables changed, and returns the last request that the server saw.
async fn signed_request(
    scheme: &str,
    server: &Server,
    changes: &[(&str, &str)],
) -> hyper::Request<()> {
    let store = open_at(scheme, &server.url, changes, &options(None, Some(KMS_KEY))).unwrap();
    store.put("m", data("x"), Condition::Always).await.unwrap();
    server.seen().pop().unwrap().0
}

#[tokio::test]
async fn gcs_signs_with_a_service_accounts_key() {
    let key = aws_lc_rs::rsa::KeyPair::generate(aws_lc_rs::rsa::KeySize::Rsa2048).unwrap();
    let key = BASE64_STANDARD.encode(key.as_der().unwrap().as_ref());
    let account = serde_json::json!({
        "type": "service_account",
        "client_email": "sidecar@example.com",
        "private_key_id": "1",
        "private_key": format!("-----BEGIN PRIVATE KEY-----\n{key}\n-----END PRIVATE KEY-----\n"),
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    let server = Server::start(accept);
    std::fs::write(&file, account.to_string()).unwrap();
    for source in [
        ("GOOGLE_APPLICATION_CREDENTIALS", file.path().to_str().unwrap()),
        ("GOOGLE_SERVICE_ACCOUNT_KEY", &account.to_string()),
    ] {
        let request = signed_request("gs", &server, &[("GOOGLE_BEARER_TOKEN", ""), source]).await;
        let claims = header(&request, "authorization").unwrap().split('.').nth(1).unwrap();
        let claims = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(claims).unwrap()).unwrap();
        assert!(claims.contains("sidecar@example.com"), "{claims}");
    }
}

#[tokio::test]
async fn azure_takes_a_connection_string_a_signature_or_an_identity() {
    let server = Server::start(|request| match request.uri().path() {
        "/tenant/oauth2/v2.0/token" => {
            reply(200, &[], r#"{"access_token": "issued", "expires_in": 3600}"#)
        }
        "/stranger/oauth2/v2.0/token" => reply(401, &[], "invalid_client"),
        _ => accept(request),
    });
    let no_key = ("AZURE_STORAGE_KEY", "");
    let string =
        format!("AccountName=other;AccountKey={};BlobEndpoint={}/b/;", azurite::KEY, server.url);
    let unset = [no_key, ("AZURE_STORAGE_ACCOUNT", ""), ("AZURE_STORAGE_ENDPOINT", "")];
    let changes = [&unset[..], &[("AZURE_STORAGE_CONNECTION_STRING", &*string)]].concat();
    let request = signed_request("az", &server, &changes).await;
    assert_eq!(request.uri(), "/b/archive/m");
    assert!(header(&request, "authorization").unwrap().starts_with("SharedKey other:"));

    let request =
        signed_request("az", &server, &[no_key, ("AZURE_STORAGE_SAS_TOKEN", "?sig=s\n")]).await;
    assert_eq!((request.uri().query(), header(&request, "authorization")), (Some("sig=s"), None));

    let file = tempfile::NamedTempFile::new().unwrap();
    let identity = |tenant, proof| {
        let authority = ("AZURE_AUTHORITY_HOST", server.url.as_str());
        [no_key, authority, ("AZURE_CLIENT_ID", "id"), ("AZURE_TENANT_ID", tenant), proof]
    };
    let secret = ("AZURE_CLIENT_SECRET", "hunter2");
    for proof in [secret, ("AZURE_FEDERATED_TOKEN_FILE", file.path().to_str().unwrap())] {
        let request = signed_request("az", &server, &identity("tenant", proof)).await;
        assert_eq!(header(&request, "authorization"), Some("Bearer issued"));
    }
    let store = open_at("az", &server.url, &identity("stranger", secret), &Options::default());
    assert_fails(store.unwrap().get("m", 1).await, ErrorKind::Refused, "cannot get credentials");
}

#[tokio::test]
async fn each_refusal_names_its_remedy_whatever_the_call() {
    for (scheme, status, code, cause) in [
        ("s3", 403, "AccessDenied", "the bucket's policy"),
        ("s3", 403, "InvalidObjectState", "offline storage class"),
        ("s3", 400, "KMS.DisabledException", "check storage.encryption_key"),
        ("s3", 400, "InvalidStorageClass", "change storage.class"),
        ("gs", 404, "NoSuchBucket", "the bucket does not exist"),
        ("gs", 401, "AuthenticationRequired", "check GOOGLE_APPLICATION_CREDENTIALS"),
        ("gs", 403, "AccessDenied", "IAM roles"),
        ("gs", 403, "RetentionPolicyNotMet", "without a retention lock"),
        ("az", 404, "ContainerNotFound", "the container does not exist"),
        ("az", 403, "AuthenticationFailed", "check AZURE_STORAGE_ACCOUNT"),
        ("az", 403, "AuthorizationPermissionMismatch", "Storage Blob Data role"),
        ("az", 409, "BlobArchived", "offline storage class"),
        ("az", 403, "RequestForbiddenByContainerEncryptionPolicy", "check storage.encryption_key"),
    ] {
        let server = Server::start(move |_| failure(status, code));
        let store = open_at(scheme, &server.url, &[], &Options::default()).unwrap();
        assert_fails(store.get("m", 1).await, ErrorKind::Refused, cause);
        assert_fails(store.put("m", data("x"), Condition::Absent).await, ErrorKind::Refused, cause);
        assert_fails(store.list("t").await, ErrorKind::Refused, cause);
        assert_fails(store.delete("m").await, ErrorKind::Refused, cause);
    }
}

#[tokio::test]
async fn no_error_repeats_what_a_reply_echoes_of_the_request() {
    for (code, kind, cause) in [
        ("InvalidToken", ErrorKind::Refused, "rejects the credentials (InvalidToken)"),
        ("NewKindOfFault", ErrorKind::Unavailable, "answered 400 (NewKindOfFault): It is odd."),
    ] {
        let body = format!(
            "<Error><Code>{code}</Code><Message>It is odd.</Message><Token-0>hunter2</Token-0></Error>"
        );
        let server = Server::start(move |_: &Request| reply(400, &[], body.clone()));
        for scheme in ["s3", "gs", "az"] {
            let store = open_at(scheme, &server.url, &[], &Options::default()).unwrap();
            for error in [store.get("a", 1).await.err(), store.list("").await.err()] {
                // `Debug` shows the source too.
                assert!(!format!("{error:?}").contains("hunter2"), "{error:?}");
                assert_fails(error.map_or(Ok(()), Err), kind, cause);
            }
        }
    }
}

#[tokio::test]
async fn an_endless_reply_is_cut_off() {
    let huge = Bytes::from(vec![b' '; 33 << 20]);
    let status = Arc::new(Mutex::new(200));
    let server_status = status.clone();
    let server = Server::start(move |_| reply(*server_status.lock().unwrap(), &[], huge.clone()));
    for scheme in ["s3", "gs", "az"] {
        let store = open_at(scheme, &server.url, &[], &Options::default()).unwrap();
        *status.lock().unwrap() = 200;
        assert_fails(store.list("t").await, ErrorKind::Unavailable, "length limit");
        *status.lock().unwrap() = 400;
        assert_fails(store.get("m", 1).await, ErrorKind::Unavailable, "length limit");
    }
}

#[tokio::test]
async fn a_listing_that_repeats_its_page_token_is_cut_off() {
    let page = "<Page><NextContinuationToken>again</NextContinuationToken></Page>";
    let server = Server::start(move |_| reply(200, &[], page));
    let store = open_at("s3", &server.url, &[], &Options::default()).unwrap();
    assert_fails(store.list("t").await, ErrorKind::Unavailable, "the listing does not end");
}

#[tokio::test]
async fn throttled_gcs_writes_are_retried() {
    let gcs = Gcs::start(Rules::default());
    let store = open(&gcs.url(""), &gcs.variables());
    let archive = Archive::new(store.clone(), System::real(), 0);
    let competing_writers = async {
        store.put("counter", data("0"), Condition::Absent).await.unwrap();
        futures::future::join_all((0..2).map(|_| increment(&store, 1))).await;
        store.delete("counter").await.unwrap();
    };
    tokio::join!(archive.prepare_for_writing(), competing_writers).0.unwrap();
    let names: Vec<_> = store.list("").await.unwrap().objects.into_iter().map(|o| o.name).collect();
    assert_eq!(names, ["frostline.json"]);
    assert!(gcs.throttled() > 0);
}

#[tokio::test]
async fn a_write_that_stays_throttled_says_so_before_its_deadline() {
    let server = Server::start(|_| failure(429, "SlowDown"));
    // The ten bytes add ten seconds to the deadline, so that a busy machine does not reach it
    // first.
    let deadlines = Deadlines { base: Duration::from_secs(3), min_bytes_per_second: 1 };
    let store = open_at("gs", &server.url, &[], &Options { deadlines, ..Options::default() });
    let written = store.unwrap().put("m", data("0123456789"), Condition::Absent).await;
    assert_fails(written, ErrorKind::Unavailable, "limits the rate of requests (SlowDown)");
    assert!(server.seen().len() <= 18, "{} requests", server.seen().len());
}

#[tokio::test]
async fn a_store_that_refuses_quoted_etags_is_named_and_can_be_used() {
    let mut objects = HashMap::<String, Option<(usize, Bytes)>>::new();
    let mut writes = 0;
    let server = Server::start(move |request| {
        let stored = objects.entry(request.uri().path().to_owned()).or_default();
        let tag = stored.as_ref().map(|(number, _)| number.to_string());
        let fails = header(request, "if-none-match").is_some() && tag.is_some()
            || header(request, "if-match").is_some_and(|wanted| Some(wanted) != tag.as_deref());
        match request.method().as_str() {
            "PUT" if fails => return failure(412, "PreconditionFailed"),
            "PUT" => {
                *stored = Some((writes, request.body().clone()));
                writes += 1;
            }
            "DELETE" => *stored = None,
            _ => {}
        }
        let (number, body) = stored.clone().unwrap_or_default();
        let body = if request.method() == "GET" { body } else { Bytes::new() };
        let headers = [
            ("etag", &*format!("\"{number}\"")),
            ("last-modified", "Tue, 29 Dec 2026 00:00:00 GMT"),
        ];
        reply(200, &headers, body)
    });
    let probe = async |unquoted_etags| {
        let store =
            open_at("s3", &server.url, &[], &Options { unquoted_etags, ..Options::default() });
        Archive::new(store.unwrap(), System::real(), 0).probe().await
    };
    assert_fails(probe(false).await, ErrorKind::Unsupported, "storage.unquoted_etags");
    assert_eq!(server.seen().pop().unwrap().0.method(), "DELETE");
    probe(true).await.unwrap();
}

#[tokio::test]
async fn no_key_is_mistaken_for_an_error_and_no_error_for_a_success() {
    let server = Server::start(|request| match request.uri().path() {
        path if path.contains("broken") => {
            reply(200, &[], "<Error><Code>InternalError</Code></Error>")
        }
        path if request.method() == "POST" => {
            let fields = format!("<Key>{path}</Key><ETag>1</ETag>");
            reply(
                200,
                &[],
                format!("<CompleteMultipartUploadResult>{fields}</CompleteMultipartUploadResult>"),
            )
        }
        _ => failure(404, "NoSuchKey"),
    });
    let store = open_at("s3", &server.url, &[], &Options::default()).unwrap();
    let complete = async |key: &str| {
        store.complete_upload(&Upload { key: key.into(), id: "1".into() }, vec!["1".into()]).await
    };
    for key in ["app.InternalErrors/0.log", "SlowDown/0.log", "latest/api/token/topic.json"] {
        complete(key).await.unwrap();
        assert_eq!(kind(store.get(key, 1).await), Some(ErrorKind::Missing));
    }
    assert_eq!(kind(complete("broken").await), Some(ErrorKind::Unavailable));
}

#[test]
fn an_identity_that_would_be_ignored_is_refused() {
    let open = |scheme, changes: &[(&str, &str)]| {
        open_at(scheme, "http://127.0.0.1:1", changes, &Options::default())
    };
    for name in
        ["AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_ROLE_ARN"]
    {
        // Keys in the environment come first in Amazon's own tools too.
        assert!(open("s3", &[(name, "x")]).is_ok());
        assert_fails(open("s3", &[(name, "x"), ("AWS_ACCESS_KEY_ID", "")]), ErrorKind::Usage, name);
    }
    let name = "GOOGLE_IMPERSONATE_SERVICE_ACCOUNT";
    assert_fails(open("gs", &[(name, "x")]), ErrorKind::Usage, name);
}

#[tokio::test]
async fn soft_delete_is_seen_where_the_store_lists_it() {
    for (scheme, status, body, expected) in [
        ("gs", 200, r#"{"items": [{"name": "root"}]}"#, Some(true)),
        ("gs", 200, "{}", Some(false)),
        ("gs", 400, "Soft delete policy is required", Some(false)),
        ("gs", 403, "", None),
        ("az", 200, "<Blob><Name>root</Name><Deleted>true</Deleted></Blob>", Some(true)),
        ("az", 200, "<Blob><Name>root</Name></Blob>", Some(false)),
        ("az", 403, "", None),
    ] {
        let server = Server::start(move |_| reply(status, &[], body));
        let store = open_at(scheme, &server.url, &[], &Options::default()).unwrap();
        assert_eq!(store.has_soft_deleted().await.ok(), expected, "{scheme} {body}");
        let query = server.seen()[0].0.uri().query().unwrap().to_owned();
        assert!(query.contains("softDeleted=true") || query.contains("include=deleted"), "{query}");
    }
}

#[tokio::test]
async fn a_request_that_meets_a_dropped_connection_is_sent_again() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let server = async {
        for is_dropped in [true, false] {
            let (mut socket, _) = listener.accept().await.unwrap();
            assert!(socket.read(&mut [0; 4096]).await.unwrap() > 0);
            if is_dropped {
                socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO)).unwrap();
            } else {
                socket.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
            }
        }
        std::future::pending().await
    };
    let store = open("s3://archive", &Minio::variables_for(&endpoint));
    tokio::select! {
        deleted = store.delete("key") => deleted.unwrap(),
        () = server => {}
    }
}
