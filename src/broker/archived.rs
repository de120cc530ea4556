//! Reads many archived partitions for one fetch, within its size limits, its time, the client's
//! quota and the server's memory. The proxy uses this too.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use kafka_protocol::ResponseError;
use metrics::{counter, histogram};
use serde::Deserialize;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::archive::{Freshness, PartitionId};
use crate::error::{Error, ErrorKind, Result};
use crate::format::Offset;
use crate::replay::{Catalog, Fetched, History, Isolation, Limit, Located, ReadAhead, Streams};
use crate::runtime::{Budget, Lease, Throttle, lock};

/// As a broker's `fetch.max.bytes`.
pub const MAX_FETCH_BYTES: u64 = 55 << 20;
/// How long records that are ready wait for other partitions' downloads.
const LINGER: Duration = Duration::from_millis(20);

/// A gap that has just shrunk is probably still being filled.
const FILL_PAUSE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnGap {
    #[default]
    Skip,
    Error,
}

#[derive(Clone, Debug, Default)]
pub struct ReadSettings {
    pub on_gap: OnGap,
    /// Bytes a second for each user, or for each client id at each address.
    pub quota: Option<u64>,
    pub read_ahead: u64,
}

pub struct Archived {
    pub catalog: Catalog,
    settings: ReadSettings,
    ahead: ReadAhead,
    pub(super) memory: Budget,
    /// The part of `memory` that may wait for the store. The rest is kept for live fetches.
    cold_share: Budget,
    quotas: moka::sync::Cache<String, Arc<Throttle>>,
}

/// One connection's place among the readers.
pub struct Reader {
    address: IpAddr,
    /// Which partition goes first. Only that one may exceed its limit, so they take turns.
    turn: usize,
    quota: Option<Arc<Throttle>>,
    streams: Streams,
}

pub struct Ask {
    pub history: History,
    pub offset: Offset,
    pub max_bytes: u64,
    /// A gap is passed only up to here, because the broker may have the rest of it.
    pub skip_limit: Offset,
    /// How long after a gap is listed a reader still waits for it to be filled.
    pub gap_wait: Duration,
}

pub struct Round {
    pub isolation: Isolation,
    pub max_bytes: u64,
    /// Whether the reply can still take one batch above the limits.
    pub may_exceed: bool,
    pub deadline: Instant,
}

pub enum Outcome {
    Fetched(Fetched),
    /// Not in this reply. Any download goes on for the next.
    Later,
    Failed(ResponseError),
}

impl Outcome {
    pub fn len(&self) -> u64 {
        if let Self::Fetched(fetched) = self { fetched.len() } else { 0 }
    }
}

/// What a client is told. Never OFFSET_OUT_OF_RANGE, which would make it reset and skip records.
pub fn failure(error: &Error) -> ResponseError {
    if matches!(error.kind(), ErrorKind::Damaged | ErrorKind::Unsupported) {
        counter!("frostline_read_errors_total", "kind" => "damage").increment(1);
        tracing::error!(%error, "cannot serve from the archive");
        ResponseError::CorruptMessage
    } else {
        counter!("frostline_read_errors_total", "kind" => "store").increment(1);
        tracing::warn!(%error, "cannot read the archive; the client will try again");
        ResponseError::KafkaStorageError
    }
}

impl Reader {
    pub fn new(address: IpAddr) -> Self {
        Self { address, turn: 0, quota: None, streams: Streams::default() }
    }
}

impl Archived {
    pub fn new(catalog: Catalog, settings: ReadSettings, memory: Budget) -> Self {
        let quotas = moka::sync::Cache::builder().max_capacity(100_000).build();
        Self {
            catalog,
            ahead: ReadAhead::new(settings.read_ahead),
            settings,
            cold_share: memory.part(memory.bytes() / 4 * 3),
            memory,
            quotas,
        }
    }

    pub async fn history(
        &self,
        id: &PartitionId,
        freshness: Freshness,
    ) -> Result<History, ResponseError> {
        self.catalog.history(id, freshness).await.map_err(|error| failure(&error))
    }

    /// Chooses the quota that the connection's next reads count against.
    pub fn identify(&self, reader: &mut Reader, user: Option<&str>, client_id: &str) {
        reader.quota = self.settings.quota.map(|rate| {
            let key =
                user.map_or_else(|| format!("{} {client_id:.256}", reader.address), str::to_owned);
            self.quotas.get_with(key, || Arc::new(Throttle::new(rate)))
        });
    }

    /// An outcome for each ask, in order, and the memory that they hold.
    pub async fn read(
        &self,
        reader: &mut Reader,
        asks: &[Ask],
        round: &Round,
    ) -> (Vec<Outcome>, Vec<Lease>) {
        let mut outcomes: Vec<Outcome> = asks.iter().map(|_| Outcome::Later).collect();
        let (mut leases, mut deadline) = (Vec::new(), round.deadline);
        if let Some(free_at) = reader.quota.as_ref().map(|quota| quota.free_at())
            && free_at > Instant::now()
        {
            counter!("frostline_throttled_fetches_total").increment(1);
            sleep_until(free_at.min(deadline)).await;
            if free_at > deadline {
                return (outcomes, leases);
            }
        }
        let allowance = Mutex::new((round.max_bytes.min(MAX_FETCH_BYTES), round.may_exceed));
        let read =
            async |at: usize| (at, self.read_one(&asks[at], round.isolation, &allowance).await);
        // Sorted first, because a client that rotates its own list could cancel the turns.
        let mut order: Vec<usize> = (0..asks.len()).collect();
        order.sort_by_key(|&at| &asks[at].history.partition.id);
        order.rotate_left(reader.turn.checked_rem(asks.len()).unwrap_or(0));
        let started = Instant::now();
        let mut reads: FuturesUnordered<_> = order.into_iter().map(&read).collect();
        while let Ok(Some((at, result))) = timeout_at(deadline, reads.next()).await {
            outcomes[at] = match result {
                Ok((outcome, held)) => {
                    leases.extend(held);
                    outcome
                }
                Err(error) if error.kind() == ErrorKind::Conflict => {
                    self.catalog.forget(&asks[at].history.partition.id);
                    Outcome::Later
                }
                Err(error) => Outcome::Failed(failure(&error)),
            };
            if let Outcome::Fetched(fetched) = &outcomes[at]
                && fetched.len() > 0
            {
                let Ask { history, offset, .. } = &asks[at];
                self.ahead.follow(
                    &mut reader.streams,
                    history,
                    *offset..fetched.next_offset,
                    fetched.len(),
                );
                histogram!("frostline_fetch_seconds").record(started.elapsed());
                deadline = deadline.min(Instant::now() + LINGER);
            }
        }
        let bytes: u64 = outcomes.iter().map(Outcome::len).sum();
        // The turn passes only once it was used, or a slow store would be asked for ever more.
        reader.turn += usize::from(
            bytes > 0 || outcomes.iter().any(|outcome| matches!(outcome, Outcome::Failed(_))),
        );
        reader.quota.as_ref().map(|quota| quota.book(bytes));
        counter!("frostline_archive_served_bytes_total").increment(bytes);
        (outcomes, leases)
    }

    async fn read_one(
        &self,
        ask: &Ask,
        isolation: Isolation,
        allowance: &Mutex<(u64, bool)>,
    ) -> Result<(Outcome, Vec<Lease>)> {
        let (history, partition) = (&ask.history, &ask.history.partition.id);
        let room = ask.max_bytes.min(lock(allowance).0);
        let located = match history.locate(ask.offset, isolation, room).await? {
            Located::End => return Ok((Outcome::Fetched(Fetched::default()), Vec::new())),
            Located::Gap(gap) => {
                return Ok((
                    self.pass_gap(ask, gap.start..gap.end.min(ask.skip_limit)),
                    Vec::new(),
                ));
            }
            located => located,
        };
        let limit = {
            let (left, may_exceed) = &mut *lock(allowance);
            let limit =
                Limit { bytes: ask.max_bytes.min(*left), at_least_one: std::mem::take(may_exceed) };
            if !limit.at_least_one && (limit.bytes == 0 || located.starts_above(limit.bytes)) {
                return Ok((Outcome::Later, Vec::new()));
            }
            *left = left.saturating_sub(located.bytes());
            limit
        };
        let leases = vec![
            self.cold_share.lease(located.bytes()).await,
            self.memory.lease(located.bytes()).await,
        ];
        let fetched = history.read(&located, limit).await?;
        if fetched.withheld > 0 {
            counter!("frostline_withheld_records_total").increment(fetched.withheld);
            tracing::warn!(
                %partition, offset = ask.offset.0, records = fetched.withheld,
                "withheld records from read_committed because their transaction's outcome was lost",
            );
        }
        Ok((Outcome::Fetched(fetched), leases))
    }

    fn pass_gap(&self, ask: &Ask, gap: std::ops::Range<Offset>) -> Outcome {
        let (partition, now) = (&ask.history.partition.id, self.catalog.archive.ambient.now());
        let may_fill = ask.history.manifest.gap_at(gap.start).is_some_and(|gap| {
            now.since(gap.listed_at) < ask.gap_wait
                || gap.filled_at.is_some_and(|at| now.since(at) < FILL_PAUSE)
        });
        if may_fill {
            counter!("frostline_seam_waits_total").increment(1);
            return Outcome::Failed(ResponseError::KafkaStorageError);
        }
        let (first, last) = (gap.start.0, gap.end.0 - 1);
        counter!("frostline_gap_reads_total").increment(1);
        if self.settings.on_gap == OnGap::Error {
            tracing::error!(%partition, first, last, "refused a consumer at a gap, as serve.on_gap says");
            return Outcome::Failed(ResponseError::CorruptMessage);
        }
        tracing::warn!(%partition, first, last, "a consumer passed a gap in the archive");
        Outcome::Fetched(Fetched::skipping(gap))
    }
}
