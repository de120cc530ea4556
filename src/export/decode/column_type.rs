//! The type of a decoded column, and how it widens to hold the values of several schemas.

use std::collections::HashSet;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::datum::{Datum, ValueCount};
use crate::export::DecodeError;
use crate::format::{Offset, PartitionIndex};

/// What is nested deeper, or would make more columns, is held as JSON text.
pub const MAX_DEPTH: usize = 16;
pub const MAX_COLUMNS: usize = 1000;
pub const MAX_DECIMAL_DIGITS: u8 = 38;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnType {
    /// No value but null is known yet.
    #[default]
    Null,
    Bool,
    Int,
    Long,
    /// A long of which a value is known that no double can hold.
    LargeLong,
    Float,
    Double,
    /// The digits before the point, and after it.
    Decimal(u8, u8),
    /// Holds any value.
    Text,
    Bytes,
    Date,
    /// Whether it is in UTC.
    Timestamp(bool),
    List(Box<ColumnType>),
    Map(Box<ColumnType>),
    /// The name is that of the record or message. It is empty for JSON, and where several have been
    /// merged.
    Struct(String, IndexMap<String, Field>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Field {
    pub column_type: ColumnType,
    /// What a record gets if its own version of the schema lacks the field.
    pub default: Datum,
    pub origin: Origin,
}

/// Why a field is there. Where two types have the field, the greater origin stays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    #[default]
    Schema,
    /// The record that was known to have the field may be gone.
    Unknown,
    /// One JSON record that has it. Such a name is the user's data, and must go with the last record
    /// that has it.
    Record(PartitionIndex, Offset),
}

impl From<ColumnType> for Field {
    fn from(column_type: ColumnType) -> Self {
        Self { column_type, default: Datum::Null, origin: Origin::Schema }
    }
}

impl ColumnType {
    /// Holds any unsigned 64-bit number, which Spark has no other type for.
    pub const UNSIGNED_LONG: Self = Self::Decimal(20, 0);

    pub fn of_json(datum: &Datum, origin: Origin, depth: usize) -> Self {
        match datum {
            Datum::Null => Self::Null,
            Datum::Bool(_) => Self::Bool,
            Datum::Integer(it) if it.unsigned_abs() > 1 << f64::MANTISSA_DIGITS => Self::LargeLong,
            Datum::Integer(_) => Self::Long,
            Datum::Decimal(..) => Self::UNSIGNED_LONG,
            Datum::Double(_) => Self::Double,
            Datum::List(items) if depth < MAX_DEPTH => {
                let types = items.iter().map(|item| Self::of_json(item, origin, depth + 1));
                Self::List(types.fold(Self::Null, Self::widened).into())
            }
            Datum::Struct(fields) if depth < MAX_DEPTH => {
                let field = |(name, it): &(String, _)| {
                    (name.clone(), Field { origin, ..Self::of_json(it, origin, depth + 1).into() })
                };
                Self::of_fields(String::new(), fields.iter().map(field).collect())
            }
            _ => Self::Text,
        }
    }

    /// Whether this type already holds `datum`. That is the usual case, and needs no allocation.
    /// The fields that it passes get `origin`.
    pub fn holds_json(&mut self, datum: &Datum, origin: Origin) -> bool {
        match (self, datum) {
            (Self::Text, _) | (_, Datum::Null) => true,
            (Self::List(item), Datum::List(items)) => {
                items.iter().all(|it| item.holds_json(it, origin))
            }
            (Self::Struct(_, fields), Datum::Struct(values)) => values.iter().all(|(name, it)| {
                fields.get_mut(name).is_some_and(|field| {
                    field.origin = field.origin.max(origin);
                    field.column_type.holds_json(it, origin)
                })
            }),
            (Self::List(_) | Self::Struct(..), _) | (_, Datum::List(_) | Datum::Struct(_)) => false,
            (this, _) => this.clone().widened(Self::of_json(datum, origin, 0)) == *this,
        }
    }

    /// A struct of at most `MAX_COLUMNS` columns. Its widest fields become text as needed.
    pub fn of_fields(name: String, mut fields: IndexMap<String, Field>) -> Self {
        // DuckDB fails on an empty name, cuts a name at a zero byte, and reads `id` for `ID`.
        let mut seen = HashSet::new();
        let is_unusable = |name: &String| {
            name.is_empty() || name.contains('\0') || !seen.insert(name.to_lowercase())
        };
        if fields.len() > MAX_COLUMNS || fields.keys().any(is_unusable) {
            return Self::Text;
        }
        while fields.values().map(|it| it.column_type.columns()).sum::<usize>() > MAX_COLUMNS
            && let Some(widest) = fields.values_mut().max_by_key(|it| it.column_type.columns())
        {
            widest.column_type = Self::Text;
        }
        Self::Struct(name, fields)
    }

    fn columns(&self) -> usize {
        match self {
            Self::List(item) | Self::Map(item) => item.columns(),
            Self::Struct(_, fields) => {
                fields.values().map(|it| it.column_type.columns()).sum::<usize>().max(1)
            }
            _ => 1,
        }
    }

    fn decimal_digits(&self) -> Option<(u8, u8)> {
        match self {
            Self::Int => Some((10, 0)),
            Self::Long | Self::LargeLong => Some((19, 0)),
            Self::Decimal(whole, fraction) => Some((*whole, *fraction)),
            _ => None,
        }
    }

    /// A type that holds the values of both. A field keeps the first default that it was given.
    pub fn widened(self, other: Self) -> Self {
        use ColumnType::*;
        match (self, other) {
            (Null, only) | (only, Null) => only,
            (List(left), List(right)) => List(left.widened(*right).into()),
            (Map(left), Map(right)) => Map(left.widened(*right).into()),
            (Struct(name, mut fields), Struct(other_name, others)) => {
                for (field_name, other) in others {
                    let field = fields.entry(field_name).or_insert(Null.into());
                    field.column_type =
                        std::mem::take(&mut field.column_type).widened(other.column_type);
                    field.origin = field.origin.max(other.origin);
                    if field.default == Datum::Null {
                        field.default = other.default;
                    }
                }
                if name == other_name {
                    return Self::of_fields(name, fields);
                }
                // One kind of event must not get the defaults of another.
                fields.values_mut().for_each(|field| field.default = Datum::Null);
                Self::of_fields(String::new(), fields)
            }
            (left, right) if left == right => left,
            (Int | Long, Int | Long) => Long,
            (Int | Long, LargeLong) | (LargeLong, Int | Long) => LargeLong,
            (Int | Long | Float | Double, Float | Double) | (Float | Double, Int | Long) => Double,
            (Text, Bytes) | (Bytes, Text) => Bytes,
            (left, right) => match left.decimal_digits().zip(right.decimal_digits()) {
                Some(((a, b), (c, d))) if a.max(c) + b.max(d) <= MAX_DECIMAL_DIGITS => {
                    Decimal(a.max(c), b.max(d))
                }
                _ => Text,
            },
        }
    }

    /// The same for two types that give the same Parquet.
    pub fn as_written(&self) -> Self {
        match self {
            Self::LargeLong => Self::Long,
            Self::List(item) => Self::List(item.as_written().into()),
            Self::Map(item) => Self::Map(item.as_written().into()),
            Self::Struct(_, fields) => {
                let mut fields = fields.clone();
                for field in fields.values_mut() {
                    field.column_type = field.column_type.as_written();
                    field.origin = Origin::default();
                }
                Self::Struct(String::new(), fields)
            }
            other => other.clone(),
        }
    }

    /// Whether the column is written as text. Parquet has no struct without fields.
    pub fn is_text(&self) -> bool {
        matches!(self, Self::Null | Self::Text)
            || matches!(self, Self::Struct(_, it) if it.is_empty())
    }

    /// Converts `datum` to exactly this type, or fails if that would change its value. A struct
    /// becomes a list, in the order of this type's fields.
    pub fn convert(&self, datum: Datum, count: &mut ValueCount) -> Result<Datum, DecodeError> {
        let misfit = |datum: Datum| {
            let start: String = datum.into_text().chars().take(40).collect();
            DecodeError::from(format!(
                "{start} does not fit the type that other records gave its column"
            ))
        };
        let as_decimal = |digits: i128, from: u8, (whole, to): (&u8, &u8)| {
            let digits = digits.checked_mul(10_i128.checked_pow(to.checked_sub(from)?.into())?)?;
            let fits = digits.unsigned_abs() < 10_u128.pow((whole + to).into());
            fits.then_some(Datum::Decimal(digits, *to))
        };
        // A null struct takes a place in each of its columns.
        count.add(if datum == Datum::Null { self.columns() } else { 1 })?;
        let converted = match (self, datum) {
            (_, Datum::Null) => Datum::Null,
            (_, datum) if self.is_text() => Datum::Text(datum.into_text()),
            (Self::Bool, it @ Datum::Bool(_))
            | (Self::Int | Self::Long | Self::LargeLong, it @ Datum::Integer(_))
            | (Self::Float, it @ Datum::Float(_))
            | (Self::Double, it @ Datum::Double(_))
            | (Self::Bytes, it @ Datum::Bytes(_))
            | (Self::Date, it @ Datum::Date(_))
            | (Self::Timestamp(_), it @ Datum::Timestamp(..)) => it,
            (Self::Bytes, datum) => Datum::Bytes(datum.into_text().into()),
            (Self::Double, Datum::Float(it)) => Datum::Double(it.into()),
            (Self::Double, Datum::Integer(it)) if it as f64 as i128 == it.into() => {
                Datum::Double(it as f64)
            }
            (Self::Decimal(whole, fraction), datum @ Datum::Integer(it)) => {
                as_decimal(it.into(), 0, (whole, fraction)).ok_or_else(|| misfit(datum))?
            }
            (Self::Decimal(whole, fraction), datum @ Datum::Decimal(digits, scale)) => {
                as_decimal(digits, scale, (whole, fraction)).ok_or_else(|| misfit(datum))?
            }
            (Self::List(item), Datum::List(items)) => Datum::List(
                items.into_iter().map(|it| item.convert(it, count)).collect::<Result<_, _>>()?,
            ),
            (Self::Map(item), Datum::Map(entries)) => {
                let convert = |(key, it)| Ok((key, item.convert(it, count)?));
                Datum::Map(entries.into_iter().map(convert).collect::<Result<_, DecodeError>>()?)
            }
            (Self::Struct(_, fields), Datum::Struct(values)) => {
                let mut ordered = vec![None; fields.len()];
                for (name, value) in values {
                    let Some(at) = fields.get_index_of(&name) else {
                        return Err(format!("the field \"{name:.100}\" has no column").into());
                    };
                    if ordered[at].replace(value).is_some() {
                        return Err(format!("it has the field \"{name:.100}\" twice").into());
                    }
                }
                let convert = |((name, field), value): ((&String, &Field), Option<Datum>)| {
                    if value.is_none() {
                        count.add_from_schema(field.default.heap_len())?;
                    }
                    let value = value.unwrap_or_else(|| field.default.clone());
                    field.column_type.convert(value, count).map_err(|error| error.in_field(name))
                };
                Datum::List(fields.iter().zip(ordered).map(convert).collect::<Result<_, _>>()?)
            }
            (_, datum) => return Err(misfit(datum)),
        };
        Ok(converted)
    }
}
