//! Protobuf messages, by a schema in `.proto` text.

use std::path::Path;

use base64::Engine;
use prost_reflect::prost::Message;
use prost_reflect::prost_types::FileDescriptorProto;
use prost_reflect::{
    DynamicMessage, FieldDescriptor, FileDescriptor, Kind, MapKey, MessageDescriptor,
    ReflectMessage, Value,
};
use protox::file::{
    ChainFileResolver, File, FileResolver, GoogleFileResolver, IncludeFileResolver,
};

use super::column_type::{ColumnType, Field, MAX_DEPTH};
use super::datum::{Datum, ValueCount};
use super::{MAX_NESTING, MAX_SCHEMA_FIELDS, take_varint};
use crate::export::DecodeError;

const ROOT_FILE: &str = "the-schema.proto";
const TIMESTAMP: &str = "google.protobuf.Timestamp";

pub struct ProtobufSchema(FileDescriptor);

/// Files by name and text.
struct Sources(Vec<(String, String)>);

impl FileResolver for Sources {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        let (_, text) = (self.0.iter().find(|it| it.0 == name))
            .ok_or_else(|| protox::Error::file_not_found(name))?;
        // Confluent's clients register a descriptor in base64, and not every registry turns that into
        // text.
        if let Ok(bytes) = base64::engine::general_purpose::STANDARD.decode(text) {
            let file = FileDescriptorProto::decode(&bytes[..]).map_err(protox::Error::new)?;
            let name = Some(name.to_owned());
            return Ok(File::from_file_descriptor_proto(FileDescriptorProto { name, ..file }));
        }
        // The parser recurses without a limit.
        let depths = text.bytes().scan(0_usize, |depth, byte| {
            *depth = (*depth + usize::from(byte == b'{')).saturating_sub(usize::from(byte == b'}'));
            Some(*depth)
        });
        if depths.max() > Some(MAX_NESTING) {
            return Err(protox::Error::new(format!("it is nested more than {MAX_NESTING} deep")));
        }
        File::from_source(name, text)
    }
}

impl ProtobufSchema {
    /// Imports come from `references`, from Google's well-known types, and from `dir` and the
    /// directories above it, since an import's path starts at the root of its tree.
    pub fn parse(
        text: &str,
        references: &[(String, String)],
        dir: Option<&Path>,
    ) -> Result<Self, String> {
        let mut files = ChainFileResolver::new();
        files.add(GoogleFileResolver::new());
        files.add(Sources([&[(ROOT_FILE.to_owned(), text.to_owned())], references].concat()));
        for root in dir.into_iter().flat_map(Path::ancestors) {
            files.add(IncludeFileResolver::new(root.to_owned()));
        }
        let mut compiler = protox::Compiler::with_file_resolver(files);
        // Only its debug form has the line and column.
        let describe = |cause| format!("{cause:?}").replace(&format!("{ROOT_FILE}:"), "");
        let pool = compiler.open_file(ROOT_FILE).map_err(describe)?.descriptor_pool();
        let file = pool.get_file_by_name(ROOT_FILE).filter(|file| file.messages().len() > 0);
        file.map(Self).ok_or("it defines no message".to_owned())
    }

    /// The name may leave out the package.
    pub fn message_named(&self, name: &str) -> Option<MessageDescriptor> {
        let find = |name: &str| self.0.parent_pool().get_message_by_name(name);
        find(name).or_else(|| find(&format!("{}.{name}", self.0.package_name())))
    }

    pub fn message_at(&self, indexes: &[usize]) -> Result<MessageDescriptor, DecodeError> {
        let outermost = self.0.messages().nth(indexes.first().copied().unwrap_or(0));
        let nested = |it: MessageDescriptor, &nth: &usize| it.child_messages().nth(nth);
        let found =
            outermost.and_then(|outermost| indexes.iter().skip(1).try_fold(outermost, nested));
        found.ok_or_else(|| format!("its schema has no message at {indexes:?}").into())
    }
}

/// Confluent's framing names the message by its position in the file, and then in each message that
/// it is nested in. An empty list means the file's first message.
pub fn take_message_indexes(bytes: &mut &[u8]) -> Result<Vec<usize>, DecodeError> {
    let mut take =
        || usize::try_from(take_varint(bytes)?).map_err(|_| "an index is negative".into());
    match take()? {
        count @ ..=MAX_NESTING => (0..count).map(|_| take()).collect(),
        _ => Err("it has too many message indexes".into()),
    }
}

pub fn decode(message: MessageDescriptor, bytes: &[u8]) -> Result<Datum, DecodeError> {
    let message = DynamicMessage::decode(message, bytes).map_err(|cause| cause.to_string())?;
    from_message(&message, &mut ValueCount::default())
}

fn from_message(message: &DynamicMessage, count: &mut ValueCount) -> Result<Datum, DecodeError> {
    let descriptor = message.descriptor();
    if descriptor.full_name() == TIMESTAMP {
        let part = |number| message.get_field_by_number(number);
        let seconds = part(1).and_then(|it| it.as_i64()).unwrap_or(0);
        let nanos = part(2).and_then(|it| it.as_i32()).unwrap_or(0);
        let micros = i64::try_from(i128::from(seconds) * 1_000_000 + i128::from(nanos / 1000));
        return Ok(Datum::Timestamp(micros.map_err(|_| "a timestamp is out of range")?, true));
    }
    let fields = descriptor.fields().map(|field| {
        count.add(1)?;
        let value = match field.supports_presence() && !message.has_field(&field) {
            true => Datum::Null,
            false => from_value(&message.get_field(&field), &field.kind(), count)?,
        };
        Ok((count.copy_name(field.name())?, value))
    });
    fields.collect::<Result<_, _>>().map(Datum::Struct)
}

fn map_value_kind(kind: &Kind) -> Kind {
    kind.as_message().map_or(Kind::String, |entry| entry.map_entry_value_field().kind())
}

fn from_value(value: &Value, kind: &Kind, count: &mut ValueCount) -> Result<Datum, DecodeError> {
    count.add(1)?;
    Ok(match value {
        Value::Bool(it) => Datum::Bool(*it),
        Value::I32(it) => Datum::Integer((*it).into()),
        Value::U32(it) => Datum::Integer((*it).into()),
        Value::I64(it) => Datum::Integer(*it),
        Value::U64(it) => Datum::Decimal((*it).into(), 0),
        Value::F32(it) => Datum::Float(*it),
        Value::F64(it) => Datum::Double(*it),
        Value::String(it) => Datum::Text(it.clone()),
        Value::Bytes(it) => Datum::Bytes(it.to_vec()),
        Value::EnumNumber(number) => {
            let known = kind.as_enum().and_then(|it| it.get_value(*number));
            Datum::Text(known.map_or(Ok(number.to_string()), |it| count.copy_name(it.name()))?)
        }
        Value::Message(message) => from_message(message, count)?,
        Value::List(items) => Datum::List(
            items.iter().map(|it| from_value(it, kind, count)).collect::<Result<_, _>>()?,
        ),
        Value::Map(entries) => {
            let kind = map_value_kind(kind);
            let mut entries: Vec<(&MapKey, _)> = entries.iter().collect();
            entries.sort_by_key(|(key, _)| *key);
            let convert = |(key, value): (&MapKey, _)| {
                let key = from_value(&key.clone().into(), &kind, count)?.into_text();
                Ok((key, from_value(value, &kind, count)?))
            };
            Datum::Map(entries.into_iter().map(convert).collect::<Result<_, DecodeError>>()?)
        }
    })
}

pub fn column_type(message: MessageDescriptor) -> ColumnType {
    type_of(Kind::Message(message), &[], &mut 0)
}

/// `outer` has the messages that this value is nested in.
fn type_of(kind: Kind, outer: &[Kind], visited: &mut usize) -> ColumnType {
    *visited += 1;
    // Each message may add a list too.
    let is_too_much = outer.len() >= MAX_DEPTH / 2 || *visited > MAX_SCHEMA_FIELDS;
    match &kind {
        Kind::Bool => ColumnType::Bool,
        Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => ColumnType::Int,
        Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 | Kind::Uint32 | Kind::Fixed32 => {
            ColumnType::Long
        }
        Kind::Uint64 | Kind::Fixed64 => ColumnType::UNSIGNED_LONG,
        Kind::Float => ColumnType::Float,
        Kind::Double => ColumnType::Double,
        Kind::Bytes => ColumnType::Bytes,
        Kind::String | Kind::Enum(_) => ColumnType::Text,
        Kind::Message(message) if message.full_name() == TIMESTAMP => ColumnType::Timestamp(true),
        Kind::Message(_) if is_too_much || outer.contains(&kind) => ColumnType::Text,
        Kind::Message(message) => {
            let path = [outer, std::slice::from_ref(&kind)].concat();
            let fields =
                message.fields().map(|it| (it.name().to_owned(), field_of(&it, &path, visited)));
            ColumnType::of_fields(message.full_name().to_owned(), fields.collect())
        }
    }
}

fn field_of(field: &FieldDescriptor, outer: &[Kind], visited: &mut usize) -> Field {
    let kind = field.kind();
    let column_type = match (field.is_map(), field.is_list()) {
        (true, _) => ColumnType::Map(type_of(map_value_kind(&kind), outer, visited).into()),
        (_, true) => ColumnType::List(type_of(kind.clone(), outer, visited).into()),
        _ => type_of(kind.clone(), outer, visited),
    };
    let default = (!field.supports_presence()).then(|| Value::default_value_for_field(field));
    let default = default.and_then(|it| from_value(&it, &kind, &mut ValueCount::default()).ok());
    Field { default: default.unwrap_or_default(), ..column_type.into() }
}
