//! Builds Arrow arrays from values that `ColumnType::convert` has made to fit.

use std::sync::Arc;

use arrow_array::{
    ArrayRef, BinaryArray, BooleanArray, Date32Array, Decimal128Array, Float32Array, Float64Array,
    Int32Array, Int64Array, ListArray, MapArray, StringArray, StructArray,
    TimestampMicrosecondArray,
};
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_schema::{ArrowError, Field, FieldRef};

use crate::export::decode::{ColumnType, Datum};

pub fn field_for(name: &str, array: &ArrayRef, is_nullable: bool) -> FieldRef {
    Arc::new(Field::new(name, array.data_type().clone(), is_nullable))
}

/// Collects what `$pattern` holds into `$array`, with a null for each other value.
macro_rules! collect {
    ($values:expr, $array:ty, $pattern:pat => $value:expr) => {
        <$array>::from_iter($values.iter().map(|it| match it {
            $pattern => Some($value),
            _ => None,
        }))
    };
}

pub fn array_of(column_type: &ColumnType, values: &[&Datum]) -> Result<ArrayRef, ArrowError> {
    let nulls = || Some(NullBuffer::from_iter(values.iter().map(|it| !matches!(it, Datum::Null))));
    Ok(match column_type {
        ColumnType::Bool => Arc::new(collect!(values, BooleanArray, Datum::Bool(it) => *it)),
        ColumnType::Int => Arc::new(collect!(values, Int32Array, Datum::Integer(it) => *it as i32)),
        ColumnType::Long | ColumnType::LargeLong => {
            Arc::new(collect!(values, Int64Array, Datum::Integer(it) => *it))
        }
        ColumnType::Float => Arc::new(collect!(values, Float32Array, Datum::Float(it) => *it)),
        ColumnType::Double => Arc::new(collect!(values, Float64Array, Datum::Double(it) => *it)),
        ColumnType::Bytes => Arc::new(collect!(values, BinaryArray, Datum::Bytes(it) => it)),
        ColumnType::Date => Arc::new(collect!(values, Date32Array, Datum::Date(it) => *it)),
        ColumnType::Decimal(whole, fraction) => Arc::new(
            collect!(values, Decimal128Array, Datum::Decimal(it, _) => *it)
                .with_precision_and_scale(whole + fraction, *fraction as i8)?,
        ),
        ColumnType::Timestamp(is_utc) => Arc::new(
            collect!(values, TimestampMicrosecondArray, Datum::Timestamp(it, _) => *it)
                .with_timezone_opt(is_utc.then_some("UTC")),
        ),
        ColumnType::List(item) => {
            let lists =
                values.iter().map(|it| if let Datum::List(it) = it { &it[..] } else { &[] });
            let offsets = OffsetBuffer::from_lengths(lists.clone().map(<[_]>::len));
            let items = array_of(item, &Vec::from_iter(lists.flatten()))?;
            Arc::new(ListArray::try_new(
                field_for("element", &items, true),
                offsets,
                items,
                nulls(),
            )?)
        }
        ColumnType::Map(item) => {
            let maps = values.iter().map(|it| if let Datum::Map(it) = it { &it[..] } else { &[] });
            let offsets = OffsetBuffer::from_lengths(maps.clone().map(<[_]>::len));
            let (keys, items): (Vec<_>, Vec<_>) = maps.flatten().map(|(key, it)| (key, it)).unzip();
            let entries =
                pairs(Arc::new(StringArray::from_iter_values(keys)), array_of(item, &items)?);
            let field = field_for("key_value", &(Arc::new(entries.clone()) as ArrayRef), false);
            Arc::new(MapArray::try_new(field, offsets, entries, nulls(), false)?)
        }
        ColumnType::Struct(_, fields) if !column_type.is_text() => {
            let columns = fields.iter().enumerate().map(|(nth, (name, field))| {
                let cells =
                    values.iter().map(|it| if let Datum::List(it) = it { &it[nth] } else { *it });
                let array = array_of(&field.column_type, &Vec::from_iter(cells))?;
                Ok((field_for(name, &array, true), array))
            });
            let (fields, arrays): (Vec<_>, _) = columns.collect::<Result<_, ArrowError>>()?;
            Arc::new(StructArray::try_new(fields.into(), arrays, nulls())?)
        }
        _ => Arc::new(collect!(values, StringArray, Datum::Text(it) => it)),
    })
}

/// The entries of a map, or a record's headers.
pub fn pairs(keys: ArrayRef, values: ArrayRef) -> StructArray {
    vec![(field_for("key", &keys, false), keys), (field_for("value", &values, true), values)].into()
}
