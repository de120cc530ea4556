//! The proxy's offer of APIs, its fetch sessions and its bypass, each beside a real broker's answers.

use std::collections::BTreeMap;
use std::io::Write;

use kafka_protocol::ResponseError::{FetchSessionIdNotFound, NotLeaderOrFollower};
use kafka_protocol::messages::fetch_request::ForgottenTopic;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, FetchResponse, IncrementalAlterConfigsRequest, ListGroupsRequest,
    ShareAcknowledgeRequest, ShareFetchRequest, share_acknowledge_request, share_fetch_request,
};

use crate::proxy::{broker, proxy_client, tiered};
use crate::support::clients::{COMMITTED, Java, kcat, kcat_read};
use crate::support::frostline::Frostline;
use crate::support::kafka::Kafka;
use crate::support::logs::{files, offsets_in, to_produce};
use crate::support::process::{Process, wait_for, wait_until};
use crate::support::wire::{Client, LATEST, fetch_request, len, text};

const BETWEEN_BROKERS: &str = "only brokers send it, to the share coordinator";
/// What a broker offers and the proxy does not, and why.
const OMITTED: &[(ApiKey, &str)] = &[
    (ApiKey::InitializeShareGroupState, BETWEEN_BROKERS),
    (ApiKey::ReadShareGroupState, BETWEEN_BROKERS),
    (ApiKey::WriteShareGroupState, BETWEEN_BROKERS),
    (ApiKey::DeleteShareGroupState, BETWEEN_BROKERS),
    (ApiKey::ReadShareGroupStateSummary, BETWEEN_BROKERS),
];
const BYPASS: &str = "[[topics]]\nmatch = '*'\nbypass_broker_after = '1h'";

#[test]
fn the_proxy_offers_all_that_the_broker_does_but_the_listed_omissions() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    frostline.start_archive();
    let proxy = frostline.proxy(kafka.port(1), "");
    let request = ApiVersionsRequest::default()
        .with_client_software_name(text("t"))
        .with_client_software_version(text("1"));
    let [mut theirs, ours] =
        [kafka.port(1), proxy.port].map(|port| Client::new(port).call(&request, 5));
    for &(api, reason) in OMITTED {
        let at = theirs.api_keys.iter().position(|it| it.api_key == api as i16);
        theirs
            .api_keys
            .remove(at.unwrap_or_else(|| panic!("the broker lacks {api:?}, of which {reason}")));
    }
    let lacking = Vec::from_iter(theirs.api_keys.iter().filter(|it| !ours.api_keys.contains(it)));
    assert!(
        lacking.is_empty(),
        "check these for addresses, and then offer or list them: {lacking:?}"
    );
    assert_eq!(
        (ours.api_keys.len(), ours.finalized_features),
        (theirs.api_keys.len(), theirs.finalized_features)
    );
}

/// The client's side of a fetch session on one topic.
struct Session {
    client: Client,
    topic: &'static str,
    id: i32,
    epoch: i32,
}

impl Session {
    fn new(mut client: Client, topic: &'static str) -> Self {
        client.metadata(Some(topic));
        Self { client, topic, id: 0, epoch: 0 }
    }

    fn call(&mut self, changed: &[(i32, i64)], forgotten: &[i32]) -> FetchResponse {
        let forgotten = ForgottenTopic::default()
            .with_topic(text(self.topic).into())
            .with_partitions(forgotten.into());
        let request = fetch_request(self.topic, changed.iter().copied())
            .with_max_wait_ms(50)
            .with_session_id(self.id)
            .with_session_epoch(self.epoch)
            .with_forgotten_topics_data(vec![forgotten]);
        let response = self.client.call(&request, 11);
        assert!(response.error_code == 0 && response.session_id != 0, "{response:?}");
        (self.id, self.epoch) = (response.session_id, self.epoch + 1);
        response
    }

    /// The offsets of the records that each partition in the response has.
    fn fetch(&mut self, changed: &[(i32, i64)], forgotten: &[i32]) -> BTreeMap<i32, Vec<i64>> {
        let answers =
            self.call(changed, forgotten).responses.into_iter().flat_map(|it| it.partitions);
        answers.map(|it| (it.partition_index, offsets_in(&it.records))).collect()
    }

    /// Names a partition once, and goes on without naming it until it has records. Returns their size.
    fn first_records(&mut self, partition: i32, offset: i64) -> usize {
        let mut changed = vec![(partition, offset)];
        wait_for("records", || {
            let response = self.call(&std::mem::take(&mut changed), &[]);
            let answer = response
                .responses
                .first()?
                .partitions
                .iter()
                .find(|it| it.partition_index == partition)?;
            assert_eq!(answer.error_code, 0);
            offsets_in(&answer.records).first().map(|&first| assert_eq!(first, offset))?;
            Some(len(answer))
        })
    }
}

#[test]
fn a_fetch_session_brings_only_changes_as_on_the_broker_and_reaches_the_archive() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    tiered(&kafka, &frostline, "session", 3, (0..10, 20), 10..12);
    let proxy = frostline.proxy(kafka.port(1), "");
    let mut both =
        [kafka.client(), proxy_client(&proxy)].map(|client| Session::new(client, "session"));
    let mut step = |changed: &[(i32, i64)], forgotten: &[i32]| {
        let [direct, proxied] = both.each_mut().map(|session| session.fetch(changed, forgotten));
        assert_eq!(proxied, direct);
        Vec::from_iter(direct.into_keys())
    };
    assert_eq!(step(&[(0, 12), (1, 11), (2, 12)], &[]), [0, 1, 2]);
    assert_eq!(step(&[(1, 12)], &[]), [0; 0]);
    (1..3).for_each(|partition| kafka.client().produce("session", partition, to_produce(12, 20)));
    assert_eq!(step(&[], &[1]), [2]);
    assert_eq!(step(&[(2, 13)], &[]), [0; 0]);

    let [_, mut session] = both;
    session.first_records(0, 3);
    assert_eq!(session.fetch(&[], &[])[&0], Vec::from_iter(3..10));
    let elsewhere =
        fetch_request("session", []).with_session_id(session.id).with_session_epoch(session.epoch);
    assert_eq!(proxy_client(&proxy).call(&elsewhere, 12).error_code, FetchSessionIdNotFound.code());
}

#[test]
fn a_replay_bypasses_the_broker_until_the_archive_fails() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    // The archive's records are padded here, so that their size shows which tier has answered.
    tiered(&kafka, &frostline, "bypass", 2, (0..10, 500), 0..12);
    let proxy = frostline.proxy(kafka.port(1), BYPASS);
    let mut session = Session::new(proxy_client(&proxy), "bypass");
    assert!(session.first_records(0, 2) > 8 * 500);
    assert!(session.first_records(0, 10) < 500);
    let replays: [&dyn Fn() -> usize; 2] =
        [&|| kcat_read(proxy.port, "bypass", COMMITTED, "-o beginning").len(), &|| {
            Java::start("Consume", proxy.port, "bypass", &[])
                .ask("read read_committed earliest")
                .len()
        }];
    for replay in replays {
        let before = proxy.metric("frostline_bypassed_bytes_total");
        assert_eq!(replay(), 24);
        assert!(proxy.metric("frostline_bypassed_bytes_total") - before > 20.0 * 500.0);
    }
    assert_eq!(proxy.metric("frostline_bypass_fallbacks_total"), 0.0);

    files(&frostline.path("store"), "zst")
        .iter()
        .for_each(|object| std::fs::write(object, "").unwrap());
    let damaged = frostline.proxy(kafka.port(1), BYPASS);
    let direct = len(&kafka.client().fetch("bypass", 1, 0));
    assert_eq!(Session::new(proxy_client(&damaged), "bypass").first_records(1, 0), direct);
    assert_eq!(damaged.metric("frostline_bypass_fallbacks_total{reason=\"store"), 1.0);
}

fn start_at_the_earliest(kafka: &Kafka, share_group: &str) {
    const GROUP_RESOURCE: i8 = 32;
    let config = AlterableConfig::default()
        .with_name(text("share.auto.offset.reset"))
        .with_value(Some(text("earliest")));
    let group = AlterConfigsResource::default()
        .with_resource_type(GROUP_RESOURCE)
        .with_resource_name(text(share_group))
        .with_configs(vec![config]);
    let request = IncrementalAlterConfigsRequest::default().with_resources(vec![group]);
    assert_eq!(kafka.client().call(&request, 1).responses[0].error_code, 0);
}

#[test]
fn a_share_group_gets_what_the_broker_holds_as_it_does_directly() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    tiered(&kafka, &frostline, "queue", 2, (0..10, 20), 10..20);
    let proxy = frostline.proxy(kafka.port(1), "");
    let members = [("direct", kafka.port(1)), ("proxied", proxy.port)].map(|(group, port)| {
        start_at_the_earliest(&kafka, group);
        Java::start("Share", port, "queue", &[&format!("group.id={group}"), "count=20"])
    });
    let [direct, proxied] = members.map(|member| {
        let mut deliveries = Vec::from_iter(member.process.finish().lines().map(str::to_owned));
        deliveries.sort();
        deliveries
    });
    assert_eq!((proxied.len(), proxied[0].as_str()), (30, "0 10 1"));
    assert_eq!(proxied, direct);
}

/// For a broker that does not lead partition 0 of the topic. Returns the
/// brokers that its answers to a share consumer name, with their ports.
pub fn leaders_named_to_a_share_consumer(
    follower: &mut Client,
    topic_id: uuid::Uuid,
) -> Vec<(i32, i32)> {
    let (group, member) = (Some(text("share").into()), Some(text("AAAAAAAAAAAAAAAAAAAAAg")));
    let partitions = vec![share_fetch_request::FetchPartition::default()];
    let topic = share_fetch_request::FetchTopic::default()
        .with_topic_id(topic_id)
        .with_partitions(partitions);
    let fetch =
        ShareFetchRequest::default().with_group_id(group.clone()).with_member_id(member.clone());
    let fetched =
        follower.call(&fetch.with_topics(vec![topic]).with_max_records(1).with_batch_size(1), 2);
    assert_eq!(fetched.responses[0].partitions[0].error_code, NotLeaderOrFollower.code());
    let mut named = Vec::from_iter(fetched.node_endpoints.iter().map(|it| (it.node_id.0, it.port)));
    let partitions = vec![share_acknowledge_request::AcknowledgePartition::default()];
    let topic = share_acknowledge_request::AcknowledgeTopic::default().with_topic_id(topic_id);
    let acknowledge =
        ShareAcknowledgeRequest::default().with_group_id(group).with_member_id(member);
    let acknowledge = acknowledge
        .with_share_session_epoch(1)
        .with_topics(vec![topic.with_partitions(partitions)]);
    named.extend(
        follower.call(&acknowledge, 2).node_endpoints.iter().map(|it| (it.node_id.0, it.port)),
    );
    named
}

#[test]
#[ignore = "starts Kafka Streams twice; scripts/test --long runs it"]
fn long_a_streams_group_counts_exactly_once_as_it_does_directly() {
    let kafka = Kafka::start(1);
    let frostline = Frostline::on_disk();
    frostline.start_archive();
    kafka.create_topic("events", 1, &[]);
    let proxy = frostline.proxy(kafka.port(1), "");
    let mut producer = Process::spawn(&mut kcat(proxy.port, "-P -t events"));
    writeln!(producer.stdin(), "{}last", "event\n".repeat(999)).unwrap();
    producer.finish();
    let apps = [("direct", kafka.port(1)), ("proxied", proxy.port)].map(|(name, port)| {
        let own = [
            format!("application.id={name}"),
            format!("state.dir={}", frostline.path(name).display()),
        ];
        (name, Java::start("Count", port, "events", &[&own[0], &own[1], "group.protocol=streams"]))
    });
    for (name, mut app) in apps {
        app.process.wait_while_alive("the last event", |app| app.stdout().contains("last 1000\n"));
        let changelog = format!("{name}-counts-changelog");
        wait_until("the count to be committed", || {
            let mut read = kcat(kafka.port(1), &format!("-C -e -q -t {changelog}"));
            Process::spawn(&mut read).finish().ends_with("last 1000\n")
        });
        assert!(
            kafka.offsets(&format!("{name}-all-repartition"), 1, LATEST)[0] > 1000,
            "no marker"
        );
        let groups = proxy_client(&proxy).call(&ListGroupsRequest::default(), 5).groups;
        assert!(
            groups
                .iter()
                .any(|it| it.group_id.as_str() == name && it.group_type.as_str() == "streams")
        );
    }
}
