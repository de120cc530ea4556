//! Turns a key's or value's bytes into typed data.

mod avro;
mod column_type;
mod datum;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod json;
mod protobuf;
mod registry;
mod schemas;
mod seen_types;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use prost_reflect::MessageDescriptor;
use serde::Serialize;

pub use self::column_type::{ColumnType, MAX_COLUMNS, Origin};
pub use self::datum::{Datum, ValueCount};
pub use self::registry::Registry;
pub use self::schemas::SchemaFile;
use self::schemas::{Schema, Schemas};
pub use self::seen_types::SeenTypes;
use super::DecodeError;
use crate::base::{Error, Result, number};

const MAX_SCHEMA_LEN: usize = 4 << 20;
/// A schema that uses its named types many times can expand to far more fields than its text has.
const MAX_SCHEMA_FIELDS: usize = 20_000;
/// Of a record or a schema's text. It keeps recursion within a thread's stack.
const MAX_NESTING: usize = 100;
/// A parsed value can take a hundred times the memory of its bytes.
const MAX_PARSED_LEN: usize = 8 << 20;

number! {
    /// A schema's number in its registry.
    SchemaId(u32)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Format {
    Text,
    Json,
    Avro,
    Protobuf,
}

impl fmt::Display for Format {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, out)
    }
}

impl DecodeError {
    fn in_field(self, name: &str) -> Self {
        match self {
            Self::Record(reason) => Self::Record(format!("{name:.100}: {reason}")),
            other => other,
        }
    }
}

/// A zigzag varint, as in Avro and in Confluent's framing.
fn take_varint(bytes: &mut &[u8]) -> Result<i64, DecodeError> {
    let zigzag = prost_reflect::prost::encoding::decode_varint(bytes);
    let zigzag = zigzag.map_err(|_| "a number is cut short or too long")?;
    Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

/// Confluent's framing is a zero byte and the schema's id. No JSON or Protobuf begins with a zero.
fn split_framing(bytes: &[u8]) -> Option<(SchemaId, &[u8])> {
    let (id, body) = bytes.strip_prefix(&[0])?.split_first_chunk()?;
    Some((SchemaId(u32::from_be_bytes(*id)), body))
}

/// Decodes either the keys or the values of an export. Its methods may block.
pub struct Decoder {
    pub(super) format: Format,
    schemas: Schemas,
    /// The Protobuf message that the user has named. Records then need no framing.
    message: Option<MessageDescriptor>,
}

/// The types that some records have.
#[derive(Default)]
pub(super) struct TypeSurvey {
    json: SeenTypes,
    /// By schema and message, so that the result does not depend on the order of the records.
    schemas: BTreeMap<(SchemaId, Vec<usize>), ColumnType>,
}

impl TypeSurvey {
    pub fn merge(&mut self, other: Self) {
        self.json.merge(other.json);
        self.schemas.extend(other.schemas);
    }

    pub fn add_to(self, seen: &mut SeenTypes) {
        seen.merge(self.json);
        self.schemas.into_values().for_each(|column_type| seen.add(column_type));
    }
}

impl Decoder {
    /// Does blocking file I/O.
    pub fn new(
        format: Format,
        files: &[SchemaFile],
        message: Option<&str>,
        registry: Option<Registry>,
    ) -> Result<Self> {
        let schemas = Schemas::load(format, files, registry)?;
        let find = |name| match schemas.for_any_id.as_deref() {
            Some(Schema::Protobuf(schema)) => schema.message_named(name).ok_or_else(|| {
                Error::usage(format_args!("the schema file has no message {name:?}"))
            }),
            _ => Err(Error::usage("a message name needs a Protobuf schema file without an id")),
        };
        Ok(Self { format, message: message.map(find).transpose()?, schemas })
    }

    /// Differs between decoders that may decode the same bytes differently.
    pub(super) fn identity(&self) -> impl Serialize {
        (self.format, self.schemas.identity(), self.message.as_ref().map(|it| it.full_name()))
    }

    /// The ids that the registry was asked for, and had no usable schema for.
    pub(super) fn missing_schemas(&self) -> BTreeSet<SchemaId> {
        self.schemas.missing()
    }

    pub(super) fn look_up(&self, ids: &BTreeSet<SchemaId>) -> Result<()> {
        ids.iter().try_for_each(|&id| match self.schemas.get(id) {
            Err(DecodeError::Export(error)) => Err(error),
            _ => Ok(()),
        })
    }

    pub(super) fn decode(&self, bytes: &[u8]) -> Result<Datum, DecodeError> {
        self.decode_and_survey(bytes, None)
    }

    /// The column's type, if that is known without looking at the records.
    pub(super) fn fixed_type(&self) -> Option<TypeSurvey> {
        let column_type = match (&self.message, self.format) {
            (Some(message), _) => protobuf::column_type(message.clone()),
            (None, Format::Text) => ColumnType::Text,
            _ => return None,
        };
        Some(TypeSurvey {
            schemas: [(Default::default(), column_type)].into(),
            ..Default::default()
        })
    }

    /// Bytes that do not decode add nothing.
    pub(super) fn survey(
        &self,
        bytes: &[u8],
        origin: Origin,
        survey: &mut TypeSurvey,
    ) -> Result<()> {
        match self.decode_and_survey(bytes, Some((origin, survey))) {
            Err(DecodeError::Export(error)) => Err(error),
            _ => Ok(()),
        }
    }

    fn decode_and_survey(
        &self,
        bytes: &[u8],
        survey: Option<(Origin, &mut TypeSurvey)>,
    ) -> Result<Datum, DecodeError> {
        if self.format == Format::Text {
            return Ok(Datum::Text(
                str::from_utf8(bytes).map_err(|_| "it is not UTF-8")?.to_owned(),
            ));
        }
        if bytes.len() > MAX_PARSED_LEN {
            return Err(format!("it is longer than {} MiB", MAX_PARSED_LEN >> 20).into());
        }
        if self.format == Format::Json {
            let datum = json::decode(bytes)?;
            if let Some((origin, survey)) = survey {
                survey.json.add_json(&datum, origin);
            }
            return Ok(datum);
        }
        let Some((id, mut body)) = split_framing(bytes) else {
            let message =
                self.message.clone().ok_or("it does not begin with Confluent's framing")?;
            return protobuf::decode(message, bytes);
        };
        let note = |indexes, column_type: &dyn Fn() -> ColumnType| {
            if let Some((_, survey)) = survey {
                survey.schemas.entry((id, indexes)).or_insert_with(column_type);
            }
        };
        let schema = self.schemas.get(id)?;
        match &*schema {
            Schema::Avro(avro) => {
                let datum = avro.decode(body)?;
                self.schemas.check_is_only_version(&schema, id).map_err(DecodeError::Export)?;
                note(Vec::new(), &|| avro.column_type());
                Ok(datum)
            }
            Schema::Protobuf(file) => {
                let indexes = protobuf::take_message_indexes(&mut body)?;
                let message = self.message.clone().map_or_else(|| file.message_at(&indexes), Ok)?;
                let datum = protobuf::decode(message.clone(), body)?;
                note(indexes, &|| protobuf::column_type(message.clone()));
                Ok(datum)
            }
        }
    }

    /// Writes nothing if it fails.
    pub(super) fn write_json(&self, bytes: &[u8], out: &mut Vec<u8>) -> Result<(), DecodeError> {
        match self.format {
            Format::Json => json::copy(bytes, out),
            _ => self.decode(bytes).map(|datum| datum.write_json(out)),
        }
    }
}

#[cfg(test)]
mod tests;
