//! `group.protocol=consumer` on the listeners that have no broker behind them.

use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupHeartbeatRequest, FindCoordinatorRequest,
    JoinGroupRequest, LeaveGroupRequest, OffsetCommitRequest,
};

use crate::proxy::broker;
use crate::support::assert_same;
use crate::support::clients::Java;
use crate::support::frostline::Frostline;
use crate::support::kafka::tool;
use crate::support::logs::{batch, write_segment};
use crate::support::process::{free_ports, wait_for, wait_until};
use crate::support::wire::{Client, text};

/// How many partitions each member has, once the group is stable.
fn shares(port: u16, group: &str) -> Option<Vec<usize>> {
    let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![text(group).into()]);
    let group = Client::new(port).call(&request, 1).groups.remove(0);
    let topics = group.members.iter().map(|member| &member.assignment.topic_partitions);
    let counts = topics.map(|topics| topics.iter().map(|topic| topic.partitions.len()).sum());
    (group.group_state.as_str() == "Stable").then(|| counts.collect())
}

fn lines(partitions: std::ops::Range<i32>, offsets: std::ops::Range<i64>) -> Vec<String> {
    let of =
        |partition| offsets.clone().map(move |offset| format!("{partition} {offset} {offset:020}"));
    partitions.flat_map(of).collect()
}

#[test]
fn java_members_share_the_embedded_log_hand_over_and_outlast_its_restart() {
    let frostline = Frostline::on_disk();
    let port = free_ports(2) + 1;
    let start = || frostline.embedded(port, "[embedded]\npartitions = 4");
    let add = |base: i64| {
        let mut client = Client::new(port);
        (0..40).for_each(|nth| {
            client.produce("orders", nth % 4, batch(base + i64::from(nth / 4), 20))
        });
    };
    let mut server = start();
    Client::new(port).metadata(Some("orders"));
    let [mut leaving, mut staying] = [(); 2].map(|()| {
        Java::start("Consume", port, "orders", &["group.id=g", "group.protocol=consumer"])
    });
    leaving.tell("follow read_committed 20");
    staying.tell("follow read_committed 60");
    wait_until("two partitions each", || shares(port, "g") == Some(vec![2, 2]));
    server.process.terminate();
    let _server = start();
    wait_until("both to join again", || shares(port, "g") == Some(vec![2, 2]));
    let described = tool(
        "consumer.group.ConsumerGroupCommand",
        &format!("--bootstrap-server 127.0.0.1:{port} --group g --describe --state"),
    );
    assert!(described.contains("uniform") && described.contains("Stable"), "{described}");
    add(0);
    let first_share = leaving.answer();
    add(10);
    let mut all = [first_share, staying.answer()].concat();
    all.sort_by_key(|line| (line[..1].to_owned(), line[line.len() - 20..].to_owned()));
    assert_same("both members' records", &all, &lines(0..4, 0..20));
}

#[test]
fn a_group_on_the_bucket_alone_keeps_its_offsets_across_protocols() {
    let frostline = Frostline::on_disk();
    frostline.start_archive();
    let server = frostline.serve("");
    for (protocol, offsets) in [("consumer", 0..5), ("classic", 5..10), ("consumer", 10..15)] {
        let settings = ["group.id=g", &format!("group.protocol={protocol}")];
        write_segment(&frostline.path("logs/orders-0"), offsets.clone(), 20);
        frostline.import(&frostline.path("logs"));
        let read =
            Java::start("Consume", server.port, "orders", &settings).ask("follow read_committed 5");
        assert_same(protocol, &read, &lines(0..1, offsets));
    }
}

/// The error codes of one series of requests, and how many partitions a pattern brings.
fn answers(mut client: Client) -> (Vec<i16>, usize) {
    let group = || text("compared").into();
    let heartbeat = |member: &str, epoch| {
        ConsumerGroupHeartbeatRequest::default()
            .with_group_id(group())
            .with_member_id(text(member))
            .with_member_epoch(epoch)
    };
    let join = |member: &str| {
        heartbeat(member, 0)
            .with_rebalance_timeout_ms(60_000)
            .with_subscribed_topic_regex(Some(text(r"\Qcompared.\E\w+")))
            .with_topic_partitions(Some(Vec::new()))
    };
    let is_static =
        |request: ConsumerGroupHeartbeatRequest| request.with_instance_id(Some(text("pod")));
    let mut epoch = wait_for("the coordinator", || {
        client.call(&FindCoordinatorRequest::default().with_key(text("compared")), 3);
        Some(client.call(&is_static(join("a")), 1))
            .filter(|it| it.error_code == 0)
            .map(|it| it.member_epoch)
    });
    let assigned = wait_for("an assignment", || {
        let full = is_static(join("a")).with_member_epoch(epoch);
        let response = client.call(&full, 1);
        epoch = response.member_epoch;
        response.assignment?.topic_partitions.pop()
    });
    let owned = TopicPartitions::default()
        .with_topic_id(assigned.topic_id)
        .with_partitions(assigned.partitions.clone());
    let mut codes = Vec::new();
    for (member, epoch) in [("a", epoch), ("a", epoch + 1), ("nobody", epoch), ("", -1)] {
        let topic = OffsetCommitRequestTopic::default()
            .with_name(text("compared.eu").into())
            .with_partitions(vec![OffsetCommitRequestPartition::default()]);
        let commit =
            OffsetCommitRequest::default().with_group_id(group()).with_member_id(text(member));
        let commit = commit.with_generation_id_or_member_epoch(epoch).with_topics(vec![topic]);
        codes.push(client.call(&commit, 9).topics[0].partitions[0].error_code);
    }
    let classic = JoinGroupRequest::default()
        .with_group_id(group())
        .with_session_timeout_ms(30_000)
        .with_protocol_type(text("connect"))
        .with_protocols(vec![JoinGroupRequestProtocol::default().with_name(text("sessioned"))]);
    codes.push(client.call(&classic, 5).error_code);
    for request in [
        heartbeat("a", epoch).with_topic_partitions(Some(vec![owned])),
        heartbeat("a", epoch + 1),
        heartbeat("nobody", 1),
        heartbeat("nobody", -1),
        heartbeat("b", 0),
        join(""),
        join("b").with_server_assignor(Some(text("other"))),
        join("b").with_subscribed_topic_regex(Some(text("("))),
        is_static(join("b")),
        is_static(heartbeat("a", -2)),
        is_static(join("b")),
        is_static(heartbeat("a", epoch)),
    ] {
        codes.push(client.call(&request, 1).error_code);
    }
    let members = vec![MemberIdentity::default().with_group_instance_id(Some(text("pod")))];
    let removal = LeaveGroupRequest::default().with_group_id(group()).with_members(members);
    for _ in 0..2 {
        codes.push(client.call(&removal, 4).members[0].error_code);
    }
    let describe =
        ConsumerGroupDescribeRequest::default().with_group_ids(vec![text("absent").into()]);
    codes.push(client.call(&describe, 1).groups[0].error_code);
    (codes, assigned.partitions.len())
}

#[test]
fn heartbeats_and_commits_get_a_brokers_error_codes() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    for (topic, partitions) in [("compared.eu", 3), ("not-compared.eu", 1)] {
        kafka.create_topic(topic, partitions, &[]);
        for partition in 0..partitions {
            write_segment(&frostline.path(&format!("logs/{topic}-{partition}")), 0..1, 20);
        }
    }
    frostline.import(&frostline.path("logs"));
    let server = frostline.serve("");
    assert_eq!(answers(server.client()), answers(kafka.client()));
}
