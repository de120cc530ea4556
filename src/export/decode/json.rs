//! JSON, with or without Confluent's framing.

use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::ser::Formatter;
use serde_json::value::RawValue;

use super::{Datum, split_framing};
use crate::export::DecodeError;
use crate::export::json_lines::TerminalSafe;

fn parse<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, DecodeError> {
    let body = split_framing(bytes).map_or(bytes, |(_, body)| body);
    let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    serde_json::from_slice(text).map_err(|cause| format!("it is not JSON: {cause}").into())
}

pub fn decode(bytes: &[u8]) -> Result<Datum, DecodeError> {
    parse(bytes).map(|Json(datum)| datum)
}

/// Copies the text onto one line, so that numbers keep all their digits.
pub fn copy(bytes: &[u8], out: &mut Vec<u8>) -> Result<(), DecodeError> {
    // Valid JSON has line breaks and tabs only between its tokens.
    for part in parse::<&RawValue>(bytes)?.get().split(['\n', '\r', '\t']) {
        let _ = TerminalSafe.write_string_fragment(out, part);
    }
    Ok(())
}

/// Unlike `serde_json::Value`, it keeps the fields in their order, and builds no map for them.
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

    fn visit_f64<E>(self, value: f64) -> Result<Datum, E> {
        Ok(Datum::Double(value))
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

    fn visit_map<A: MapAccess<'a>>(self, mut input: A) -> Result<Datum, A::Error> {
        let mut fields = Vec::new();
        while let Some((name, Json(value))) = input.next_entry()? {
            fields.push((name, value));
        }
        Ok(Datum::Struct(fields))
    }
}
