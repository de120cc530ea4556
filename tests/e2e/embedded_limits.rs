//! Short requests that could take a great deal of memory, from many connections at once.

use std::io::Write;

use bytes::Bytes;
use kafka_protocol::ResponseError::{CoordinatorNotAvailable, InvalidGroupId, InvalidRecord};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;

use crate::support::clients::kcat;
use crate::support::frostline::{Frostline, Service};
use crate::support::logs::{batch, with_body, write_segment};
use crate::support::process::{Process, free_ports};
use crate::support::wire::{Client, produce_request, text};

const MIB: usize = 1 << 20;
/// The timestamp of the record at offset 0.
const TIME: i64 = 1_700_000_000_000;

fn at_once<T: Send>(port: u16, clients: usize, work: impl Fn(&mut Client) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let spawn = |_| scope.spawn(|| work(&mut Client::after_api_versions(port)));
        let threads: Vec<_> = (0..clients).map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
fn assert_peak_below(server: &Service, what: &str, mebibytes: u64) {
    let peak = server.process.peak_mebibytes();
    println!("{what}: peak {peak} MiB");
    assert!(peak < mebibytes, "{what}: {peak} MiB");
}

fn varint(number: usize) -> Vec<u8> {
    let digits = std::iter::successors(Some(2 * number), |rest| (*rest > 127).then_some(rest >> 7));
    digits.map(|rest| rest as u8 & 127 | u8::from(rest > 127) << 7).collect()
}

/// A record's bytes up to its value of `len` zeros. One more zero, the header count, ends it.
fn record_start(len: usize) -> Vec<u8> {
    let fields = [&[0, 0, 0, 1], &varint(len)[..]].concat();
    [varint(fields.len() + len + 1), fields].concat()
}

fn gzip_bomb(mebibytes: usize) -> Vec<u8> {
    let member = |bytes: &[u8]| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    };
    let start = member(&record_start(mebibytes * MIB - 1));
    with_body(&batch(0, 20), 1, &[start, member(&vec![0; MIB]).repeat(mebibytes)].concat())
}

/// Its decoder needs a window of 128 MiB.
fn zstd_bomb(mebibytes: usize) -> Vec<u8> {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.window_log(27).unwrap();
    encoder.write_all(&record_start(mebibytes * MIB - 1)).unwrap();
    (0..mebibytes).for_each(|_| encoder.write_all(&vec![0; MIB]).unwrap());
    with_body(&batch(0, 20), 4, &encoder.finish().unwrap())
}

/// One block, which must be inflated whole.
fn snappy_bomb(mebibytes: usize) -> Vec<u8> {
    let record = [record_start(mebibytes * MIB - 1), vec![0; mebibytes * MIB]].concat();
    with_body(&batch(0, 20), 2, &snap::raw::Encoder::new().compress_vec(&record).unwrap())
}

fn produce(client: &mut Client, batch: &[u8]) -> i16 {
    let reply = client.call(&produce_request("orders", 0, batch.to_vec()), 9);
    reply.responses[0].partition_responses[0].error_code
}

fn start(frostline: &Frostline, defaults: &str) -> Service {
    let node = frostline.embedded(free_ports(2) + 1, defaults);
    Client::after_api_versions(node.port).metadata(Some("orders"));
    node
}

#[test]
fn batches_that_inflate_past_the_limit_are_refused_without_being_held() {
    let frostline = Frostline::on_disk();
    let node = start(&frostline, "");
    let bomb = gzip_bomb(300);
    assert_eq!(at_once(node.port, 12, |client| produce(client, &bomb)), [InvalidRecord.code(); 12]);
    assert_peak_below(&node, "twelve gzip batches", 96);
}

#[test]
fn decoders_that_need_much_memory_take_turns() {
    for (what, bomb) in [("zstd", zstd_bomb(140)), ("snappy", snappy_bomb(60))] {
        let frostline = Frostline::on_disk();
        let node = start(&frostline, "max.message.bytes = 4000000");
        assert_eq!(at_once(node.port, 12, |client| produce(client, &bomb)), [0; 12]);
        assert_eq!(
            at_once(node.port, 8, |client| client.list_offset("orders", 0, TIME)),
            [Ok(0); 8]
        );
        assert_peak_below(&node, what, 256);
    }
}

#[test]
fn producers_that_wait_for_a_decoder_hold_no_thread() {
    let frostline = Frostline::on_disk();
    let node = start(&frostline, "");
    let idle = node.process.threads();
    let request = produce_request("orders", 0, zstd_bomb(8)).with_acks(1);
    let mut connections: Vec<_> = (0..200).map(|_| Client::after_api_versions(node.port)).collect();
    connections.iter_mut().for_each(|client| client.send(&request, 9).unwrap());
    for client in &mut connections {
        let reply: ProduceResponse = client.receive(9).unwrap();
        assert_eq!(reply.responses[0].partition_responses[0].error_code, 0);
        assert!(node.process.threads() < idle + 100);
    }
}

#[test]
fn recompression_holds_no_inflated_batch() {
    let frostline = Frostline::on_disk();
    let node = start(&frostline, "compression.type = 'zstd'\ncompression.zstd.level = 12");
    let bomb = gzip_bomb(40);
    assert_eq!(at_once(node.port, 8, |client| produce(client, &bomb)), [0; 8]);
    assert_peak_below(&node, "recompression", 160);
}

#[test]
fn time_seeks_into_one_large_batch_stay_within_their_budget_in_both_tiers() {
    for (what, large, clients, limit) in
        [("inflating", gzip_bomb(100), 8, 96), ("stored", batch(0, 40 * MIB), 24, 320)]
    {
        let frostline = Frostline::on_disk();
        std::fs::write(write_segment(&frostline.path("logs/orders-0"), 0..1, 20), &large).unwrap();
        frostline.import(&frostline.path("logs"));
        let archived = frostline.serve("");
        let other = Frostline::on_disk();
        let local = start(&other, "max.message.bytes = 50000000");
        assert_eq!(produce(&mut Client::after_api_versions(local.port), &large), 0);
        for (tier, server) in [("archived", archived), ("local", local)] {
            let found =
                at_once(server.port, clients, |client| client.list_offset("orders", 0, TIME));
            assert_eq!(found, vec![Ok(0); clients]);
            assert_peak_below(&server, &format!("seeks, {what}, {tier}"), limit);
        }
    }
}

fn join(client: &mut Client, group: &str, metadata_len: usize) -> JoinGroupResponse {
    let protocol = JoinGroupRequestProtocol::default()
        .with_name(text("range"))
        .with_metadata(vec![7; metadata_len].into());
    let request = JoinGroupRequest::default()
        .with_group_id(text(group).into())
        .with_session_timeout_ms(600_000)
        .with_protocol_type(text("consumer"))
        .with_protocols(vec![protocol]);
    client.call(&request, 6)
}

fn assign(
    client: &mut Client,
    group: &str,
    joined: &JoinGroupResponse,
    len: usize,
) -> Result<Bytes, i16> {
    let assignment = SyncGroupRequestAssignment::default()
        .with_member_id(joined.member_id.clone())
        .with_assignment(vec![7; len].into());
    let request = SyncGroupRequest::default()
        .with_group_id(text(group).into())
        .with_member_id(joined.member_id.clone())
        .with_generation_id(joined.generation_id)
        .with_assignments(vec![assignment]);
    let reply = client.call(&request, 4);
    if reply.error_code == 0 { Ok(reply.assignment) } else { Err(reply.error_code) }
}

#[test]
fn a_greedy_client_fills_only_its_share_of_group_memory() {
    let frostline = Frostline::on_disk();
    let node = start(&frostline, "");
    let mut greedy = Client::after_api_versions(node.port);
    greedy.produce("orders", 0, batch(0, 20));
    let mut groups = Vec::new();
    for metadata_len in [1_000_000, 30_000] {
        for _ in 0..300 {
            let group = format!("hoard-{}", groups.len());
            match join(&mut greedy, &group, metadata_len).error_code {
                0 => groups.push(GroupId(text(&group))),
                code => assert_eq!(code, CoordinatorNotAvailable.code()),
            }
        }
    }
    assert!((150..250).contains(&groups.len()), "{}", groups.len());
    let joined = join(&mut greedy, "assigned", 0);
    assert_eq!(
        assign(&mut greedy, "assigned", &joined, 200_000),
        Err(CoordinatorNotAvailable.code())
    );
    assert_eq!(assign(&mut greedy, "assigned", &joined, 3).unwrap(), [7; 3][..]);

    let describe = DescribeGroupsRequest::default().with_groups(groups.clone());
    let mut unread: Vec<_> = (0..16).map(|_| Client::after_api_versions(node.port)).collect();
    for client in &mut unread {
        client.send(&describe, 5).unwrap();
    }
    let ordinary = "-X auto.offset.reset=earliest -c 1 -f %o -G ordinary orders";
    assert_eq!(Process::spawn(&mut kcat(node.port, ordinary)).finish(), "0");
    std::thread::scope(|scope| {
        for client in &mut unread {
            scope.spawn(|| {
                let reply: DescribeGroupsResponse = client.receive(5).unwrap();
                assert_eq!(reply.groups.len(), groups.len());
                assert_eq!(reply.groups[0].members[0].member_metadata.len(), 1_000_000);
            });
        }
    });
    assert_peak_below(&node, "groups", 320);
}

fn commit(client: &mut Client, group: &str, topic: &str, copies: usize) -> i16 {
    let partition = OffsetCommitRequestPartition::default()
        .with_committed_offset(4)
        .with_committed_metadata(Some(text(&"m".repeat(4096))));
    let topic = OffsetCommitRequestTopic::default()
        .with_name(text(topic).into())
        .with_partitions(vec![partition; copies]);
    let request = OffsetCommitRequest::default()
        .with_group_id(text(group).into())
        .with_generation_id_or_member_epoch(-1)
        .with_topics(vec![topic]);
    client.call(&request, 8).topics[0].partitions[0].error_code
}

fn committed(client: &mut Client, group: &str, topic: &str, copies: usize) -> Vec<i64> {
    let topic = OffsetFetchRequestTopic::default()
        .with_name(text(topic).into())
        .with_partition_indexes(vec![0; copies]);
    let request = OffsetFetchRequest::default()
        .with_group_id(text(group).into())
        .with_topics(Some(vec![topic]));
    client.call(&request, 7).topics[0].partitions.iter().map(|p| p.committed_offset).collect()
}

#[test]
fn the_longest_group_id_works_and_repeating_a_partition_does_not_multiply_it() {
    let frostline = Frostline::on_disk();
    let node = start(&frostline, "");
    let mut client = Client::after_api_versions(node.port);
    let longest = "g".repeat(32_767);
    assert_eq!(commit(&mut client, &longest, "orders", 3000), 0);
    assert_eq!(committed(&mut client, &longest, "orders", 50_000), [4]);
    assert_peak_below(&node, "offsets", 128);
    let joined = join(&mut client, &longest, 5);
    assert_eq!(joined.members[0].metadata, [7; 5][..]);
    assert_eq!(assign(&mut client, &longest, &joined, 3).unwrap(), [7; 3][..]);
    assert_eq!(join(&mut client, &format!("{longest}g"), 5).error_code, InvalidGroupId.code());

    drop(node);
    let node = start(&frostline, "");
    let mut client = Client::after_api_versions(node.port);
    assert_eq!(client.call(&ListGroupsRequest::default(), 0).groups[0].group_id.as_str(), longest);
    assert_eq!(committed(&mut client, &longest, "orders", 1), [4]);
}

#[test]
fn offsets_of_an_earlier_topic_with_the_longest_name_are_kept_and_reported() {
    let frostline = Frostline::on_disk();
    let topic = "t".repeat(249);
    let ids = ["AAAAAAAAAAAAAAAAAAAABQ", "AAAAAAAAAAAAAAAAAAAABg"];
    for id in ids {
        let dir = frostline.path(&format!("{id}/{topic}-0"));
        write_segment(&dir, 0..10, 20);
        std::fs::write(dir.join("partition.metadata"), format!("version: 0\ntopic_id: {id}"))
            .unwrap();
        frostline.import(&frostline.path(id));
    }
    let served = format!("{topic}.{}", ids[0]);
    let server = frostline.serve_with("--data-dir reader", "");
    assert_eq!(commit(&mut Client::after_api_versions(server.port), "late", &served, 1), 0);
    drop(server);

    let server = frostline.serve_with("--data-dir reader", "");
    assert_eq!(committed(&mut Client::after_api_versions(server.port), "late", &served, 1), [4]);
    assert_eq!(server.metric("frostline_group_lag_offsets"), 6.0);
    let policy = "[[topics]]\nmatch = '*'\nretention = '1ms'";
    let plan = frostline.run_with("maintain --dry-run --data-dir reader", policy);
    assert!(plan.out.contains("\"late\" has not read offsets 4 to 9"), "{}{}", plan.out, plan.err);
}
