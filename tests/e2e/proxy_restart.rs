//! Proxies that are stopped while clients use them.

use std::process::Command;

use kafka_protocol::messages::{FetchResponse, ProduceResponse};
use rustix::process::Signal;

use crate::proxy::{broker, proxy_client};
use crate::support::assert_same;
use crate::support::clients::{Java, brief};
use crate::support::frostline::Frostline;
use crate::support::kafka::Kafka;
use crate::support::logs::to_produce;
use crate::support::minio::http_get;
use crate::support::process::{Process, free_ports, wait_until};
use crate::support::wire::{LATEST, fetch_request, produce_request};

#[test]
fn a_stopping_proxy_turns_unready_and_answers_each_request_that_it_has_passed_on() {
    let kafka = broker();
    let frostline = Frostline::on_disk();
    frostline.start_archive();
    kafka.create_topic("stopping", 3, &[]);
    let mut proxy = frostline.proxy(kafka.port(1), "shutdown_delay = '2s'");
    let [mut waiting, mut acked, mut unacked] = [(); 3].map(|()| proxy_client(&proxy));
    waiting.send(&fetch_request("stopping", [(2, 0)]).with_max_wait_ms(60_000), 12).unwrap();
    proxy.process.signal(Signal::TERM);
    wait_until("it to be unready", || {
        http_get(proxy.port - 1, "/readyz").unwrap().contains(" 503 ")
    });

    let produce = |partition| produce_request("stopping", partition, to_produce(0, 20));
    // Five requests stay in flight, until the proxy closes.
    let (mut answered, mut sent_without_acks) = (0, 0);
    (0..4).for_each(|_| acked.send(&produce(0), 9).unwrap());
    while acked.send(&produce(0), 9).is_ok() && acked.receive::<ProduceResponse>(9).is_some() {
        answered += 1;
        unacked.send(&produce(1).with_acks(0), 9).unwrap();
        sent_without_acks += 1;
    }
    assert!(std::net::TcpStream::connect(("127.0.0.1", proxy.port)).is_err());
    kafka.client().produce("stopping", 2, to_produce(0, 20));
    let fetched: FetchResponse = waiting.receive(12).unwrap();
    assert_eq!(fetched.responses[0].partitions[0].high_watermark, 1);
    assert!(answered > 0 && waiting.is_closed() && proxy.process.wait().success());
    wait_until("exactly those records", || {
        kafka.offsets("stopping", 3, LATEST) == [answered, sent_without_acks, 1]
    });
}

#[test]
#[ignore = "needs HAProxy; scripts/test --long runs it"]
fn long_two_proxies_behind_a_balancer_restart_in_turn_and_no_record_is_lost_or_repeated() {
    let kafka = Kafka::start(1);
    let frostline = Frostline::on_disk();
    frostline.start_archive();
    kafka.create_topic("events", 2, &[]);
    // Each proxy has the same ports, at a loopback address of its own.
    let admin = free_ports(4);
    let (port, hosts) = (admin + 1, ["127.0.0.2", "127.0.0.3"]);
    let start = |host: &str| {
        let arguments = format!(
            "serve --listen {host}:{port} --admin {host}:{admin} --advertise 127.0.0.1:{port} --upstream 127.0.0.1:{}",
            kafka.port(1)
        );
        let mut proxy =
            frostline.spawn(&arguments, "[serve]\nbroker_ids = [1]\nshutdown_delay = '1s'");
        proxy.wait_for_log("relaying to a broker");
        proxy
    };
    let mut proxies = hosts.map(start);
    let servers = hosts
        .map(|host| format!("server {host} {host} check port {admin} inter 200 fall 1 rise 1\n"));
    let config = format!(
        "global\nlog stderr format raw daemon\nmaxconn 100\nlisten kafka\nlog global\nmode tcp\n\
         timeout connect 5s\ntimeout client 10m\ntimeout server 10m\nbind 127.0.0.1:{port}\n\
         bind 127.0.0.1:{}\noption httpchk GET /readyz\n{}",
        port + 2,
        servers.concat()
    );
    std::fs::write(frostline.path("haproxy.cfg"), config).unwrap();
    let mut balancer =
        Process::spawn(Command::new("haproxy").arg("-f").arg(frostline.path("haproxy.cfg")));
    balancer
        .wait_while_alive("HAProxy", |_| std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());

    // Without idempotence, only the proxy's care keeps a retry from writing a record twice.
    let settings = ["enable.idempotence=false", "batch.size=2000", "linger.ms=0"];
    let mut producer = Java::start("Produce", port, "events", &settings);
    let mut consumer = Java::start("Consume", port, "events", &["group.id=g"]);
    consumer.tell("follow read_committed 1000000000");
    for turn in [0, 1, 0, 1] {
        producer.ask("send none 2 2000 100");
        proxies[turn].signal(Signal::TERM);
        while proxies[turn].is_running() {
            producer.ask("send none 2 2000 100");
        }
        assert!(proxies[turn].wait().success() && !proxies[turn].stderr().contains("WARN"));
        let returns = balancer.stderr().matches("is UP").count();
        proxies[turn] = start(hosts[turn]);
        balancer.wait_while_alive("the proxy to return", |it| {
            it.stderr().matches("is UP").count() > returns
        });
    }
    let mut acknowledged = producer.all();
    assert_eq!(kafka.offsets("events", 2, LATEST).iter().sum::<i64>(), acknowledged.len() as i64);
    consumer.process.wait_while_alive("every record", |it| {
        it.stdout().matches('\n').count() >= acknowledged.len()
    });
    let mut consumed = brief(&consumer.all());
    consumed.sort();
    acknowledged.sort();
    assert_same("the records", &consumed, &acknowledged);
    assert!(producer.process.stderr().contains("NETWORK_EXCEPTION"), "no request met a restart");
    assert!(!(producer.process.stderr() + &consumer.process.stderr()).contains("ERROR"));
}
