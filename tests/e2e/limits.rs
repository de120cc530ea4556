//! Clients that misbehave, beside one that does not.

use std::io::Write;

use kafka_protocol::messages::ApiVersionsRequest;

use crate::support::clients::{COMMITTED, kcat_read};
use crate::support::frostline::{Frostline, Service};
use crate::support::logs::write_segment;
use crate::support::process::wait_until;
use crate::support::wire::{Client, fetch_request, len};

pub const BUDGETS: &str = "cache_size = '32MiB'\nfetch_memory = '32MiB'\nrequest_memory = '32MiB'\nmax_request_size = '16MiB'";

/// Opens 1,000 connections that stall or send rubbish, and reads `orders` meanwhile.
pub fn assert_readable_among_bad_connections(server: &Service, port: u16, records: usize) {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    )
    .unwrap();
    let mut large_fetch = fetch_request("orders", [(0, 0)]);
    large_fetch.topics[0].partitions[0].partition_max_bytes = 8 << 20;
    // Eighteen bytes that ask for the metadata of two billion topics.
    let bomb = [0, 0, 0, 14, 0, 3, 0, 1, 0, 0, 0, 1, 0xff, 0xff, 0x7f, 0xff, 0xff, 0xff];
    let mut connections = Vec::new();
    for nth in 0..1000 {
        let mut client = Client::new(port);
        if nth % 8 >= 5 {
            client.metadata(Some("orders"));
        }
        let _ = match nth % 8 {
            0 => client.0.write_all(&bomb),
            1 => client.0.write_all(&[0x7f, 0xff, 0xff, 0xff, 1, 2, 3]),
            2 => client.0.write_all(b"GET / HTTP/1.1\r\n\r\n"),
            3 => Ok(()),
            4 => client.0.write_all(&[0, 0, 1, 0, 0, 1]),
            5 => client.0.write_all(&[&[0, 0xf0, 0, 0][..], &[0; 70_000]].concat()),
            _ => (0..3).try_for_each(|_| client.send(&large_fetch, 12)),
        };
        connections.push(client);
    }
    assert_eq!(kcat_read(server.port, "orders", COMMITTED, "-p 0 -o beginning").len(), records);
    assert!(connections.iter_mut().take(3).all(Client::is_closed));
    let peak = server.process.peak_mebibytes();
    println!("peak {peak} MiB");
    // The three budgets, 32 MiB for the process itself, and 128 KiB for each connection.
    assert!(peak < 96 + 32 + 125, "{peak} MiB");
}

fn archive_of(records: i64) -> Frostline {
    let frostline = Frostline::on_disk();
    write_segment(&frostline.path("logs/orders-0"), 0..records, 100_000);
    frostline.import(&frostline.path("logs"));
    frostline
}

#[test]
fn a_thousand_bad_connections_leave_a_good_consumer_unharmed() {
    let frostline = archive_of(300);
    let server = frostline.serve(BUDGETS);
    assert_readable_among_bad_connections(&server, server.port, 300);
}

#[test]
fn each_limit_closes_only_the_client_that_passes_it() {
    let frostline = archive_of(1);
    let mut server =
        frostline.serve("max_connections = 2\nhandshake_timeout = '3s'\nidle_timeout = '6s'");
    let mut idle = Client::new(server.port);
    let mut silent = Client::new(server.port);
    idle.metadata(None);
    assert!(Client::new(server.port).try_call(&ApiVersionsRequest::default(), 3).is_none());
    assert!(silent.is_closed());
    idle.metadata(None);
    assert!(idle.is_closed());
    for reason in ["serve.max_connections", "serve.handshake_timeout", "serve.idle_timeout"] {
        server.process.wait_for_log(reason);
    }

    let mut guarded = frostline.serve("[[serve.users]]\nname = 'ana'\npassword = 'p'");
    let mut oversized_first_request = guarded.client();
    oversized_first_request.0.write_all(&100_000_u32.to_be_bytes()).unwrap();
    assert!(oversized_first_request.is_closed());
    guarded.process.wait_for_log("over the limit of 65536");
}

#[test]
fn a_quota_holds_back_its_own_client_alone() {
    let frostline = archive_of(30);
    let server = frostline.serve("archive_read_quota = '1KiB'");
    assert!(len(&Client::new(server.port).fetch("orders", 0, 0)) > 900_000);
    // That used up a quarter of an hour of the quota, and a new connection does not reset it.
    let answer = Client::new(server.port).fetch_all(&fetch_request("orders", [(0, 0)])).remove(0);
    assert_eq!((answer.error_code, len(&answer)), (0, 0));
    wait_until("the counter", || server.metric("frostline_throttled_fetches_total") > 0.0);
    assert_eq!(kcat_read(server.port, "orders", COMMITTED, "-o beginning -c 5").len(), 5);
}
