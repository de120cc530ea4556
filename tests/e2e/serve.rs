//! The bucket-only server.

use kafka_protocol::ResponseError::{
    CorruptMessage, FencedLeaderEpoch, OffsetOutOfRange, UnknownTopicOrPartition,
};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{FetchResponse, OffsetForLeaderEpochRequest};

use crate::support::clients::{Java, UNCOMMITTED, brief, kcat_read};
use crate::support::frostline::Frostline;
use crate::support::logs::{batch, files, offsets_in, write_segment};
use crate::support::process::wait_until;
use crate::support::wire::{Client, fetch_request, len, text};

fn lines(offsets: impl Iterator<Item = i64>) -> Vec<String> {
    offsets.map(|offset| format!("0 {offset} {offset:020}")).collect()
}

#[test]
fn new_topics_and_segments_appear_during_a_long_poll() {
    let frostline = Frostline::on_disk();
    frostline.start_archive();
    let server = frostline.serve("");
    let logs = frostline.path("logs");
    let mut client = Client::new(server.port);
    assert_eq!(client.fetch("orders", 0, 0).error_code, UnknownTopicOrPartition.code());
    write_segment(&logs.join("orders-0"), 0..10, 20);
    frostline.import(&logs);
    wait_until("the topic", || client.metadata(Some("orders")).topics[0].error_code == 0);
    client.send(&fetch_request("orders", [(0, 10)]).with_max_wait_ms(60_000), 12).unwrap();
    write_segment(&logs.join("orders-0"), 10..12, 20);
    frostline.import(&logs);
    let reply: FetchResponse = client.receive(12).unwrap();
    assert_eq!(offsets_in(&reply.responses[0].partitions[0].records), [10, 11]);
}

#[test]
fn a_fetch_keeps_to_its_limits_and_damage_fails_one_partition() {
    let frostline = Frostline::on_disk();
    (0..3).for_each(|partition| {
        drop(write_segment(&frostline.path(&format!("logs/orders-{partition}")), 5..25, 1000))
    });
    frostline.import(&frostline.path("logs"));
    let damaged = files(&frostline.path("store"), "zst").remove(2);
    std::fs::write(&damaged, batch(5, 30_000)).unwrap();
    let server = frostline.serve("");
    let mut client = Client::new(server.port);
    let one = batch(5, 1000).len();
    let id = client.metadata(Some("orders")).topics[0].topic_id;
    assert_eq!(
        [0, 1, 2].map(|partition| client.fetch("orders", partition, 5).error_code),
        [0, 0, CorruptMessage.code()]
    );
    for version in 4..=18 {
        let mut request = fetch_request("orders", [(0, 5), (1, 7)]);
        request.topics[0].topic_id = id;
        request.topics[0]
            .partitions
            .iter_mut()
            .for_each(|asked| asked.partition_max_bytes = 3 * one as i32 + 9);
        let answers = client.call(&request, version).responses.remove(0).partitions;
        assert_eq!(
            answers.iter().map(|answer| offsets_in(&answer.records)).collect::<Vec<_>>(),
            [[5, 6, 7], [7, 8, 9]]
        );
        let answers =
            client.call(&request.with_max_bytes(1), version).responses.remove(0).partitions;
        assert_eq!(answers.iter().map(len).sum::<usize>(), one);
    }
    assert_eq!(
        [4, 26].map(|offset| client.fetch("orders", 0, offset).error_code),
        [OffsetOutOfRange.code(); 2]
    );
}

#[test]
fn leader_epochs_are_answered_as_a_broker_would() {
    let frostline = Frostline::on_disk();
    let path = write_segment(&frostline.path("logs/orders-0"), 0..0, 0);
    let in_epoch = |offset| {
        let mut bytes = batch(offset, 20);
        bytes[15] = if offset < 4 { 2 } else { 5 };
        bytes
    };
    std::fs::write(path, (0..9).flat_map(in_epoch).collect::<Vec<_>>()).unwrap();
    frostline.import(&frostline.path("logs"));
    let server = frostline.serve("");
    let mut client = Client::new(server.port);
    // Clients ignore metadata whose epoch is below that of a record that they have read.
    let claimed = client.metadata(Some("orders")).topics[0].partitions[0].leader_epoch;
    assert!(claimed >= 5);
    let mut end_of = |epoch, current| {
        let asked = OffsetForLeaderPartition::default()
            .with_leader_epoch(epoch)
            .with_current_leader_epoch(current);
        let topic = OffsetForLeaderTopic::default()
            .with_topic(text("orders").into())
            .with_partitions(vec![asked]);
        let answer = client
            .call(&OffsetForLeaderEpochRequest::default().with_topics(vec![topic]), 4)
            .topics
            .remove(0)
            .partitions
            .remove(0);
        (answer.error_code, answer.leader_epoch, answer.end_offset)
    };
    assert_eq!(
        [1, 2, 3, 5, claimed + 1].map(|epoch| end_of(epoch, claimed)),
        [(0, 1, 0), (0, 2, 4), (0, 2, 4), (0, 5, 9), (0, -1, -1)]
    );

    // An unclean election reuses offsets 7 and 8. A client must hear of it before it reads on.
    let dir = frostline.path("logs/orders-0");
    let mut reused = batch(7, 30);
    reused[15] = 8;
    let log: Vec<_> = (0..7).flat_map(in_epoch).chain(reused).collect();
    std::fs::write(dir.join(format!("{:020}.log", 0)), log).unwrap();
    std::fs::write(dir.join("leader-epoch-checkpoint"), "0\n3\n2 0\n5 4\n8 7\n").unwrap();
    frostline.run("offload --log-dir logs --once --tail --assume-committed");
    let mut stale = fetch_request("orders", [(0, 7)]);
    stale.topics[0].partitions[0].current_leader_epoch = claimed;
    let mut other = Client::new(server.port);
    wait_until("the fence", || other.fetch_all(&stale)[0].error_code == FencedLeaderEpoch.code());
    let raised = other.metadata(Some("orders")).topics[0].partitions[0].leader_epoch;
    assert_eq!([end_of(5, claimed).0, end_of(5, raised).0], [FencedLeaderEpoch.code(), 0]);
    assert_eq!(end_of(5, raised), (0, 5, 7));
}

#[test]
fn a_producer_is_told_that_the_archive_is_read_only() {
    let frostline = Frostline::on_disk();
    write_segment(&frostline.path("logs/orders-0"), 0..3, 20);
    frostline.import(&frostline.path("logs"));
    let server = frostline.serve("");
    let mut producer = Java::start("Produce", server.port, "orders", &[]);
    producer.tell("send none 1 1 10");
    assert!(!producer.process.wait().success());
    assert!(
        producer.process.stderr().contains("read-only archive"),
        "{}",
        producer.process.stderr()
    );
    assert_eq!(brief(&kcat_read(server.port, "orders", UNCOMMITTED, "-o beginning")), lines(0..3));
}
