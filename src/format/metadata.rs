//! The two kinds of record in a KRaft metadata log that tell a topic's `cleanup.policy`.

use bytes::{Buf, Bytes};

use super::Malformed;
use super::record::unsigned_varint;
use crate::base::TopicName;

const FRAME_VERSION: u64 = 1;
const TOPIC_RECORD: u64 = 2;
const CONFIG_RECORD: u64 = 4;
const TOPIC_RESOURCE: u8 = 2;

#[derive(Debug, PartialEq, Eq)]
pub enum MetadataRecord {
    /// The topic's configs come in later records.
    TopicCreated(TopicName),
    /// `compacts` is also false when the override is removed, so that the brokers' default applies.
    CleanupPolicy { topic: TopicName, compacts: bool },
}

impl MetadataRecord {
    /// `None` for any other kind of record, and for a version whose layout is unknown.
    pub fn parse(mut value: Bytes) -> Result<Option<Self>, Malformed> {
        let value = &mut value;
        match [unsigned_varint(value)?, unsigned_varint(value)?, unsigned_varint(value)?] {
            [FRAME_VERSION, TOPIC_RECORD, 0] => Ok(Some(Self::TopicCreated(topic_name(value)?))),
            [FRAME_VERSION, CONFIG_RECORD, 0] if value.try_get_u8()? == TOPIC_RESOURCE => {
                let topic = topic_name(value)?;
                if string(value)? != "cleanup.policy" {
                    return Ok(None);
                }
                let compacts = string(value)?.split(',').any(|word| word.trim() == "compact");
                Ok(Some(Self::CleanupPolicy { topic, compacts }))
            }
            _ => Ok(None),
        }
    }
}

/// Reads a compact string. Null reads as empty.
fn string(bytes: &mut Bytes) -> Result<String, Malformed> {
    let len = usize::try_from(unsigned_varint(bytes)?.saturating_sub(1)).unwrap_or(usize::MAX);
    if len > bytes.len() {
        return Err(Malformed::Truncated);
    }
    Ok(String::from_utf8_lossy(&bytes.split_to(len)).into_owned())
}

fn topic_name(bytes: &mut Bytes) -> Result<TopicName, Malformed> {
    string(bytes)?.parse().map_err(Malformed::invalid)
}
