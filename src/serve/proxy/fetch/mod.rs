//! Fetch. The broker is always asked first. It checks ACLs before offsets, so its records, its
//! offsets or its OFFSET_OUT_OF_RANGE prove that this client may read the topic at this moment.

mod bypass;
mod candidates;
mod response;
mod session;
mod streaming;

use std::time::Duration;

use kafka_protocol::messages::{FetchRequest, FetchResponse};
use tokio::time::{Instant, sleep, sleep_until};

use self::bypass::{Bypasses, Fallback, PATIENCE, PROBE_VERSION};
use self::response::EditedFetchResponse;
use self::session::FetchSession;
pub use self::session::SessionMemory;
use self::streaming::StreamingFetchResponse;
use super::Proxy;
use super::addresses::AddressRewriter;
use super::live::{FetchedTopic, StreamablePartitions};
use super::upstream::Upstream;
use crate::base::Result;
use crate::protocol::{ClientConnection, Reply, Request};
use crate::serve::tiered::{
    FetchLimits, PartitionResult, RETRY_PAUSE, ReaderState, fetch_deadlines, isolation,
};

/// While the store is slow, live partitions are polled this often.
const LIVE_POLL: Duration = Duration::from_millis(25);
/// How long live records wait for archived ones. Enough for what is cached.
const LIVE_LINGER: Duration = Duration::from_millis(2);
/// A live reply above this is passed on while it arrives.
const WORTH_STREAMING: usize = 256 << 10;

/// What a connection remembers from one fetch to the next.
pub struct FetchState {
    reader: ReaderState,
    /// The subject of the client's certificate.
    user: Option<String>,
    /// Whether the last fetch needed the archive.
    reads_archive: bool,
    streamable: StreamablePartitions,
    session: FetchSession,
    bypasses: Bypasses,
    /// Whether the last fetch had a compacted partition whose next tombstones may be only in the
    /// archive. In a session, the broker would leave that partition out, and nothing would be served.
    needs_full_fetch: bool,
}

impl FetchState {
    pub fn new(client: &ClientConnection) -> Self {
        Self {
            reader: ReaderState::new(client.peer.ip()),
            user: client.certificate().map(|it| it.subject.to_string()),
            reads_archive: false,
            streamable: StreamablePartitions::default(),
            session: FetchSession::default(),
            bypasses: Bypasses::default(),
            needs_full_fetch: false,
        }
    }
}

/// Answers one Fetch request.
pub struct FetchHandler<'a> {
    pub proxy: &'a Proxy,
    pub upstream: &'a mut Upstream,
    pub state: &'a mut FetchState,
}

impl FetchHandler<'_> {
    /// Returns the reply, or `None` if it has already been streamed to the client.
    pub async fn fetch(
        &mut self,
        request: &Request,
        client: &mut ClientConnection,
    ) -> Result<Option<Reply>> {
        let mut fetch: FetchRequest = request.body()?;
        let addresses = AddressRewriter { proxy: self.proxy, local: client.local };
        if fetch.replica_id.0 != -1 || fetch.replica_state.replica_id.0 != -1 {
            let frame = self.upstream.broker.exchange(&request.frame).await?.into_bytes();
            let response = addresses.fetch(self.upstream.broker.parse(frame, request.version)?);
            let unedited = EditedFetchResponse::new(response, isolation(fetch.isolation_level));
            return unedited.into_reply(request).map(Some);
        }
        let FetchState {
            reader,
            user,
            reads_archive,
            streamable,
            session,
            bypasses,
            needs_full_fetch,
        } = self.state;
        let may_open = !std::mem::take(needs_full_fetch);
        if let Err(error) = session.begin_fetch(&mut fetch, &self.proxy.session_memory, may_open) {
            return request
                .reply(&FetchResponse::default().with_error_code(error.code()))
                .map(Some);
        }
        self.proxy.tiers.identify(reader, user.as_deref(), request.client_id());
        bypasses.add_probes(self.proxy, &mut fetch, &session.asked);
        let has_probes = bypasses.has_probes();
        let version = if has_probes { request.version.max(PROBE_VERSION) } else { request.version };
        // In a session it is the client that asks again, which costs little there.
        let may_ask_again = !session.is_in_use() && !has_probes;
        let may_stream = !*reads_archive
            && !has_probes
            && session.asked.iter().all(|(topic, index, _)| streamable.contains(topic, index));
        if !may_stream {
            // The reply is held in memory until the client has taken it.
            let share = i32::try_from(self.proxy.tiers.memory.reply_share()).unwrap_or(i32::MAX);
            fetch.max_bytes = fetch.max_bytes.min(share.max(WORTH_STREAMING as i32));
            fetch.min_bytes = fetch.min_bytes.min(fetch.max_bytes.max(1));
        }
        let (_, mut deadline) = fetch_deadlines(&fetch);
        if has_probes {
            deadline = deadline.min(Instant::now() + PATIENCE);
        }
        let mut edited = loop {
            self.upstream.broker.request(&fetch, version).await?;
            let len = self.upstream.broker.await_reply().await?;
            if may_stream && len > WORTH_STREAMING && !self.state.reads_archive {
                return self.stream(request, client, len).await.map(|()| None);
            }
            let frame = self.upstream.broker.read_reply(len).await?.into_bytes();
            let response = self.upstream.broker.parse(frame, version)?;
            let mut edited = EditedFetchResponse::new(response, isolation(fetch.isolation_level));
            let polled_at = Instant::now();
            self.answer_from_archive(&fetch, version, &mut edited, deadline).await?;
            self.state.reads_archive = edited.replaced > 0;
            if edited.replaced == 0 || edited.len() > 0 {
                break edited;
            } else if edited.has_retry_error() {
                sleep(RETRY_PAUSE).await;
            }
            if edited.has_error() || Instant::now() >= deadline {
                break edited;
            }
            sleep_until(deadline.min(polled_at + LIVE_POLL)).await;
            if !may_ask_again {
                break edited;
            }
            fetch.max_wait_ms = (deadline - Instant::now()).as_millis() as i32;
        };
        if self.state.needs_full_fetch {
            self.state.session.close();
        }
        edited.response.session_id = self.state.session.end_fetch(edited.response.session_id);
        edited.response = addresses.fetch(edited.response);
        edited.into_reply(request).map(Some)
    }

    /// Passes the broker's response of `len` bytes to the client while it arrives.
    async fn stream(
        &mut self,
        request: &Request,
        client: &mut ClientConnection,
        len: usize,
    ) -> Result<()> {
        let Self { proxy, upstream, state: FetchState { reader, streamable, session, .. } } = self;
        let archive_start = |topic: FetchedTopic, index| {
            let cached_archive = proxy.cached_archive(topic, index);
            streamable.set(topic, index, !cached_archive.needs_inspection(reader));
            cached_archive.start()
        };
        let stream = StreamingFetchResponse::new(
            &mut upstream.broker.connection,
            &mut client.connection,
            len,
            request.version,
        );
        let session_id = |id| session.end_fetch(id);
        self.state.reads_archive =
            stream.run(request.header.correlation_id, session_id, archive_start).await?;
        Ok(())
    }

    /// Answers from the archive the partitions that the broker cannot serve.
    async fn answer_from_archive(
        &mut self,
        fetch: &FetchRequest,
        version: i16,
        edited: &mut EditedFetchResponse,
        deadline: Instant,
    ) -> Result<()> {
        let (slots, wanted) = self.partitions_for_archive(version, edited).await?;
        let (began, was_throttled) = (Instant::now(), self.state.reader.is_throttled());
        if slots.is_empty() {
            self.state.bypasses.note_served(0, began, was_throttled);
            return Ok(());
        }
        let asked = &self.state.session.asked;
        let largest_limit = asked.iter().map(|(.., asked)| asked.max_bytes).max().unwrap_or(0);
        let live_bytes = edited.len_without(&slots);
        let limits = FetchLimits {
            isolation: edited.isolation,
            max_bytes: (fetch.max_bytes.max(0) as u64).saturating_sub(live_bytes),
            // An oversized batch is allowed even beside live records, or a busy live partition
            // would starve a large archived batch.
            may_exceed: !edited.exceeds(largest_limit.min(fetch.max_bytes).max(0) as u64, &slots),
            // Wait long for the store only if no live partition would be held up.
            deadline: match live_bytes {
                0 if edited.replaced + slots.len() >= asked.len() => deadline,
                0 => deadline.min(Instant::now() + LIVE_POLL),
                _ => Instant::now() + LIVE_LINGER,
            },
        };
        let tiers = &self.proxy.tiers;
        let answers =
            tiers.fetch(&mut self.state.reader, Some(self.upstream), &wanted, &limits).await?;
        let mut bypassed_bytes = 0;
        for ((at, wanted), mut answer) in slots.into_iter().zip(wanted).zip(answers) {
            match answer.outcome.as_mut().filter(|_| wanted.bypass.is_some()) {
                Some(outcome @ PartitionResult::Failed(_)) => {
                    self.state.bypasses.fall_back(&wanted.id, Fallback::Store);
                    *outcome = PartitionResult::Later;
                }
                outcome => bypassed_bytes += outcome.map_or(0, |outcome| outcome.len()),
            }
            if let Some(hot) = wanted.hot {
                let start = answer.manifest.map_or(hot.start, |manifest| manifest.start_offset);
                edited.set_offsets(at, hot, start);
            }
            if let Some(outcome) = answer.outcome {
                edited.set(at, outcome);
            }
        }
        self.state.bypasses.note_served(bypassed_bytes, began, was_throttled);
        Ok(())
    }
}
