//! A decoded key or value, whatever its format was.

use serde::{Deserialize, Serialize};

use super::json::write_on_one_line;
use crate::export::DecodeError;
use crate::export::json_lines::{write_bytes, write_plain};

/// A few bytes can stand for very many values, such as an Avro array of nulls.
const MAX_VALUES: usize = 1 << 20;
/// A schema's text counts as one more value for each time that it has this many bytes.
const BYTES_PER_VALUE: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Datum {
    #[default]
    Null,
    Bool(bool),
    Integer(i64),
    Float(f32),
    Double(f64),
    /// The digits, and how many of them follow the point.
    Decimal(i128, u8),
    Text(String),
    /// The text of a JSON value that no other variant can hold.
    Json(String),
    Bytes(Vec<u8>),
    /// Days since 1970.
    Date(i32),
    /// Microseconds since 1970, and whether they are in UTC or in an unnamed local time.
    Timestamp(i64, bool),
    List(Vec<Datum>),
    Map(Vec<(String, Datum)>),
    Struct(Vec<(String, Datum)>),
}

/// Counts the values that one key or value has become.
#[derive(Default)]
pub struct ValueCount(pub usize);

impl ValueCount {
    pub fn add(&mut self, values: usize) -> Result<(), DecodeError> {
        self.0 = self.0.saturating_add(values);
        if self.0 > MAX_VALUES {
            Err(format!("it has over {MAX_VALUES} values").into())
        } else {
            Ok(())
        }
    }

    /// Counts `len` bytes from the schema. Unlike the record's own, they can be repeated at no cost.
    pub fn add_from_schema(&mut self, len: usize) -> Result<(), DecodeError> {
        self.add(len / BYTES_PER_VALUE)
    }

    /// Copies the name of a field or of an enum's member.
    pub fn copy_name(&mut self, name: &str) -> Result<String, DecodeError> {
        self.add_from_schema(name.len()).map(|()| name.to_owned())
    }
}

impl Datum {
    /// About how many bytes it holds besides its own size.
    pub fn heap_len(&self) -> usize {
        let entry_len =
            |(name, it): &(String, Self)| size_of::<Self>() + name.len() + it.heap_len();
        match self {
            Self::Text(text) | Self::Json(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            Self::List(items) => items.iter().map(|it| size_of::<Self>() + it.heap_len()).sum(),
            Self::Map(fields) | Self::Struct(fields) => fields.iter().map(entry_len).sum(),
            _ => 0,
        }
    }

    pub fn write_json(&self, out: &mut Vec<u8>) {
        match self {
            Self::Null => write_bytes(None, out),
            Self::Bool(it) => write_plain(it, out),
            Self::Integer(it) => write_plain(it, out),
            Self::Float(it) if it.is_finite() => write_plain(it, out),
            Self::Double(it) if it.is_finite() => write_plain(it, out),
            Self::Float(it) => write_plain(it.to_string(), out),
            Self::Double(it) => write_plain(it.to_string(), out),
            Self::Decimal(digits, scale) => out.extend(decimal_text(digits, *scale).bytes()),
            Self::Text(text) => write_plain(text, out),
            Self::Json(json) => write_on_one_line(json, out),
            Self::Bytes(bytes) => write_bytes(Some(bytes), out),
            // A time beyond the year 9999 stays a number.
            Self::Date(days) => match jiff::Timestamp::from_second(i64::from(*days) * 86_400) {
                Ok(time) => write_plain(time.strftime("%F").to_string(), out),
                Err(_) => write_plain(days, out),
            },
            Self::Timestamp(micros, is_utc) => match jiff::Timestamp::from_microsecond(*micros) {
                Ok(time) if *is_utc => write_plain(time.to_string(), out),
                Ok(time) => write_plain(time.to_string().trim_end_matches('Z'), out),
                Err(_) => write_plain(micros, out),
            },
            Self::List(items) => write_each(*b"[]", items, out, Self::write_json),
            Self::Map(fields) | Self::Struct(fields) => {
                write_each(*b"{}", fields, out, |(name, value), out| {
                    write_plain(name, out);
                    out.push(b':');
                    value.write_json(out);
                })
            }
        }
    }

    /// Its JSON, without the quotes if that is a string.
    pub fn into_text(self) -> String {
        if let Self::Text(text) = self {
            return text;
        }
        let mut json = Vec::new();
        self.write_json(&mut json);
        serde_json::from_slice(&json).unwrap_or_else(|_| String::from_utf8_lossy(&json).into())
    }
}

/// Puts the point before the last `scale` of an integer's digits.
pub fn decimal_text(integer: impl ToString, scale: u8) -> String {
    let (integer, scale) = (integer.to_string(), usize::from(scale));
    let (sign, digits) = integer.split_at(integer.starts_with('-').into());
    let digits = format!("{digits:0>0$}", scale + 1);
    let (whole, fraction) = digits.split_at(digits.len() - scale);
    format!("{sign}{whole}{}{fraction}", if scale == 0 { "" } else { "." })
}

fn write_each<T>(
    [open, close]: [u8; 2],
    items: &[T],
    out: &mut Vec<u8>,
    write: impl Fn(&T, &mut Vec<u8>),
) {
    out.push(open);
    for (nth, item) in items.iter().enumerate() {
        out.extend((nth > 0).then_some(b','));
        write(item, out);
    }
    out.push(close);
}
