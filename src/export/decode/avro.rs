//! Avro's binary encoding. `apache_avro` parses the schemas. Records are read here, because a
//! producer must not be able to exhaust the stack or the memory with a few bytes.

use std::collections::HashMap;

use apache_avro::schema::{
    DecimalSchema, InnerDecimalSchema, Name, RecordSchema, ResolvedSchema, Schema, UuidSchema,
};
use arrow_buffer::i256;
use serde_json::Value;

use super::column_type::{ColumnType, Field, MAX_DECIMAL_DIGITS, MAX_DEPTH};
use super::datum::{Datum, ValueCount, decimal_text};
use super::{MAX_NESTING, MAX_SCHEMA_FIELDS, take_varint};
use crate::export::DecodeError;

pub struct AvroSchema {
    root: Schema,
    named: HashMap<Name, Schema>,
}

fn take<'a>(bytes: &mut &'a [u8], len: usize) -> Result<&'a [u8], DecodeError> {
    bytes.split_off(..len).ok_or("it ends early".into())
}

fn take_array<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], DecodeError> {
    take(bytes, N).map(|taken| std::array::from_fn(|at| taken[at]))
}

fn take_sized<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8], DecodeError> {
    let len = usize::try_from(take_varint(bytes)?).map_err(|_| "a length is negative")?;
    take(bytes, len)
}

fn take_choice<'a, T>(bytes: &mut &[u8], choices: &'a [T]) -> Result<&'a T, DecodeError> {
    let nth = take_varint(bytes)?;
    let choice = usize::try_from(nth).ok().and_then(|nth| choices.get(nth));
    choice.ok_or_else(|| format!("an enum or union has no member {nth}").into())
}

/// Arrays and maps come in blocks. A negative count is followed by the block's length.
fn take_blocks<T>(
    bytes: &mut &[u8],
    mut take_item: impl FnMut(&mut &[u8]) -> Result<T, DecodeError>,
) -> Result<Vec<T>, DecodeError> {
    let mut items = Vec::new();
    loop {
        let count = take_varint(bytes)?;
        match count {
            0 => return Ok(items),
            ..0 => drop(take_varint(bytes)?),
            _ => {}
        }
        for _ in 0..count.unsigned_abs() {
            items.push(take_item(bytes)?);
        }
    }
}

fn text(bytes: &[u8]) -> Result<String, DecodeError> {
    str::from_utf8(bytes).map(str::to_owned).map_err(|_| "a string is not UTF-8".into())
}

fn fixed_len(schema: &Schema) -> Option<usize> {
    match schema {
        Schema::Fixed(fixed)
        | Schema::Duration(fixed)
        | Schema::Uuid(UuidSchema::Fixed(fixed))
        | Schema::Decimal(DecimalSchema { inner: InnerDecimalSchema::Fixed(fixed), .. }) => {
            Some(fixed.size)
        }
        _ => None,
    }
}

/// The type of a schema that holds no other. What Parquet's readers have no common type for keeps
/// its underlying number or bytes.
fn simple_type(schema: &Schema) -> ColumnType {
    match schema {
        Schema::Null => ColumnType::Null,
        Schema::Boolean => ColumnType::Bool,
        Schema::Int | Schema::TimeMillis => ColumnType::Int,
        Schema::Long
        | Schema::TimeMicros
        | Schema::TimestampNanos
        | Schema::LocalTimestampNanos => ColumnType::Long,
        Schema::Float => ColumnType::Float,
        Schema::Double => ColumnType::Double,
        Schema::String | Schema::Enum(_) | Schema::Uuid(UuidSchema::String) => ColumnType::Text,
        Schema::Date => ColumnType::Date,
        Schema::TimestampMillis | Schema::TimestampMicros => ColumnType::Timestamp(true),
        Schema::LocalTimestampMillis | Schema::LocalTimestampMicros => ColumnType::Timestamp(false),
        &Schema::Decimal(DecimalSchema { precision, scale, .. })
            if (scale..=MAX_DECIMAL_DIGITS.into()).contains(&precision.get()) =>
        {
            ColumnType::Decimal((precision.get() - scale) as u8, scale as u8)
        }
        Schema::Decimal(_) => ColumnType::Text,
        _ => ColumnType::Bytes,
    }
}

/// The value of a schema that is encoded as a number.
fn from_number(schema: &Schema, number: i64) -> Result<Datum, DecodeError> {
    let is_millis = matches!(schema, Schema::TimestampMillis | Schema::LocalTimestampMillis);
    let datum = match simple_type(schema) {
        ColumnType::Int => i32::try_from(number).ok().map(|it| Datum::Integer(it.into())),
        ColumnType::Date => i32::try_from(number).ok().map(Datum::Date),
        ColumnType::Timestamp(is_utc) => (number.checked_mul(if is_millis { 1000 } else { 1 }))
            .map(|micros| Datum::Timestamp(micros, is_utc)),
        _ => Some(Datum::Integer(number)),
    };
    datum.ok_or_else(|| format!("{number} is out of its type's range").into())
}

/// The value of a schema that is encoded as bytes.
fn from_bytes(schema: &Schema, bytes: &[u8]) -> Result<Datum, DecodeError> {
    match (schema, simple_type(schema)) {
        (Schema::Decimal(DecimalSchema { scale, .. }), column_type) => {
            let sign = if bytes.first() >= Some(&0x80) { i256::MINUS_ONE } else { i256::ZERO };
            let push = |digits: i256, &byte: &u8| {
                Some(digits.checked_mul(256.into())? | i256::from_i128(byte.into()))
            };
            let both = bytes.iter().try_fold(sign, push).zip(u8::try_from(*scale).ok());
            let (digits, scale) = both.ok_or("a decimal is too long")?;
            Ok(match digits.to_i128().filter(|_| column_type != ColumnType::Text) {
                Some(digits) => Datum::Decimal(digits, scale),
                None => Datum::Text(decimal_text(digits, scale)),
            })
        }
        (_, ColumnType::Text) => text(bytes).map(Datum::Text),
        _ => Ok(Datum::Bytes(bytes.to_vec())),
    }
}

impl AvroSchema {
    /// `references` are the schemas whose names it uses, each after those that it uses itself.
    pub fn parse(text: &str, references: &[(String, String)]) -> Result<Self, String> {
        serde_json::from_str::<Value>(text).map_err(|cause| format!("it is not JSON: {cause}"))?;
        let describe = |cause: apache_avro::Error| cause.to_string();
        let (root, referenced) =
            Schema::parse_str_with_list(text, references.iter().map(|it| &it.1))
                .map_err(describe)?;
        let all = referenced.iter().chain([&root]).collect();
        let resolved = ResolvedSchema::new_with_schemata(all).map_err(describe)?;
        let named =
            resolved.get_names().iter().map(|(name, &it)| (name.clone(), it.clone())).collect();
        Ok(Self { root, named })
    }

    fn resolve<'a>(&'a self, schema: &'a Schema) -> &'a Schema {
        match schema {
            Schema::Ref { name } => self.named.get(name).unwrap_or(schema),
            _ => schema,
        }
    }

    pub fn decode(&self, mut bytes: &[u8]) -> Result<Datum, DecodeError> {
        let datum = self.take(&self.root, &mut bytes, 0, &mut ValueCount::default())?;
        if bytes.is_empty() { Ok(datum) } else { Err("bytes follow its last field".into()) }
    }

    fn take(
        &self,
        schema: &Schema,
        bytes: &mut &[u8],
        depth: usize,
        count: &mut ValueCount,
    ) -> Result<Datum, DecodeError> {
        if depth > MAX_NESTING {
            return Err(format!("it is nested more than {MAX_NESTING} deep").into());
        }
        count.add(1)?;
        let mut take_inner = |schema, bytes: &mut &[u8]| self.take(schema, bytes, depth + 1, count);
        let schema = self.resolve(schema);
        match schema {
            Schema::Union(union) => take_inner(take_choice(bytes, union.variants())?, bytes),
            Schema::Enum(it) => count.copy_name(take_choice(bytes, &it.symbols)?).map(Datum::Text),
            Schema::Array(it) => {
                take_blocks(bytes, |bytes| take_inner(&it.items, bytes)).map(Datum::List)
            }
            Schema::Map(it) => {
                let take_entry = |bytes: &mut &[u8]| {
                    Ok((text(take_sized(bytes)?)?, take_inner(&it.types, bytes)?))
                };
                take_blocks(bytes, take_entry).map(Datum::Map)
            }
            Schema::Record(record) => (record.fields.iter())
                .map(|field| {
                    let value = self.take(&field.schema, bytes, depth + 1, count);
                    let value = value.map_err(|error| error.in_field(&field.name))?;
                    Ok((count.copy_name(&field.name)?, value))
                })
                .collect::<Result<_, _>>()
                .map(Datum::Struct),
            Schema::Ref { name } => Err(format!("its schema does not define {name}").into()),
            _ => match (simple_type(schema), fixed_len(schema)) {
                (_, Some(len)) => from_bytes(schema, take(bytes, len)?),
                (ColumnType::Null, _) => Ok(Datum::Null),
                (ColumnType::Bool, _) => match take_array(bytes)? {
                    [byte @ (0 | 1)] => Ok(Datum::Bool(byte == 1)),
                    _ => Err("a boolean is neither 0 nor 1".into()),
                },
                (ColumnType::Float, _) => Ok(Datum::Float(f32::from_le_bytes(take_array(bytes)?))),
                (ColumnType::Double, _) => {
                    Ok(Datum::Double(f64::from_le_bytes(take_array(bytes)?)))
                }
                (ColumnType::Text | ColumnType::Bytes | ColumnType::Decimal(..), _) => {
                    from_bytes(schema, take_sized(bytes)?)
                }
                _ => from_number(schema, take_varint(bytes)?),
            },
        }
    }

    pub fn column_type(&self) -> ColumnType {
        self.type_of(&self.root, &[], &mut 0)
    }

    /// `outer` has the schemas that this one is nested in.
    fn type_of(&self, schema: &Schema, outer: &[&Schema], visited: &mut usize) -> ColumnType {
        let schema = self.resolve(schema);
        let is_recursive =
            schema.name().is_some() && outer.iter().any(|it| it.name() == schema.name());
        let is_too_much = is_recursive || outer.len() >= MAX_DEPTH || *visited > MAX_SCHEMA_FIELDS;
        *visited += 1;
        let path = [outer, &[schema]].concat();
        match schema {
            Schema::Union(_) | Schema::Array(_) | Schema::Map(_) | Schema::Record(_)
                if is_too_much =>
            {
                ColumnType::Text
            }
            Schema::Union(union) => (union.variants().iter())
                .map(|variant| self.type_of(variant, outer, visited))
                .fold(ColumnType::Null, ColumnType::widened),
            Schema::Array(it) => ColumnType::List(self.type_of(&it.items, &path, visited).into()),
            Schema::Map(it) => ColumnType::Map(self.type_of(&it.types, &path, visited).into()),
            Schema::Record(RecordSchema { name, fields, .. }) => {
                let fields = fields.iter().map(|field| {
                    let column_type = self.type_of(&field.schema, &path, visited);
                    let default =
                        field.default.as_ref().and_then(|it| self.default(&field.schema, it));
                    (
                        field.name.clone(),
                        Field { default: default.unwrap_or_default(), ..column_type.into() },
                    )
                });
                ColumnType::of_fields(name.to_string(), fields.collect())
            }
            _ => simple_type(schema),
        }
    }

    /// A field's default, which the schema gives as JSON.
    fn default(&self, schema: &Schema, json: &Value) -> Option<Datum> {
        let schema = self.resolve(schema);
        let or_null = |schema, json| self.default(schema, json).unwrap_or_default();
        match (schema, simple_type(schema), json) {
            (Schema::Union(it), ..) => it.variants().iter().find_map(|it| self.default(it, json)),
            (Schema::Array(it), _, Value::Array(items)) => {
                Some(Datum::List(items.iter().map(|item| or_null(&it.items, item)).collect()))
            }
            (Schema::Map(it), _, Value::Object(entries)) => Some(Datum::Map(
                entries
                    .iter()
                    .map(|(key, value)| (key.clone(), or_null(&it.types, value)))
                    .collect(),
            )),
            (Schema::Record(it), _, Value::Object(values)) => Some(Datum::Struct(
                (it.fields.iter())
                    .filter_map(|it| {
                        Some((it.name.clone(), or_null(&it.schema, values.get(&it.name)?)))
                    })
                    .collect(),
            )),
            (Schema::Array(_) | Schema::Map(_) | Schema::Record(_), ..) => None,
            (_, ColumnType::Bool, Value::Bool(it)) => Some(Datum::Bool(*it)),
            (_, ColumnType::Float, _) => {
                json.as_f64().map(|it| it as f32).filter(|it| it.is_finite()).map(Datum::Float)
            }
            (_, ColumnType::Double, _) => json.as_f64().map(Datum::Double),
            (_, ColumnType::Text, Value::String(text)) if !matches!(schema, Schema::Decimal(_)) => {
                Some(Datum::Text(text.clone()))
            }
            // Each character stands for one byte.
            (
                _,
                ColumnType::Bytes | ColumnType::Decimal(..) | ColumnType::Text,
                Value::String(text),
            ) => from_bytes(schema, &Vec::from_iter(text.chars().map(|it| it as u8))).ok(),
            (
                _,
                ColumnType::Int | ColumnType::Long | ColumnType::Date | ColumnType::Timestamp(_),
                _,
            ) => from_number(schema, json.as_i64()?).ok(),
            _ => None,
        }
    }
}
