//! The functions that the targets under `fuzz/` run. Inputs get a valid checksum first, or no
//! mutation would reach the code behind the checksum test.

use std::io::Cursor;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use kafka_protocol::messages::{self as kafka, ApiKey};
use kafka_protocol::protocol::Decodable;

use crate::archive::{ChunkRecovery, Manifest, PIECE_HEADER_LEN, Recovered, SegmentIndex};
use crate::base::MemoryBudget;
use crate::client::NodeId;
#[cfg(feature = "parquet")]
pub use crate::export::decode::fuzz::value;
use crate::format::{
    BatchHeader, HEADER_LEN, MAX_BATCH_LEN, MetadataRecord, Offset, Record, TransactionSummary,
    batches, crc32c, document,
};
use crate::protocol::tls::{Certificate, SubjectPattern};
use crate::protocol::{Authenticator, Connection, Peer, Request, decode};
use crate::serve::groups::consumer::Subscription;
use crate::serve::proxy::BrokerHost;

/// Reads `input` as a client's bytes on a connection. Returns how many requests decoded.
pub fn request(input: &[u8]) -> usize {
    thread_local! {
        static RUNTIME: std::io::Result<tokio::runtime::Runtime> =
            tokio::runtime::Builder::new_current_thread().enable_time().build();
    }
    RUNTIME.with(|runtime| {
        let _entered = runtime.as_ref().map(tokio::runtime::Runtime::enter);
        let mut connection =
            Connection::new(Box::new(Cursor::new(input.to_vec())), Duration::from_secs(1));
        let mut next = || {
            let len = connection.read_length().now_or_never()?.ok()?;
            let frame =
                connection.read_body(len, 1 << 20, &MemoryBudget::new(1 << 20)).now_or_never()?;
            Request::parse(frame.ok()?.bytes).ok()
        };
        std::iter::from_fn(&mut next).filter(decodes).count()
    })
}

/// Whether the request's body decodes. Also checks that no SASL input can log in without a user.
fn decodes(request: &Request) -> bool {
    match request.api {
        ApiKey::Produce => request.body::<kafka::ProduceRequest>().is_ok(),
        ApiKey::Fetch => request.body::<kafka::FetchRequest>().is_ok(),
        ApiKey::ListOffsets => request.body::<kafka::ListOffsetsRequest>().is_ok(),
        ApiKey::Metadata => request.body::<kafka::MetadataRequest>().is_ok(),
        ApiKey::DeleteRecords => request.body::<kafka::DeleteRecordsRequest>().is_ok(),
        ApiKey::OffsetForLeaderEpoch => {
            request.body::<kafka::OffsetForLeaderEpochRequest>().is_ok()
        }
        ApiKey::FindCoordinator => request.body::<kafka::FindCoordinatorRequest>().is_ok(),
        ApiKey::JoinGroup => request.body::<kafka::JoinGroupRequest>().is_ok(),
        ApiKey::SyncGroup => request.body::<kafka::SyncGroupRequest>().is_ok(),
        ApiKey::OffsetCommit => request.body::<kafka::OffsetCommitRequest>().is_ok(),
        ApiKey::OffsetFetch => request.body::<kafka::OffsetFetchRequest>().is_ok(),
        ApiKey::ApiVersions => request.body::<kafka::ApiVersionsRequest>().is_ok(),
        ApiKey::ConsumerGroupDescribe => {
            request.body::<kafka::ConsumerGroupDescribeRequest>().is_ok()
        }
        ApiKey::ConsumerGroupHeartbeat => {
            request.body::<kafka::ConsumerGroupHeartbeatRequest>().is_ok_and(|body| {
                let pattern = body.subscribed_topic_regex.unwrap_or_default().to_string();
                Subscription { pattern, ..Subscription::default() }.regex().is_ok()
            })
        }
        ApiKey::CreateTopics => request.body::<kafka::CreateTopicsRequest>().is_ok(),
        ApiKey::DescribeConfigs => request.body::<kafka::DescribeConfigsRequest>().is_ok(),
        ApiKey::SaslHandshake => request.body::<kafka::SaslHandshakeRequest>().is_ok(),
        ApiKey::SaslAuthenticate => {
            request.body::<kafka::SaslAuthenticateRequest>().is_ok_and(|body| {
                let users = Authenticator::new(Vec::new());
                for mut login in
                    Authenticator::MECHANISMS.into_iter().filter_map(Authenticator::begin)
                {
                    for message in body.auth_bytes.split(|&byte| byte == b'\n') {
                        assert!(
                            users.step(&mut login, message).is_none_or(|(_, user)| user.is_none())
                        );
                    }
                }
                true
            })
        }
        _ => false,
    }
}

/// Reads `input` as record batches. Returns how many records parsed.
pub fn batch(input: &[u8]) -> usize {
    let mut transactions = TransactionSummary::default();
    let record_counts = batches(Bytes::copy_from_slice(input)).flatten().map(|batch| {
        let checksummed = batch.header.encode(&batch.bytes[HEADER_LEN..]);
        assert_eq!(
            (BatchHeader::parse(&checksummed.bytes), checksummed.check_crc()),
            (Ok(checksummed.header), Ok(()))
        );
        let _ = transactions.append(&checksummed);
        checksummed.records().map_or(0, |records| {
            let parse =
                |it: &Record| drop(MetadataRecord::parse(it.value.clone().unwrap_or_default()));
            records.flatten().inspect(parse).count()
        })
    });
    record_counts.sum()
}

/// Reads `input` as a segment's index without its checksum. Returns how many chunks it has.
pub fn index(input: &[u8]) -> usize {
    let Ok(index) = SegmentIndex::decode(&[input, &crc32c(input).to_be_bytes()].concat()) else {
        return 0;
    };
    let is_format_1 = index.fits(None);
    assert!(is_format_1 || SegmentIndex::decode(&index.encode()).is_ok_and(|again| again == index));
    assert!(index.chunk_at(Offset(1000)) <= index.chunks.len() && index.log_len() < u64::MAX);
    index.chunks.len()
}

/// Reads `input` as a segment's object of format 2, without its index. Returns how many chunks it
/// has.
pub fn segment(input: &[u8]) -> usize {
    let mut object = input.to_vec();
    for start in 0..object.len() {
        if let Some(header) = object.get_mut(start..start + PIECE_HEADER_LEN)
            && header[8..].starts_with(b"FLSG")
            && let Some((covered, crc)) = header.split_last_chunk_mut()
        {
            *crc = crc32c(covered).to_be_bytes();
        }
    }
    let mut pieces = ChunkRecovery::new(Arc::new(Bytes::from(object)), None);
    let chunks = std::iter::from_fn(|| pieces.next().ok()?).filter(|piece| match piece {
        Recovered::Chunk(_, bytes) => {
            assert!((1..=MAX_BATCH_LEN).contains(&bytes.len()));
            true
        }
        _ => false,
    });
    chunks.count()
}

/// Reads `input` as a client's certificate, and as the text of a subject or a host name. Returns how
/// many of the three it is.
pub fn certificate(input: &[u8]) -> usize {
    let subject = Certificate::parse(input).ok().map(|certificate| certificate.subject);
    let shown = subject.as_ref().map(ToString::to_string).unwrap_or_default();
    assert!(!shown.contains(char::is_control));
    if let (Some(subject), Ok(pattern)) = (&subject, shown.parse::<SubjectPattern>()) {
        assert!(pattern.matches(subject), "{shown}");
    }
    let text = String::from_utf8_lossy(input).into_owned();
    let is_pattern = text.parse::<SubjectPattern>().is_ok();
    let host = BrokerHost::try_from(text).ok();
    assert!(host.as_ref().is_none_or(|host| host.owner(&host.of(NodeId(7))) == Some(NodeId(7))));
    usize::from(subject.is_some()) + usize::from(is_pattern) + usize::from(host.is_some())
}

/// Reads `input` as a broker's responses that the proxy searches for addresses. The first byte is
/// their version. Returns how many kinds it decodes as.
pub fn response(input: &[u8]) -> usize {
    fn decodes_as<T: Decodable>(body: &[u8], version: u8) -> usize {
        decode::<T>(&mut Bytes::copy_from_slice(body), version.into(), Peer::Client).is_ok().into()
    }
    let Some((&version, body)) = input.split_first() else { return 0 };
    decodes_as::<kafka::FetchResponse>(body, version)
        + decodes_as::<kafka::ShareFetchResponse>(body, version)
        + decodes_as::<kafka::ShareAcknowledgeResponse>(body, version)
}

/// Reads `input` as a manifest's JSON. Returns how many entries it has.
pub fn manifest(input: &[u8]) -> usize {
    let _ = document::decode::<Manifest>(input);
    let Some(manifest) =
        serde_json::from_slice::<Manifest>(input).ok().filter(|m| m.check().is_ok())
    else {
        return 0;
    };
    let stored = document::encode(&manifest).and_then(|bytes| document::decode::<Manifest>(&bytes));
    assert!(stored.is_ok_and(|again| again == manifest));
    assert!(manifest.last_stable_offset() <= manifest.next_offset);
    assert!(manifest.wanted().is_sorted_by(|left, right| left.end <= right.start));
    let _ = (
        manifest.size(),
        manifest.epochs.disputes(&manifest.lineage),
        manifest.lineage_with(&manifest.lineage),
    );
    manifest.entries.len()
}

/// Also writes the fuzzers' seed inputs, if `scripts/fuzz` sets `FROSTLINE_CORPUS`.
#[cfg(test)]
#[tokio::test]
async fn each_target_gets_to_the_end_of_a_valid_input() {
    use crate::format::{Codec, MarkerType};
    use crate::testing::batches::{
        build, edge_case_records, header, marker, noise, sized, transactional,
    };

    #[cfg(feature = "parquet")]
    const AVRO: &[u8] = b"{\"type\":\"record\",\"name\":\"R\",\"fields\":[\
        {\"name\":\"d\",\"type\":{\"type\":\"bytes\",\"logicalType\":\"decimal\",\"precision\":9,\"scale\":2}},\
        {\"name\":\"m\",\"type\":{\"type\":\"map\",\"values\":[\"R\",\"long\"]},\"default\":{}}]}\
        \xff\0\0\0\0\x01\x02\x07\x02\x02k\x02\x04\0";
    #[cfg(feature = "parquet")]
    const PROTOBUF: &[u8] = b"syntax='proto3'; import 'google/protobuf/timestamp.proto'; \
        message M { repeated M m = 1; map<bool, uint64> b = 2; google.protobuf.Timestamp t = 3; }\
        \xff\0\0\0\0\x01\0\x0a\0\x12\x04\x08\x01\x10\x03\x1a\x02\x08\x01";

    let fixture = crate::testing::ArchiveFixture::with_page_len(2);
    fixture
        .add(&[transactional(1, 0..2), marker(1, 2, MarkerType::Abort), transactional(2, 3..4)])
        .await;
    fixture.gap(4..9).await;
    for offset in 9..11 {
        fixture.add(&[transactional(3, offset..offset + 1)]).await;
    }
    let history = fixture.history().await;
    let first =
        history.partition.segment_at(&history.manifest.entries, Offset(0)).await.unwrap().unwrap();
    let stored = history.partition.index(&first).await.unwrap().encode();
    let chunks = [sized(20, 1 << 20), noise(21, 500)];
    let both_forms = fixture.upload(&crate::testing::orders(0), &chunks, 20..22).await.segment;
    let object =
        fixture.bucket.contents().objects[&history.partition.segment_key(&both_forms)].clone();
    let topics =
        vec![kafka::fetch_request::FetchTopic::default().with_partitions(vec![Default::default()])];
    let login = kafka::SaslAuthenticateRequest::default()
        .with_auth_bytes("n,,n=a,r=b\nc=biws,r=b,p=AA==".into());
    let heartbeat = kafka::ConsumerGroupHeartbeatRequest::default()
        .with_subscribed_topic_regex(Some("a.*".into()));
    let mut share_response = vec![2];
    let endpoints =
        vec![kafka::share_fetch_response::NodeEndpoint::default().with_host("a".into())];
    let share = kafka::ShareFetchResponse::default().with_node_endpoints(endpoints);
    kafka_protocol::protocol::Encodable::encode(&share, &mut share_response, 2).unwrap();
    let self_signed = rcgen::generate_simple_self_signed(["a".to_owned()]).unwrap();
    let frames = [
        crate::protocol::encode_request(&Default::default(), &heartbeat, 1),
        crate::protocol::encode_request(
            &Default::default(),
            &kafka::FetchRequest::default().with_topics(topics),
            12,
        ),
        crate::protocol::encode_request(&Default::default(), &kafka::MetadataRequest::default(), 1),
        crate::protocol::encode_request(&Default::default(), &login, 2),
    ];
    let frames = frames
        .map(Result::unwrap)
        .map(|frame| [&(frame.len() as u32).to_be_bytes(), &frame[..]].concat());
    let cases = [
        ("request", request as fn(&[u8]) -> usize, frames.concat(), 4),
        ("response", response, share_response, 2),
        ("certificate", certificate, self_signed.cert.der().to_vec(), 1),
        (
            "batch",
            batch,
            Codec::ALL
                .map(|codec| build(header(0..3), codec, &edge_case_records(0)).bytes)
                .concat(),
            15,
        ),
        ("index", index, stored[..stored.len() - 4].to_vec(), 1),
        ("segment", segment, object.to_vec(), 2),
        ("manifest", manifest, serde_json::to_vec(&*fixture.history().await.manifest).unwrap(), 2),
        #[cfg(feature = "parquet")]
        ("value", value, AVRO.into(), 1),
        #[cfg(feature = "parquet")]
        ("value", value, PROTOBUF.into(), 1),
    ];
    for (nth, (name, target, input, expected)) in cases.into_iter().enumerate() {
        assert_eq!(
            std::thread::scope(|scope| scope.spawn(|| target(&input)).join()).unwrap(),
            expected,
            "{name}"
        );
        if let Some(corpus) =
            std::env::var_os("FROSTLINE_CORPUS").map(|dir| std::path::Path::new(&dir).join(name))
        {
            std::fs::create_dir_all(&corpus)
                .and_then(|()| std::fs::write(corpus.join(format!("valid-{nth}")), input))
                .unwrap();
        }
    }
}
