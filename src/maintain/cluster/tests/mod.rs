//! A maintainer with a login, against a model cluster and store, under paused time.

mod eviction;
mod metadata;

use std::time::Duration;

use tokio::time::advance;

use super::*;
use crate::archive::Change;
use crate::cleanup::Retention;
use crate::format::{Batch, Offset};
use crate::testing::Layout;
use crate::testing::batches::{header, record, tens};
use crate::testing::cluster::ModelCluster;
use crate::testing::store::{Call, Fault};
use crate::testing::upstream::ModelBroker;
use crate::testing::{ArchiveFixture, orders, system};

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);

struct Fixture {
    archive: ArchiveFixture,
    cluster: ModelCluster,
    settings: ClusterSettings,
}

impl Fixture {
    /// The broker has `log`, the archive has nothing yet, and local retention is an hour.
    fn new(log: &[Batch]) -> Self {
        let cluster = ModelCluster::new(ModelBroker::new());
        cluster.broker.log().append(log);
        let settings = ClusterSettings {
            policies: Rules::default(),
            topics: TopicFilter::default(),
            longest_wait: 15 * MINUTE,
            segment_size: 0,
            interval: MINUTE,
            metadata_interval: MINUTE,
            read_back: ReadBack::All,
            dry_run: false,
        };
        let fixture = Self { archive: ArchiveFixture::new(), cluster, settings };
        fixture.keeping(Retention { age: Some(HOUR), bytes: None })
    }

    /// The broker has offsets 0 to 49, from 1970. The archive has the first `segments` tens of them.
    async fn with_archived(segments: usize) -> Self {
        Self::with_archived_as(Layout::default(), segments).await
    }

    async fn with_archived_as(layout: Layout, segments: usize) -> Self {
        let log = tens(0..50, 0);
        let mut fixture = Self::new(&log);
        fixture.archive = fixture.archive.storing(layout);
        for batch in log.chunks(1).take(segments) {
            fixture.archive.add(batch).await;
        }
        fixture
    }

    fn keeping(mut self, local_retention: Retention) -> Self {
        self.settings.policies = Rules::always(Policy { local_retention, ..Policy::default() });
        self
    }

    fn maintainer_with(
        &self,
        faults: impl Fn(&Call) -> Fault + Send + Sync + 'static,
    ) -> ClusterMaintainer {
        let system = system(self.archive.began, rand::random());
        let archive =
            self.archive.bucket.open(self.archive.bucket.store(faults), system.clone(), 0);
        ClusterMaintainer::new(self.cluster.client(system), archive, self.settings.clone())
    }

    fn maintainer(&self) -> ClusterMaintainer {
        self.maintainer_with(|_| Fault::None)
    }

    async fn commit(&self, change: Change) {
        self.archive.commit(&orders(0), &[change]).await;
    }

    /// One record, dated this many minutes from now.
    fn dated(&self, offset: i64, minutes: i64) -> Batch {
        let time = self.archive.archive.system.now().0 + minutes * 60_000;
        header(offset..offset + 1).fill(&[record(offset, time, "value")]).unwrap()
    }

    async fn surveyed(&self) -> PartitionSurvey {
        self.maintainer().survey().await.unwrap().partitions.remove(0)
    }
}

#[tokio::test(start_paused = true)]
async fn a_survey_tells_what_waits_and_when_the_broker_would_delete_it() {
    let fixture = Fixture::new(&[]);
    fixture.cluster.state().configs.insert("retention.ms", "3600000");
    assert!(!fixture.surveyed().await.lacks_sidecar, "an empty partition needs none");
    let first = [fixture.dated(0, 0)];
    fixture.cluster.broker.log().append(&first);
    assert!(fixture.surveyed().await.lacks_sidecar);
    fixture.archive.add(&first).await;

    // A partition that was idle for a day is not overdue with its next record.
    advance(24 * HOUR).await;
    assert_eq!(fixture.surveyed().await.backlog.deletion_margin, None);
    fixture.cluster.broker.log().append(&[fixture.dated(1, 0), fixture.dated(2, 0)]);
    for (minutes, lacks_sidecar) in [(10, false), (20, true)] {
        advance(10 * MINUTE).await;
        let survey = fixture.surveyed().await;
        let backlog = &survey.backlog;
        assert_eq!(backlog.offsets, Offset(1)..Offset(3));
        assert_eq!(backlog.bytes, 2 * first[0].bytes.len() as u64);
        assert_eq!(backlog.waited, minutes * MINUTE);
        assert_eq!(backlog.deletion_margin, Some((60 - minutes) * MINUTE));
        assert_eq!(survey.lacks_sidecar, lacks_sidecar);
    }
    // Two records came in twenty minutes, and there is room for one more.
    let limit = (3 * first[0].bytes.len()).to_string().leak();
    fixture.cluster.state().configs.insert("retention.bytes", limit);
    assert_eq!(fixture.surveyed().await.backlog.deletion_margin, Some(10 * MINUTE));
}
