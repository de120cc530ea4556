//! The requests of consumer groups: FindCoordinator, and what the other requests share.
//!
//! These modules decode requests and encode responses. The groups' state is in `serve/groups/`.

mod admin;
mod classic;
mod consumer;
mod offsets;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use tokio::time::Instant;

use super::StandaloneSession;
use super::metadata::NODE;
use crate::base::Result;
use crate::log::RecordBytes;
use crate::protocol::{Reply, Request, text};
use crate::serve::groups::{ClassicGroup, Group, QuotaCheck, ReplyReservation, Requester};

/// The bytes that one group or partition takes in a response, beside its strings.
const ENTRY_BYTES: usize = 192;

/// Attaches the reservation to the reply, so that the memory stays reserved until it is sent.
fn with_reservation(mut reply: Reply, reservation: ReplyReservation) -> Reply {
    if let (Some(lease), Some(RecordBytes::Memory(bytes))) =
        (reservation.lease, reply.pieces.last_mut())
    {
        *bytes = lease.attach(std::mem::take(bytes));
    }
    reply
}

/// Logs a failed write of offsets, and turns it into an error that clients retry.
fn or_coordinator_error(result: Result<()>) -> Result<(), ResponseError> {
    result.map_err(|error| {
        tracing::error!(%error, "cannot store a group's offsets");
        ResponseError::CoordinatorNotAvailable
    })
}

impl StandaloneSession<'_> {
    fn user_name(&self) -> Option<String> {
        self.access.user().map(|user| user.name.clone())
    }

    fn requester(&self, request: &Request) -> Requester {
        let user = self.access.user().map(|user| user.name.as_str());
        Requester::new(user, self.peer.ip(), request.client_id())
    }

    /// Runs `work` on a group, unless it is another user's.
    fn with_group<T>(
        &self,
        requester: Requester,
        id: &str,
        work: impl FnOnce(&mut Group, QuotaCheck, Instant) -> Result<T, ResponseError>,
    ) -> Result<T, ResponseError> {
        self.server.groups.with_group(id, requester, |group, fits, now| {
            match group.is_open_to(self.user_name().as_deref()) {
                true => work(group, fits, now),
                false => Err(ResponseError::GroupAuthorizationFailed),
            }
        })
    }

    /// Like `with_group`, for a request of the classic protocol.
    fn with_classic_group<T>(
        &self,
        requester: Requester,
        id: &str,
        work: impl FnOnce(&mut ClassicGroup, QuotaCheck, Instant) -> Result<T, ResponseError>,
    ) -> Result<T, ResponseError> {
        self.with_group(requester, id, |group, fits, now| match group.has_consumer_protocol() {
            true => Err(ResponseError::InconsistentGroupProtocol),
            false => work(&mut group.classic, fits, now),
        })
    }

    pub fn find_coordinator(&self, request: &Request) -> Result<Reply> {
        let asked: FindCoordinatorRequest = request.body()?;
        let address = self.address();
        let response = FindCoordinatorResponse::default();
        request.reply(&match asked.key_type {
            0 => response
                .with_node_id(NODE)
                .with_host(text(address.host))
                .with_port(address.port.into()),
            // Clients retry most errors here for a minute, and give up at once on this one.
            _ => response.with_error_code(ResponseError::InvalidRequest.code()).with_error_message(
                Some(text(
                    "Frostline's own listeners have no transactions; remove transactional.id",
                )),
            ),
        })
    }
}
