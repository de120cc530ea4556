//! JSON, with or without Confluent's framing.

use std::fmt;

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::ser::Formatter;
use serde_json::value::RawValue;

use super::column_type::MAX_DEPTH;
use super::{Datum, split_framing};
use crate::export::DecodeError;
use crate::export::json_lines::TerminalSafe;

/// Beyond this, `serde_json` gives an integer as a double, which loses digits.
const INTEGER_LIMIT: f64 = i64::MAX as f64;

fn parse<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, DecodeError> {
    let body = split_framing(bytes).map_or(bytes, |(_, body)| body);
    let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    serde_json::from_slice(text).map_err(not_json)
}

fn not_json(cause: serde_json::Error) -> DecodeError {
    format!("it is not JSON: {cause}").into()
}

pub fn decode(bytes: &[u8]) -> Result<Datum, DecodeError> {
    match parse(bytes) {
        Ok(Json(datum)) => Ok(datum),
        Err(_) => decode_exactly(parse(bytes)?, 0).map_err(not_json),
    }
}

/// Parses each level by itself, which is slow. It keeps the text of what `Json` fails on: numbers
/// that are too large, and what is nested too deep.
fn decode_exactly(json: &RawValue, depth: usize) -> serde_json::Result<Datum> {
    let text = json.get();
    let inner = |json| decode_exactly(json, depth + 1);
    match text.as_bytes().first() {
        Some(b'[' | b'{') if depth >= MAX_DEPTH => Ok(Datum::Json(text.to_owned())),
        Some(b'[') => {
            let items: Vec<&RawValue> = serde_json::from_str(text)?;
            items.into_iter().map(inner).collect::<Result<_, _>>().map(Datum::List)
        }
        Some(b'{') => {
            let Fields::<&RawValue>(fields) = serde_json::from_str(text)?;
            let fields = fields.into_iter().map(|(name, json)| Ok((name, inner(json)?)));
            fields.collect::<Result<_, _>>().map(Datum::Struct)
        }
        Some(b'-' | b'0'..=b'9') => Ok(match (serde_json::from_str(text), text.parse::<f64>()) {
            (Ok(Json(datum)), _) => datum,
            (_, Ok(it)) if it.is_finite() && text.contains(['.', 'e', 'E']) => Datum::Double(it),
            _ => Datum::Json(text.to_owned()),
        }),
        _ => serde_json::from_str(text).map(|Json(datum)| datum),
    }
}

/// Copies the text onto one line, so that numbers keep all their digits.
pub fn copy(bytes: &[u8], out: &mut Vec<u8>) -> Result<(), DecodeError> {
    let text = parse::<&RawValue>(bytes)?.get();
    // Half a surrogate pair gets this far, and would make other readers refuse the whole file.
    if text.contains("\\ud") || text.contains("\\uD") {
        decode(bytes)?;
    }
    write_on_one_line(text, out);
    Ok(())
}

pub fn write_on_one_line(json: &str, out: &mut Vec<u8>) {
    // Valid JSON has line breaks and tabs only between its tokens.
    for part in json.split(['\n', '\r', '\t']) {
        let _ = TerminalSafe.write_string_fragment(out, part);
    }
}

/// An object's fields, in their order and with any that repeat.
struct Fields<T>(Vec<(String, T)>);

impl<'a, T: Deserialize<'a>> Deserialize<'a> for Fields<T> {
    fn deserialize<D: Deserializer<'a>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Self(Vec::new()))
    }
}

impl<'a, T: Deserialize<'a>> Visitor<'a> for Fields<T> {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut input: A) -> Result<Self, A::Error> {
        while let Some(field) = input.next_entry()? {
            self.0.push(field);
        }
        Ok(self)
    }
}

/// Unlike `serde_json::Value`, it builds no map, and fails where it may have rounded an integer.
struct Json(Datum);

impl<'a> Deserialize<'a> for Json {
    fn deserialize<D: Deserializer<'a>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(DatumVisitor).map(Self)
    }
}

struct DatumVisitor;

impl<'a> Visitor<'a> for DatumVisitor {
    type Value = Datum;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Datum, E> {
        Ok(Datum::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Datum, E> {
        Ok(Datum::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Datum, E> {
        Ok(Datum::Integer(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Datum, E> {
        Ok(i64::try_from(value).map_or(Datum::Decimal(value.into(), 0), Datum::Integer))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Datum, E> {
        (value.abs() < INTEGER_LIMIT)
            .then_some(Datum::Double(value))
            .ok_or_else(|| E::custom("too large"))
    }

    fn visit_str<E>(self, value: &str) -> Result<Datum, E> {
        Ok(Datum::Text(value.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut input: A) -> Result<Datum, A::Error> {
        let mut items = Vec::new();
        while let Some(Json(item)) = input.next_element()? {
            items.push(item);
        }
        Ok(Datum::List(items))
    }

    fn visit_map<A: MapAccess<'a>>(self, input: A) -> Result<Datum, A::Error> {
        let Fields(fields) = Fields(Vec::new()).visit_map(input)?;
        Ok(Datum::Struct(fields.into_iter().map(|(name, Json(it))| (name, it)).collect()))
    }
}
