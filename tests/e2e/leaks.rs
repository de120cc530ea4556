//! What stays private by default: local files, listeners off loopback, and erased keys.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use kafka_protocol::records::Record;
use serde_json::{Value, json};

use crate::embedded_faults::{SMALL, fill};
use crate::support::clients::{COMMITTED, kcat_read};
use crate::support::frostline::{Frostline, assert_fails};
use crate::support::gcs::{Gcs, Rules};
use crate::support::logs::{commit, encode, files, record, write_master_key, write_segment};
use crate::support::minio::Minio;
use crate::support::process::{free_ports, wait_until};

const IMPORT: &str = "offload --log-dir logs --once --tail --assume-committed";

/// The paths at or below `path` that give any permission to the group or to others.
fn open_to_others(path: &Path) -> Vec<PathBuf> {
    let Ok(found) = path.metadata() else { return Vec::new() };
    let inside =
        path.read_dir().into_iter().flatten().flat_map(|it| open_to_others(&it.unwrap().path()));
    // A pin is the broker's own file, so only its directory can guard it.
    let is_pin = found.is_file() && found.nlink() > 1;
    inside.chain((found.mode() & 0o077 != 0 && !is_pin).then(|| path.to_owned())).collect()
}

#[test]
fn pins_caches_directory_stores_and_the_embedded_log_are_their_owners_alone() {
    let minio = Minio::start();
    let remote = Frostline::on(&minio);
    let local = Frostline::on_disk();
    let port = free_ports(2) + 1;
    commit(&remote.path("logs"), &[("orders", 0, &[0])]);
    // Not committed, so it stays pinned.
    write_segment(&remote.path("logs/orders-0"), 1000..1001, 20);
    let mut sidecar = remote.sidecar(&remote.path("logs"), "");
    remote.wait_for_archive("orders", &[1000]);
    let server = remote.serve_with("--data-dir server", "");
    kcat_read(server.port, "orders", COMMITTED, "-o beginning");
    wait_until("the cache", || !files(&remote.path("server"), "chunk").is_empty());
    assert!(!files(&remote.path("sidecar-logs/pins"), "log").is_empty());
    remote.ok("restore --into restored");
    let _node = local.embedded(port, SMALL);
    fill(port, 0..10);
    local.wait_for_archive("orders", &[8]);

    let dirs = ["sidecar-logs", "server", "restored"].map(|name| remote.path(name));
    for dir in dirs.into_iter().chain(["data", "store"].map(|name| local.path(name))) {
        assert!(dir.is_dir());
        assert_eq!(open_to_others(&dir), [] as [PathBuf; 0]);
    }

    // The wide permissions that 0.1.0 left are narrowed at the next start.
    sidecar.process.kill();
    let pins = remote.path("sidecar-logs/pins").read_dir().unwrap().next().unwrap().unwrap().path();
    std::fs::set_permissions(&pins, PermissionsExt::from_mode(0o755)).unwrap();
    let _sidecar = remote.sidecar(&remote.path("logs"), "");
    wait_until("the pins to be private", || open_to_others(&pins).is_empty());
}

#[test]
fn a_setgid_directory_store_is_shared_with_its_group_and_nobody_else() {
    let frostline = Frostline::on_disk();
    std::fs::create_dir(frostline.path("store")).unwrap();
    std::fs::set_permissions(frostline.path("store"), PermissionsExt::from_mode(0o2770)).unwrap();
    commit(&frostline.path("logs"), &[("orders", 0, &[0])]);
    frostline.spawn_under(&["sh", "-c", "umask 0 && exec \"$@\"", "sh"], IMPORT, "").finish();
    let segment = files(&frostline.path("store"), "zst").remove(0);
    let modes = [&*segment, segment.parent().unwrap()].map(|it| it.metadata().unwrap().mode());
    assert_eq!(modes.map(|mode| mode & 0o7777), [0o660, 0o2770]);
}

#[test]
fn off_loopback_no_listener_opens_without_consent_to_what_it_exposes() {
    let frostline = Frostline::on_disk();
    let user = "[[serve.users]]\nname = 'ana'\npassword = 'open-sesame'";
    let proxy = format!("[serve]\nupstream = ['127.0.0.1:{}']", free_ports(1));
    for (config, setting) in [
        ("", "serve.allow_anonymous"),
        (user, "serve.allow_plaintext_passwords"),
        (&proxy, "serve.allow_anonymous"),
        (&proxy, "serve.allow_plaintext_passwords"),
    ] {
        for command in ["serve", "run"] {
            assert_fails(
                frostline.run_with(&format!("{command} --listen 0.0.0.0:0"), config),
                2,
                setting,
            );
        }
    }
}

fn write_users(frostline: &Frostline) {
    let of = |offset, user: Option<&'static str>| Record {
        headers: user.map(|it| ("userId".into(), Some(it.into()))).into_iter().collect(),
        ..record(offset, 20)
    };
    let batches = [of(0, Some("ada")), of(1, None), of(2, Some("bob"))].map(|it| encode(&[it]));
    std::fs::create_dir_all(frostline.path("logs/users-0")).unwrap();
    std::fs::write(frostline.path("logs/users-0/00000000000000000000.log"), batches.concat())
        .unwrap();
    write_master_key(&frostline.path("master.key"), 1);
}

fn shred(key_store: &str, header: &str) -> String {
    format!(
        "[shred]\nkey_store = '{key_store}'\nmaster_key_file = 'master.key'\n\
         [[topics]]\nmatch = 'users'\nshred_by = 'header:{header}'"
    )
}

#[test]
fn a_mistyped_subject_uploads_nothing_and_a_receipt_counts_records_without_one() {
    let frostline = Frostline::on_disk();
    write_users(&frostline);
    let typo = frostline.run_with(IMPORT, &shred("file://keys", "userid"));
    assert_fails(typo, 1, "the nearest header is \"userId\"");
    assert_eq!(files(&frostline.path("store"), "zst").len(), 0);

    let unmatched = shred("file://keys", "userId").replace("'users'", "'.*'");
    let check = frostline.run_with("check --log-dir logs", &unmatched).out;
    assert!(check.contains("has shred_by, but matches no topic"), "{check}");

    let config = shred("file://keys", "userId");
    frostline.spawn(IMPORT, &config).finish();
    let receipt = frostline.spawn("erase --subject ada --yes --json", &config).finish();
    let receipt: Value = serde_json::from_str(&receipt).unwrap();
    assert_eq!(
        [&receipt["key_destroyed"], &receipt["records_without_subject"]],
        [&json!(true), &json!(1)]
    );

    frostline.spawn("check", &config).finish();
    std::fs::set_permissions(frostline.path("master.key"), PermissionsExt::from_mode(0o644))
        .unwrap();
    let check = frostline.run_with("check", &config);
    assert!(check.code == 1 && check.out.contains("master.key; run chmod"), "{}", check.out);
}

#[test]
fn a_key_store_with_soft_delete_can_be_read_but_fails_check_and_destroys_no_key() {
    for soft_deletes in [false, true] {
        let gcs =
            Gcs::start(Rules { soft_deletes, write_interval: Duration::ZERO, ..Rules::default() });
        let archive = Gcs::start(Rules { write_interval: Duration::ZERO, ..Rules::default() });
        let own = gcs
            .variables()
            .into_iter()
            .map(|(name, it)| (format!("FROSTLINE_KEY_STORE_{name}"), it));
        let variables = own.chain(archive.variables()).collect();
        let frostline =
            Frostline { store: archive.url("kafka"), variables, ..Frostline::on_disk() };
        let config = shred(&gcs.url("keys"), "userId");
        write_users(&frostline);
        frostline.spawn(IMPORT, &config).finish();
        let is_for_key_store = |uri: String| uri.contains("/keys") || uri.contains("prefix=keys");
        let requests_to = |gcs: &Gcs| {
            gcs.server.seen().iter().filter(|it| is_for_key_store(it.0.uri().to_string())).count()
        };
        assert!(requests_to(&archive) == 0 && requests_to(&gcs) > 0);
        assert_eq!(
            kcat_read(frostline.serve(&config).port, "users", COMMITTED, "-o beginning").len(),
            3
        );

        let check = frostline.run_with("check", &config);
        assert_eq!(
            (check.code, check.out.contains("FAIL  soft delete")),
            (soft_deletes.into(), soft_deletes)
        );
        let erase = frostline.run_with("erase --subject ada --yes", &config);
        assert_eq!(
            (erase.code, erase.out.contains("destroyed")),
            (soft_deletes.into(), !soft_deletes)
        );
        assert_eq!(
            kcat_read(frostline.serve(&config).port, "users", COMMITTED, "-o beginning").len(),
            2
        );
    }
}
