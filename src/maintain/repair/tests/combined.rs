//! Several things damaged at once, and losses that leave little trace.

use futures::TryStreamExt;

use super::*;
use crate::format::Batch;

pub(super) const MANIFESTS: [&str; 2] = ["manifest.json", COPIES[0]];

/// Three segments of three batches in format 1, and those batches.
async fn three_by_three() -> (ArchiveFixture, Vec<Batch>) {
    let fixture = ArchiveFixture::new().storing(Layout::FormatOne);
    let all = Vec::from_iter((0..9).map(|nth| plain(nth * 2..nth * 2 + 2, 0)));
    for segment in all.chunks(3) {
        fixture.add(segment).await;
    }
    (fixture, all)
}

/// Asserts that each batch is either served as it was written, or lies in a gap. Returns how many
/// are served.
pub(super) async fn assert_accounted_for(
    fixture: &ArchiveFixture,
    written: &[Batch],
    case: &str,
) -> usize {
    let history = fixture.history().await;
    let mut stored = Vec::new();
    for segment in history.partition.segments(&history.manifest.entries).await.unwrap() {
        let index = history.partition.index(&segment).await.unwrap();
        let chunks = history.partition.scan_batches(&segment, &index, Offset::ZERO..Offset::MAX);
        stored.extend(chunks.try_concat().await.unwrap());
    }
    let records = |batch: &Batch| batch.with_leader_epoch(LeaderEpoch(0));
    assert!(stored.iter().all(|batch| written.contains(&records(batch))), "{case}");
    for batch in written.iter().filter(|it| !stored.iter().any(|other| records(other) == **it)) {
        assert!(history.manifest.gap_at(batch.header.base_offset).is_some(), "{case}: {batch:?}");
    }
    assert!(
        history.manifest.next_offset <= written[written.len() - 1].header.next_offset(),
        "{case}"
    );
    stored.len()
}

#[tokio::test(start_paused = true)]
async fn a_flipped_bit_never_moves_a_record_or_hides_one_whatever_else_is_lost() {
    // Byte positions in the base offset, length, epoch, magic, checksum and records.
    let positions = [5, 7, 10, 11, 15, 16, 18, 70];
    for (nth, position) in (0..9).flat_map(|nth| positions.map(|position| (nth, position))) {
        for (loses_index, loses_manifests) in [(true, false), (false, true), (true, true)] {
            let (fixture, written) = three_by_three().await;
            let key = fixture.bucket.segments().remove(nth / 3);
            let before: usize = written[nth / 3 * 3..nth].iter().map(|it| it.bytes.len()).sum();
            fixture.bucket.edit(&key, |bytes| bytes[before + position] ^= 1);
            if loses_index {
                delete(&fixture, &[&key.replace(".log", ".indexes")]);
            }
            delete(&fixture, if loses_manifests { &MANIFESTS } else { &[] });
            let steps = repair(&fixture).await;
            let case = format!("{nth} {position} {loses_index} {loses_manifests}: {steps}");
            let served = assert_accounted_for(&fixture, &written, &case).await;
            // Without a manifest to give the right epoch, the batch's neighbours may be dropped
            // too.
            let least = if loses_manifests && position == 15 { 6 } else { 8 };
            assert!(served >= least, "{case}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_first_or_last_segment_that_is_lost_with_the_manifest_is_a_gap() {
    for segment in [0, 2] {
        for (keeps_bytes, served) in [(None, 6), (Some(0), 6), (Some(200), 8)] {
            let (fixture, written) = three_by_three().await;
            let key = fixture.bucket.segments().remove(segment);
            match keeps_bytes {
                Some(len) => fixture.bucket.edit(&key, |bytes| bytes.truncate(len)),
                None => delete(&fixture, &[&key]),
            }
            delete(&fixture, &MANIFESTS);
            let steps = repair(&fixture).await;
            assert!(steps.contains("list a gap"), "{steps}");
            assert_eq!(assert_accounted_for(&fixture, &written, &steps).await, served);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_segment_of_which_only_a_damaged_index_is_left_is_a_gap() {
    let (fixture, written) = three_by_three().await;
    fixture.bucket.edit(&fixture.bucket.keys(".indexes")[0], Vec::clear);
    delete(&fixture, &[&fixture.bucket.segments()[0], MANIFESTS[0], MANIFESTS[1]]);
    let steps = repair(&fixture).await;
    assert_eq!(assert_accounted_for(&fixture, &written, &steps).await, 6);
}

#[tokio::test(start_paused = true)]
async fn a_lost_directory_is_a_gap_and_not_a_partition_that_no_sidecar_has_reached() {
    for lost in ["orders/A", "orders/"] {
        let (fixture, written) = three_by_three().await;
        fixture.bucket.contents().objects.retain(|key, _| !key.starts_with(lost));
        let partition = fixture.bucket.archive().partition(orders(0));
        assert!(
            partition.manifest().await.is_err()
                && partition.find_versioned_manifest().await.is_err()
        );
        let steps = repair(&fixture).await;
        assert_eq!(assert_accounted_for(&fixture, &written, &steps).await, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_topic_file_that_was_rolled_back_does_not_give_the_name_back_to_a_deleted_topic() {
    for has_copy in [true, false] {
        let (fixture, _) = three_by_three().await;
        let old = objects(&fixture).remove_entry("orders/topic.json");
        let id = PartitionId { topic_id: topic_id(2), ..orders(0) };
        fixture.add_to(&id, &tens(0..10, 0)).await;
        fixture.bucket.contents().objects.extend(old);
        let archive = fixture.bucket.archive();
        if has_copy {
            assert_eq!(archive.topics().await.unwrap().unreadable.len(), 1);
            assert!(archive.back_up_topic(&id.topic).await.is_err());
        } else {
            delete(&fixture, &[COPIES[2]]);
        }
        repair(&fixture).await;
        assert_eq!(archive.topic("orders").await.unwrap().unwrap().id, topic_id(2));
    }
}

#[tokio::test(start_paused = true)]
async fn records_that_look_sealed_are_not_taken_for_clear_without_a_manifest() {
    let fixture = ArchiveFixture::new();
    let sealed = crate::format::Record {
        key: Some(vec![7; 16].into()),
        ..crate::testing::batches::record(0, 0, vec![0; 40])
    };
    let header = crate::testing::batches::header(0..1);
    fixture
        .add(&[crate::testing::batches::build(header, crate::format::Codec::None, &[sealed])])
        .await;
    delete(&fixture, &["topic.json", "copy.json", "manifest.json", COPIES[0]]);
    let repair = repairer(&fixture, false, |_| Fault::None);
    let name = orders(0).topic;
    assert!(
        repair.topic_file(&name, async { Ok(ConfiguredShredding::Unspecified) }).await.is_err()
    );
    repair.topic_file(&name, async { Ok(ConfiguredShredding::Clear) }).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_gap_in_an_earlier_history_is_reported_under_that_historys_name() {
    let fixture = with_divergence(0).await;
    delete(&fixture, &[&fixture.bucket.segments().pop().unwrap()]);
    let repair = repairer(&fixture, false, |_| Fault::None);
    let topic = repair.archive.topic("orders").await.unwrap().unwrap();
    let partition = repair.archive.partition(orders(0));
    let damaged = repair.partition(&topic, &partition, &mut Vec::new(), &|_, _| {}).await.unwrap();
    let name = fixture.history().await.manifest.divergences[0].public_name(&orders(0));
    assert_eq!(Vec::from_iter(damaged.iter().map(|it| it.id.to_string())), [format!("{name}-0")]);
    let offsets = (Offset(20), Offset(40));
    let cause = GapCause::DamagedInBucket;
    assert_eq!(problems(&fixture).await, [Finding::Gap { offsets, cause, read_as: Some(name) }]);
}

#[tokio::test(start_paused = true)]
async fn a_compacted_topic_may_miss_tombstones_only_if_records_were_lost_and_repair_says_so() {
    for (nth, misses_tombstones) in [(0, false), (1, true)] {
        let fixture = ArchiveFixture::new();
        fixture.add(&[keyed(0, 0, "a=1")]).await;
        fixture.add(&[keyed(0, 1, "a=2")]).await;
        round(&fixture, &settings(compacting(Duration::ZERO))).await;
        let history = fixture.history().await;
        let segments = history.partition.segments(&history.manifest.entries).await.unwrap();
        delete(&fixture, &[&history.partition.segment_key(&segments[nth])]);
        assert_eq!(repair(&fixture).await.contains("hold readers up"), misses_tombstones);
        assert_eq!(
            fixture.history().await.manifest.unaccepted_missed_tombstones_below().is_some(),
            misses_tombstones
        );
    }
}

#[tokio::test(start_paused = true)]
async fn lost_copies_are_written_again() {
    let (fixture, _) = with_transactions().await;
    delete(&fixture, &COPIES);
    assert!(repair(&fixture).await.contains("write a new copy"));
    delete(&fixture, &["manifest.json", "topic.json", ".page"]);
    assert!(repair(&fixture).await.lines().all(|step| step.contains("from its copy")));
}
