//! Requests as they arrive and replies as they leave.

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsResponse, FetchResponse, RequestHeader, ResponseHeader,
};
use kafka_protocol::protocol::{self, Decodable, Encodable, HeaderVersion, StrBytes};

use super::{Peer, decode};
use crate::base::{Error, Lease, Result, unpredictable};
use crate::log::RecordBytes;

/// Converts to the protocol crate's string type.
pub fn text(value: impl ToString) -> StrBytes {
    StrBytes::from_string(value.to_string())
}

/// Fails unless a Kafka error code is zero.
pub fn check_code(error_code: i16) -> Result<()> {
    ResponseError::try_from_code(error_code).map_or(Ok(()), |error| Err(Error::unavailable(error)))
}

/// Lists of the APIs that a listener speaks, each with its lowest and highest version.
pub struct Versions(pub &'static [&'static [(ApiKey, i16, i16)]]);

impl Versions {
    fn all(&self) -> impl Iterator<Item = &(ApiKey, i16, i16)> {
        self.0.iter().copied().flatten()
    }

    /// The lowest and highest version of an API, if the listener speaks it.
    pub fn range(&self, key: i16) -> Option<(i16, i16)> {
        self.all().find(|(api, ..)| *api as i16 == key).map(|&(_, min, max)| (min, max))
    }

    pub fn check(&self, request: &Request) -> Result<()> {
        let Request { api, version, .. } = request;
        match self.range(*api as i16) {
            Some((min, max)) if (min..=max).contains(version) => Ok(()),
            _ => Err(Error::refused(format_args!("{api:?} version {version} is not offered here"))),
        }
    }

    pub fn advertised(&self) -> Vec<ApiVersion> {
        let entry = |&(api, min, max): &(ApiKey, i16, i16)| {
            ApiVersion::default()
                .with_api_key(api as i16)
                .with_min_version(min)
                .with_max_version(max)
        };
        self.all().map(entry).collect()
    }
}

/// A client's request. Its header is decoded, and its body is decoded on demand.
pub struct Request {
    pub api: ApiKey,
    pub version: i16,
    pub header: RequestHeader,
    /// Header and body, as they came.
    pub frame: Bytes,
    body: Bytes,
}

impl Request {
    pub fn parse(frame: Bytes) -> Result<Self> {
        let [k0, k1, v0, v1, ..] = frame[..] else {
            return Err(Error::damaged("a request is too short for a header"));
        };
        let key = i16::from_be_bytes([k0, k1]);
        let version = i16::from_be_bytes([v0, v1]);
        let api = ApiKey::try_from(key)
            .map_err(|()| Error::refused(format_args!("API key {key} is not offered here")))?;
        let mut body = frame.clone();
        let header = decode(&mut body, api.request_header_version(version), Peer::Client)?;
        Ok(Self { api, version, header, frame, body })
    }

    pub fn body<T: Decodable>(&self) -> Result<T> {
        decode(&mut self.body.clone(), self.version, Peer::Client)
    }

    /// Keeps only what a reply needs, which frees the frame.
    pub fn without_frame(self) -> Self {
        let header = RequestHeader::default().with_correlation_id(self.header.correlation_id);
        Self { header, frame: Bytes::new(), body: Bytes::new(), ..self }
    }

    pub fn client_id(&self) -> &str {
        self.header.client_id.as_deref().unwrap_or_default()
    }

    pub fn reply<T: Encodable + HeaderVersion>(&self, response: &T) -> Result<Reply> {
        Ok(Reply::of(self.encode(response, self.version)?))
    }

    fn encode<T: Encodable + HeaderVersion>(&self, response: &T, version: i16) -> Result<Bytes> {
        let header = ResponseHeader::default().with_correlation_id(self.header.correlation_id);
        encode(&header, T::header_version(version), response, version)
    }

    /// Encodes a fetch response without copying records. `records` has an entry for each
    /// partition, in order, which takes the place of whatever the response holds.
    pub fn fetch_reply(
        &self,
        mut response: FetchResponse,
        records: Vec<Vec<RecordBytes>>,
    ) -> Result<Reply> {
        // The protocol crate would copy the records. So it encodes a random token in their place,
        // which is then swapped for them.
        let token = Bytes::copy_from_slice(&unpredictable::<[u8; 16]>());
        let partitions = response.responses.iter_mut().flat_map(|topic| &mut topic.partitions);
        for (partition, runs) in partitions.zip(&records) {
            // Clients this old do not know the error, and would not retry it.
            if self.version <= 5 && partition.error_code == ResponseError::KafkaStorageError.code()
            {
                partition.error_code = ResponseError::NotLeaderOrFollower.code();
            }
            partition.records = Some(if runs.is_empty() { Bytes::new() } else { token.clone() });
        }
        let mut rest = self.encode(&response, self.version)?;
        let compact = self.version >= 12;
        let holds_memory =
            records.iter().flatten().any(|run| matches!(run, RecordBytes::Memory(_)));
        let mut pieces = Vec::new();
        for runs in records.into_iter().filter(|runs| !runs.is_empty()) {
            let at = rest.windows(token.len()).position(|window| window == token);
            let at = at.ok_or_else(|| Error::refused("a reply has no place for its records"))?;
            let length_field_len = if compact { 1 } else { 4 };
            let mut before = BytesMut::from(&rest[..at - length_field_len]);
            put_length(&mut before, runs.iter().map(RecordBytes::len).sum(), compact);
            pieces.extend(std::iter::once(before.freeze().into()).chain(runs));
            rest = rest.slice(at + token.len()..);
        }
        pieces.push(rest.into());
        Ok(Reply { pieces, holds_memory })
    }
}

/// Writes the length of a bytes field: a varint of `len + 1` if compact, or else four bytes.
fn put_length(out: &mut BytesMut, len: u64, compact: bool) {
    if !compact {
        return out.put_u32(len as u32);
    }
    let mut rest = len + 1;
    while rest > 0x7f {
        out.put_u8(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.put_u8(rest as u8);
}

fn encode(
    header: &impl Encodable,
    header_version: i16,
    body: &impl Encodable,
    version: i16,
) -> Result<Bytes> {
    let mut out = BytesMut::new();
    let encoded =
        header.encode(&mut out, header_version).and_then(|()| body.encode(&mut out, version));
    encoded.map_err(|cause| {
        Error::refused(format_args!("cannot encode a message: {cause}")).caused_by(cause)
    })?;
    Ok(out.freeze())
}

/// Encodes a request of Frostline's own, with the correlation id and client id of `template`.
pub fn encode_request<T: protocol::Request>(
    template: &RequestHeader,
    body: &T,
    version: i16,
) -> Result<Bytes> {
    let header = template.clone().with_request_api_key(T::KEY).with_request_api_version(version);
    encode(&header, T::header_version(version), body, version)
}

/// If `request` is an ApiVersions that is too new, the answer that makes a client try an older one.
pub fn unsupported_api_versions(request: &Request, versions: &Versions) -> Result<Option<Reply>> {
    if request.api != ApiKey::ApiVersions || versions.check(request).is_ok() {
        return Ok(None);
    }
    let mut own = versions.advertised();
    own.retain(|entry| entry.api_key == ApiKey::ApiVersions as i16);
    let error_code = ResponseError::UnsupportedVersion.code();
    let response = ApiVersionsResponse::default().with_error_code(error_code).with_api_keys(own);
    Ok(Some(Reply::of(request.encode(&response, 0)?)))
}

/// An encoded response, without the length that precedes it on the wire.
pub struct Reply {
    pub pieces: Vec<RecordBytes>,
    /// Whether any piece is leased from the memory for replies.
    pub holds_memory: bool,
}

impl Reply {
    pub fn of(frame: Bytes) -> Self {
        Self { pieces: vec![frame.into()], holds_memory: false }
    }

    /// Keeps `lease` until the reply is sent.
    pub fn holding(mut self, lease: Option<Lease>) -> Self {
        if let Some((lease, RecordBytes::Memory(last))) = lease.zip(self.pieces.last_mut()) {
            *last = lease.attach(last.clone());
            self.holds_memory = true;
        }
        self
    }
}
