//! What is missing or unknown stops a consumer, with an error that it retries.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use kafka_protocol::ResponseError::{CorruptMessage, KafkaStorageError};
use serde_json::json;

use crate::proxy::{broker, proxy_client, tiered};
use crate::support::clients::{COMMITTED, brief, kcat_read};
use crate::support::frostline::{Frostline, assert_fails};
use crate::support::http::{Server, reply};
use crate::support::logs::{batch, files, offsets_in, write_segment};
use crate::support::minio::Minio;
use crate::support::process::{free_ports, wait_until};
use crate::support::readers::{Reader, Start, in_parallel, offsets_of};
use crate::support::wire::{Client, EARLIEST, len};

fn import(frostline: &Frostline, log_dir: &str, segments: &[std::ops::Range<i64>]) {
    for offsets in segments {
        write_segment(&frostline.path(&format!("{log_dir}/orders-0")), offsets.clone(), 20);
    }
    frostline.run(&format!("offload --log-dir {log_dir} --once --tail --assume-committed"));
}

#[test]
fn every_client_waits_at_a_gap_until_it_is_filled_or_accepted() {
    let frostline = Frostline::on_disk();
    let mut readers = Reader::all();
    import(&frostline, "first", &[0..100, 200..300, 400..410]);
    let server = frostline.serve("");
    let all_stop_after = |readers: &mut [Reader], offset| {
        in_parallel(readers, |reader| reader.wait_for_offset(offset).unwrap());
        let refusals = server.metric("frostline_gap_reads_total");
        wait_until("retries", || server.metric("frostline_gap_reads_total") > refusals + 40.0);
    };
    for reader in &mut readers {
        reader.begin(server.port, "orders", 0, COMMITTED, Start::Earliest, 409);
    }
    all_stop_after(&mut readers, 99);
    server.wait_for_status("consumers are stopped at offsets 100 to 199");
    let status = frostline.run("status");
    assert!(status.code != 0 && status.out.contains("100 to 199, 300 to 399"), "{}", status.out);

    import(&frostline, "third", &[0..100, 100..200]);
    all_stop_after(&mut readers, 299);
    assert_fails(frostline.run("verify"), 1, "found 1 problem");
    let accept = "accept-gap --topic orders --partition 0 --before 400";
    assert_fails(frostline.run(accept), 2, "pass the missing offsets 300 to 399; add --yes");
    frostline.ok(&format!("{accept} --yes"));
    in_parallel(&mut readers, |reader| {
        assert_eq!(offsets_of(&reader.finish()), Vec::from_iter((0..300).chain(400..410)));
    });

    assert!(frostline.ok("verify --deep").contains("a gap at offsets 300 to 399"));
    assert!(frostline.ok(&format!("{accept} --yes")).contains("not accepted already"));
    frostline.ok("status");
    frostline.ok("restore --into restored");
    assert_eq!(frostline.listed("orders", "start_offset"), [0]);
    assert_eq!(frostline.listed("orders", "accepted_gaps"), [json!([[300, 400]])]);
    // Records that turn up later are still archived.
    import(&frostline, "backup", &[200..300, 300..400]);
    assert_eq!(frostline.listed("orders", "gaps"), [json!([])]);
    assert_eq!(frostline.listed("orders", "accepted_gaps"), [json!([])]);
}

#[test]
fn a_listener_can_skip_every_gap_or_end_its_consumers() {
    let frostline = Frostline::on_disk();
    import(&frostline, "logs", &[0..10, 500..510]);
    let mut skipping = frostline.serve("on_gap = 'skip'");
    let expected = (0..10).chain(500..510).map(|offset| format!("0 {offset} {offset:020}"));
    assert_eq!(
        brief(&kcat_read(skipping.port, "orders", COMMITTED, "-o beginning")),
        Vec::from_iter(expected)
    );
    skipping.process.wait_for_log("passed a gap");
    let strict = frostline.serve("on_gap = 'error'");
    assert_eq!(Client::new(strict.port).fetch("orders", 0, 10).error_code, CorruptMessage.code());
}

#[test]
fn an_offset_in_neither_tier_waits_until_it_arrives_or_is_accepted() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    let mut readers = Reader::all();
    tiered(&kafka, &frostline, "limbo", 1, (0..100, 20), 300..302);
    let proxy = frostline.proxy(kafka.port(1), "");
    let mut client = proxy_client(&proxy);
    assert_eq!(client.fetch("limbo", 0, 150).error_code, KafkaStorageError.code());
    assert_eq!(client.list_offset("limbo", 0, 1_700_000_000_150), Err(KafkaStorageError.code()));
    for reader in &mut readers {
        reader.begin(proxy.port, "limbo", 0, COMMITTED, Start::Offset(90), 301);
    }
    in_parallel(&mut readers, |reader| reader.wait_for_offset(99).unwrap());
    proxy.wait_for_status("offsets 100 to 299, which are in neither tier");

    let logs = frostline.path(&format!("logs-{}", kafka.topic_id("limbo")));
    write_segment(&logs.join("limbo-0"), 100..200, 20);
    frostline.import(&logs);
    in_parallel(&mut readers, |reader| reader.wait_for_offset(199).unwrap());
    proxy.wait_for_status("accept-gap --before 300");
    frostline.ok("accept-gap --topic limbo --partition 0 --before 300 --yes");
    in_parallel(&mut readers, |reader| {
        assert_eq!(offsets_of(&reader.finish()), Vec::from_iter((90..200).chain(300..302)));
    });
    frostline.ok("verify");
    assert_fails(frostline.run_with("ls", "[serve]\ngap_wait = '5m'"), 2, "`gap_wait`; remove it");
}

#[test]
fn a_gateways_404_is_not_absence() {
    let kafka = broker();
    let minio = Minio::start();
    let mut frostline = Frostline::on(&minio);
    tiered(&kafka, &frostline, "gated", 1, (0..20, 20), 20..22);
    let broken = Arc::new(AtomicBool::new(false));
    let objects = minio.objects("archive");
    let is_broken = broken.clone();
    let gateway = Server::start(move |request| {
        let key = request.uri().path().trim_start_matches("/archive/").replace("%3D", "=");
        let headers = [("etag", "\"1\""), ("last-modified", "Tue, 29 Dec 2026 00:00:00 GMT")];
        let lists_later_segments = request.uri().to_string().contains("start-after=");
        match objects.get(&key) {
            None if lists_later_segments => reply(200, &[], "<ListBucketResult/>"),
            Some(_) if key.ends_with("manifest.json") && is_broken.load(Relaxed) => {
                reply(404, &[], "404 page not found")
            }
            Some(bytes) => reply(200, &headers, bytes.clone()),
            None => reply(404, &[], ""),
        }
    });
    frostline.set("AWS_ENDPOINT_URL", &gateway.url);
    let start = || [frostline.proxy(kafka.port(1), ""), frostline.serve("")];
    let connect = |[proxy, server]: &[_; 2]| [proxy_client(proxy), server.client()];
    let warm = start();
    for mut client in connect(&warm) {
        assert_eq!(client.list_offset("gated", 0, EARLIEST), Ok(0));
    }

    broken.store(true, Relaxed);
    for services in [&warm, &start()] {
        for (mut client, service) in connect(services).into_iter().zip(services) {
            wait_until("the cached manifest to age", || {
                client.list_offset("gated", 0, EARLIEST) != Ok(0)
            });
            assert_eq!(client.list_offset("gated", 0, EARLIEST), Err(KafkaStorageError.code()));
            assert_eq!(client.fetch("gated", 0, 10).error_code, KafkaStorageError.code());
            service.wait_for_status("404");
        }
    }
    assert_fails(frostline.run("ls"), 1, "404");
}

#[test]
fn a_manifest_that_vanishes_stops_consumers_until_it_is_back() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    tiered(&kafka, &frostline, "vanishing", 1, (0..20, 20), 20..22);
    let proxy = frostline.proxy(kafka.port(1), "");
    let server = frostline.serve("");
    let mut clients = [proxy_client(&proxy), server.client()];
    assert!(clients.iter_mut().all(|client| len(&client.fetch("vanishing", 0, 10)) > 0));
    let mut json = files(&frostline.path("store"), "json").into_iter();
    let manifest = json.find(|path| path.ends_with("manifest.json")).unwrap();
    std::fs::rename(&manifest, frostline.path("away")).unwrap();
    for (client, service) in clients.iter_mut().zip([&proxy, &server]) {
        wait_until("an error", || client.fetch("vanishing", 0, 10).error_code != 0);
        assert_eq!(client.fetch("vanishing", 0, 10).error_code, KafkaStorageError.code());
        service.wait_for_status("manifest.json: it is gone");
    }
    assert_fails(frostline.run("ls"), 1, "it is gone");
    assert!(frostline.run("status").out.contains("it is gone"));

    std::fs::rename(frostline.path("away"), &manifest).unwrap();
    for client in &mut clients {
        wait_until("the records", || {
            offsets_in(&client.fetch("vanishing", 0, 10).records).first() == Some(&10)
        });
    }
}

#[test]
fn the_embedded_log_knows_that_it_evicted_what_a_vanished_store_had() {
    let frostline = Frostline::on_disk();
    let port = free_ports(2) + 1;
    let small = "segment.bytes = 200\nlocal.retention.bytes = 200\n[offload]\nmax_lag = '0s'";
    let node = frostline.embedded(port, small);
    node.client().metadata(Some("orders"));
    (0..10).for_each(|_| node.client().produce("orders", 0, batch(0, 100)));
    wait_until("eviction", || files(&frostline.path("data/log/orders-0"), "log").len() < 4);
    frostline.wait_for_archive("orders", &[10]);
    std::fs::rename(frostline.path("store"), frostline.path("away")).unwrap();

    let mut client = node.client();
    assert_eq!(client.fetch("orders", 0, 0).error_code, KafkaStorageError.code());
    assert_eq!(client.list_offset("orders", 0, EARLIEST), Err(KafkaStorageError.code()));
    node.wait_for_status("check the store's endpoint or mount");
    std::fs::rename(frostline.path("away"), frostline.path("store")).unwrap();
    wait_until("the store", || client.list_offset("orders", 0, EARLIEST) == Ok(0));
}
