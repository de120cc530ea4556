//! Decoding of malformed messages, encoding of fetch replies, and SASL.

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    FetchRequest, FetchResponse, MetadataRequest, ProduceRequest, RequestHeader,
};
use kafka_protocol::protocol::Encodable;
use proptest::prelude::*;

use super::*;
use crate::testing::seeded_config;

fn request<T: kafka_protocol::protocol::Request>(body: &T, version: i16) -> Request {
    Request::parse(encode_request(&RequestHeader::default(), body, version).unwrap()).unwrap()
}

fn metadata(version: i16, body: &[u8]) -> crate::base::Result<MetadataRequest> {
    decode(&mut Bytes::copy_from_slice(body), version, Peer::Client)
}

#[test]
fn a_huge_count_is_an_error_and_not_an_allocation() {
    assert!(metadata(1, &[0x7f, 0xff, 0xff, 0xff]).is_err());
    assert!(metadata(12, &[0xff, 0xff, 0xff, 0xff, 0x0f, 0, 0]).is_err());
    // Counts that the frame's length would allow, over elements of two bytes each.
    let many = [&1_000_000_i32.to_be_bytes()[..], &vec![0; 2_000_000]].concat();
    assert!(metadata(1, &many).unwrap_err().to_string().contains("over 200000 fields"));
}

#[test]
fn large_byte_fields_pass_the_guard() {
    for version in [3, 9] {
        let records = Bytes::from(vec![0xff; 3 << 20]);
        let partitions =
            vec![
                PartitionProduceData::default().with_index(i32::MAX).with_records(Some(records));
                2
            ];
        let produce = ProduceRequest::default()
            .with_topic_data(vec![TopicProduceData::default().with_partition_data(partitions)]);
        assert!(request(&produce, version).body::<ProduceRequest>().unwrap() == produce);
    }
}

#[test]
fn a_fetch_reply_is_what_the_crate_would_encode_but_shares_its_records() {
    let large = Bytes::from(vec![1; 300]);
    let records = [vec![large.clone(), "tail".into()], Vec::new(), vec!["x".into()]];
    let partitions = records
        .iter()
        .map(|runs| PartitionData::default().with_records(Some(runs.concat().into())));
    let response = FetchResponse::default().with_responses(vec![
        FetchableTopicResponse::default().with_partitions(partitions.collect()),
    ]);
    for version in 4..=18 {
        let request = request(&FetchRequest::default(), version);
        let pieces = records.iter().map(|runs| runs.iter().cloned().map(Into::into).collect());
        let reply = request.fetch_reply(response.clone(), pieces.collect()).unwrap();
        let loaded = |reply: &Reply| {
            reply.pieces.iter().map(|piece| piece.load().unwrap()).collect::<Vec<_>>()
        };
        assert_eq!(loaded(&reply).concat(), loaded(&request.reply(&response).unwrap()).concat());
        assert!(loaded(&reply).iter().any(|piece| piece.as_ptr() == large.as_ptr()));
    }
}

#[test]
fn plain_and_scram_refuse_wrong_credentials() {
    let user = User { name: "ana".into(), password: Some(Secret("pw".into())), ..User::default() };
    let without_password = User { name: "nobody".into(), ..User::default() };
    let users = Authenticator::new(vec![user, without_password]);
    let plain = |message: &str| {
        users.step(&mut Authenticator::begin("PLAIN").unwrap(), message.as_bytes()).is_some()
    };
    assert_eq!(
        ["\0ana\0pw", "ana\0ana\0pw", "\0ana\0p", "root\0ana\0pw", "\0nobody\0", ""].map(plain),
        [true, true, false, false, false, false]
    );
    for name in ["ana", "nobody"] {
        let mut login = Authenticator::begin("SCRAM-SHA-256").unwrap();
        let (challenge, user) =
            users.step(&mut login, format!("n,,n={name},r=abc").as_bytes()).unwrap();
        let forged =
            format!("c=biws,{},p={}=", challenge.split(',').next().unwrap(), "A".repeat(43));
        assert!(user.is_none() && users.step(&mut login, forged.as_bytes()).is_none());
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..seeded_config() })]

    #[test]
    fn whatever_decodes_also_encodes(version in 0..=13_i16, body in proptest::collection::vec(prop_oneof![Just(0_u8), Just(1), Just(2), Just(0xff), any::<u8>()], 0..40)) {
        if let Ok(decoded) = metadata(version, &body) {
            prop_assert!(decoded.encode(&mut BytesMut::new(), version).is_ok());
        }
    }
}
