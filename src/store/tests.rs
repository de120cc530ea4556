//! One suite for every store.

mod clouds;

use std::process::Command;

use super::*;
use crate::base::IfPresent;
use crate::testing::azurite::Azurite;
use crate::testing::gcs::{Gcs, Rules};
use crate::testing::minio::Minio;
use crate::testing::store::{Bucket, Fault};

fn data(text: &'static str) -> Vec<Bytes> {
    vec![text.into()]
}

fn kind<T>(result: Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

/// Adds one to the object `counter`, `times` times, by conditional writes that retry on a conflict.
async fn increment(store: &Store, times: usize) {
    for _ in 0..times {
        loop {
            let (bytes, version) = store.get("counter", 100).await.unwrap();
            let next = str::from_utf8(&bytes).unwrap().parse::<u32>().unwrap() + 1;
            match kind(
                store
                    .put("counter", vec![next.to_string().into()], Condition::Unchanged(version))
                    .await,
            ) {
                None => break,
                other => assert_eq!(other, Some(ErrorKind::Conflict)),
            }
        }
    }
}

async fn streamed(store: &Store, key: &str, range: Range<u64>) -> Result<Vec<u8>> {
    let mut all = Vec::new();
    let mut sink = |bytes: Bytes| {
        all.extend_from_slice(&bytes);
        Ok(())
    };
    store.stream_range(key, range, &mut sink).await.map(|()| all)
}

async fn keeps_old_versions(store: &Store) -> bool {
    let first = store.put("versions", data("old"), Condition::Absent).await.unwrap();
    store.put("versions", data("new"), Condition::Unchanged(first.clone())).await.unwrap();
    let found = store.get_overwritten("versions", &first, 10).await.if_present().unwrap();
    assert!(found.as_ref().is_none_or(|found| found == "old" || found == "new"), "{found:?}");
    found.is_some_and(|found| found == "old")
}

async fn suite(store: Store) {
    assert_eq!(kind(store.get("t/absent", 10).await), Some(ErrorKind::Missing));
    assert_eq!(store.list("t").await.unwrap(), Listing::default());

    let first = store.put("t/-_.=/m", data("one"), Condition::Absent).await.unwrap();
    assert_eq!(
        kind(store.put("t/-_.=/m", data("x"), Condition::Absent).await),
        Some(ErrorKind::Conflict)
    );
    let second =
        store.put("t/-_.=/m", data("second"), Condition::Unchanged(first.clone())).await.unwrap();
    assert_eq!(
        kind(store.put("t/-_.=/m", data("x"), Condition::Unchanged(first)).await),
        Some(ErrorKind::Conflict)
    );
    assert_eq!(store.get("t/-_.=/m", 10).await.unwrap(), ("second".into(), second));
    assert_eq!(store.get_range("t/-_.=/m", 1..3).await.unwrap(), "ec");
    assert_eq!(store.get_range("t/-_.=/m", 4..50).await.unwrap(), "nd");
    assert_eq!(store.get_range("t/-_.=/m", 6..50).await.unwrap(), "");
    for (range, expected) in [(1..3, "ec"), (4..50, "nd"), (6..50, "")] {
        assert_eq!(streamed(&store, "t/-_.=/m", range).await.unwrap(), expected.as_bytes());
    }
    assert_eq!(kind(streamed(&store, "t/absent", 0..1).await), Some(ErrorKind::Missing));
    let refused = store.stream_range("t/-_.=/m", 0..6, &mut |_| Err(Error::damaged("no"))).await;
    assert_eq!(kind(refused), Some(ErrorKind::Damaged));
    assert!(!keeps_old_versions(&store).await);

    let upload = store.begin_upload("t/big").await.unwrap();
    let large = Bytes::from(vec![7; 5 << 20]);
    let last = store
        .put_part(&upload, Part { index: 1, position: Position(5 << 20), data: data("end") })
        .await;
    let first =
        store.put_part(&upload, Part { index: 0, position: Position(0), data: vec![large] }).await;
    assert_eq!(store.list("t").await.unwrap().objects, []);
    store.complete_upload(&upload, vec![first.unwrap(), last.unwrap()]).await.unwrap();
    assert_eq!(store.get_range("t/big", (5 << 20) - 1..6 << 20).await.unwrap(), "\x07end");
    let whole = streamed(&store, "t/big", 1..6 << 20).await.unwrap();
    assert!(whole.strip_suffix(b"end") == Some(&vec![7; (5 << 20) - 1]));

    let upload = store.begin_upload("t/aborted").await.unwrap();
    let part = Part { index: 0, position: Position(0), data: data("x") };
    store.put_part(&upload, part.clone()).await.unwrap();
    store.abort_upload(&upload).await.unwrap();
    // Azure has no abort. Its blocks only stay out of the listing.
    let expected = (!store.url.starts_with("az:")).then_some(ErrorKind::Missing);
    assert_eq!(kind(store.put_part(&upload, part).await), expected);

    store.put("t/empty", Vec::new(), Condition::Always).await.unwrap();
    let listing = store.list("t").await.unwrap();
    let objects: Vec<_> =
        listing.objects.iter().map(|object| (object.name.as_str(), object.len)).collect();
    assert_eq!(
        (listing.directories, objects),
        (vec!["-_.=".to_owned()], vec![("big", (5 << 20) + 3), ("empty", 0)])
    );
    store.put("t/-_.=/n", Vec::new(), Condition::Always).await.unwrap();
    for (name, expected) in [("l", &["m", "n"][..]), ("m", &["n"]), ("o", &[])] {
        assert_eq!(store.names_after("t/-_.=", name).await.unwrap(), expected);
    }
    store.delete("t/big").await.unwrap();
    assert_eq!(kind(store.get_range("t/big", 0..1).await), Some(ErrorKind::Missing));
    store.delete("t/big").await.if_present().unwrap();

    store.put("counter", data("0"), Condition::Absent).await.unwrap();
    futures::future::join_all((0..8).map(|_| increment(&store, 10))).await;
    assert_eq!(store.get("counter", 100).await.unwrap().0, "80");
}

/// The suite, and the checks that the model store does not run.
async fn real_suite(store: Store) {
    assert!(!store.has_soft_deleted().await.unwrap());
    suite(store.clone()).await;
    assert_eq!(kind(store.get("counter", 1).await), Some(ErrorKind::Damaged));
}

fn open(url: &str, variables: &[(String, String)]) -> Store {
    Store::open(&url.parse().unwrap(), variables, &Options::default()).unwrap()
}

fn directory(path: &std::path::Path) -> Store {
    Store::open(&StoreUrl::File(path.into()), &[], &Options::default()).unwrap()
}

#[tokio::test]
async fn the_model_store_passes_the_suite() {
    suite(Bucket::default().store(|_| Fault::None)).await;
}

#[tokio::test]
async fn a_directory_passes_the_suite() {
    real_suite(directory(&tempfile::tempdir().unwrap().path().join("not/there/yet"))).await;
}

#[test]
fn minio() {
    let minio = Minio::start();
    let [plain, versioned] = [("plain", false), ("versioned", true)]
        .map(|(name, versioned)| open(&minio.create_bucket(name, versioned), &minio.variables()));
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        real_suite(open(&minio.url("some/prefix"), &minio.variables())).await;
        assert!(!keeps_old_versions(&plain).await);
        assert!(keeps_old_versions(&versioned).await);
    });
}

#[tokio::test]
async fn the_gcs_stand_in_passes_the_suite() {
    // At one write a second, the counter alone would take 80 seconds. That limit has its own tests.
    let rules = Rules { write_interval: Duration::ZERO, versioned: false, soft_deletes: false };
    let gcs = Gcs::start(rules);
    real_suite(open(&gcs.url("some/prefix"), &gcs.variables())).await;
    let gcs = Gcs::start(Rules { versioned: true, ..rules });
    assert!(keeps_old_versions(&open(&gcs.url(""), &gcs.variables())).await);
}

#[tokio::test]
async fn azurite() {
    let azurite = Azurite::start();
    real_suite(open(&azurite.url("some/prefix"), &azurite.variables())).await;
    let error = open("az://wrong", &azurite.variables()).get("m", 1).await.unwrap_err();
    assert!(error.to_string().contains("the container does not exist"), "{error}");
    let mut variables = azurite.variables();
    variables.push(("AZURE_STORAGE_KEY".into(), "d3Jvbmc=".into()));
    let denied = open(&azurite.url(""), &variables).get("m", 1).await;
    assert_eq!(kind(denied), Some(ErrorKind::Refused));
}

#[tokio::test]
async fn a_directorys_conditional_write_holds_across_processes() {
    const CHILD: &str = "FROSTLINE_TEST_COUNTER";
    if let Some(dir) = std::env::var_os(CHILD) {
        return increment(&directory(dir.as_ref()), 50).await;
    }
    let dir = tempfile::tempdir().unwrap();
    directory(dir.path()).put("counter", data("0"), Condition::Absent).await.unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .arg("holds_across_processes")
        .env(CHILD, dir.path())
        .stdout(std::process::Stdio::null());
    for mut child in [(); 4].map(|()| command.spawn().unwrap()) {
        assert!(child.wait().unwrap().success());
    }
    assert_eq!(directory(dir.path()).get("counter", 100).await.unwrap().0, "200");
}

#[tokio::test(start_paused = true)]
async fn a_deadline_grows_with_the_bytes() {
    let store = Bucket::default().store(|_| Fault::Delay(Duration::from_secs(30)));
    assert_eq!(
        kind(store.put("small", data("x"), Condition::Always).await),
        Some(ErrorKind::Unavailable)
    );
    assert_eq!(
        kind(store.put("large", vec![vec![0; 8 << 20].into()], Condition::Always).await),
        None
    );
}

#[test]
fn a_url_has_one_spelling() {
    for (typed, canonical) in [
        (" s3://bucket/a/b/\r\n", "s3://bucket/a/b"),
        ("gs://bucket/", "gs://bucket"),
        ("az://container/a// ", "az://container/a"),
        (" file:///mnt/archive/ ", "file:///mnt/archive"),
        ("file:///", "file:///"),
        ("file://./archive/", "file://./archive"),
    ] {
        let url: StoreUrl = typed.parse().unwrap();
        assert_eq!(url.to_string(), canonical);
        assert_eq!(canonical.parse::<StoreUrl>().unwrap(), url);
    }
}

#[test]
fn a_bad_url_is_refused_without_being_repeated() {
    for url in [
        "bucket/prefix",
        "s3://",
        "file://",
        "s3://key:hunter2@bucket",
        "http://hunter2",
        "gs://key:hunter2@bucket",
        "az://container/prefix?sig=hunter2",
        "az://account.blob.core.windows.net/container",
        "file://~hunter2/x",
    ] {
        let error = url.parse::<StoreUrl>().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Usage && !error.to_string().contains("hunter2"),
            "{url}"
        );
    }
}
