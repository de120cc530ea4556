//! Gathers one partition's records into Arrow batches with an export's columns.

use std::sync::Arc;

use arrow_array::builder::{
    BinaryBuilder, Int64Builder, StringBuilder, TimestampMillisecondBuilder,
};
use arrow_array::{ArrayRef, Int32Array, ListArray, RecordBatch, StringArray};
use arrow_buffer::OffsetBuffer;
use arrow_schema::ArrowError;

use super::arrays::{array_of, field_for, pairs};
use crate::base::{Error, Result, Timestamp};
use crate::export::decode::{ColumnType, Datum, Decoder, MAX_COLUMNS, SeenTypes, ValueCount};
use crate::export::{DecodeError, Export, FIELDS, Progress, fields_of};
use crate::format::{PartitionIndex, Record};

/// About how much memory the rows of one batch take.
const BATCH_BYTES: usize = 2 << 20;
/// Of a row or a header, besides its contents.
const OVERHEAD_BYTES: usize = 32;

/// The columns for the key, or for the value.
struct FieldColumns<'a> {
    decoding: Option<(&'a Decoder, &'a ColumnType)>,
    decoded: Vec<Datum>,
    /// With a decoder, only what it could not decode.
    bytes: BinaryBuilder,
    errors: StringBuilder,
}

impl FieldColumns<'_> {
    /// Returns about how much memory it has added.
    fn push(&mut self, bytes: Option<&[u8]>, progress: &Progress) -> Result<usize> {
        let len = bytes.map_or(0, <[u8]>::len);
        let Some((decoder, column_type)) = self.decoding else {
            self.bytes.append_option(bytes);
            return Ok(len);
        };
        let mut count = ValueCount::default();
        let decoded = bytes.map_or(Ok(Datum::Null), |bytes| decoder.decode(bytes));
        let (datum, error) = match decoded.and_then(|it| column_type.convert(it, &mut count)) {
            Ok(datum) => (datum, None),
            Err(DecodeError::Record(reason)) => (Datum::Null, Some(reason)),
            Err(DecodeError::Export(error)) => return Err(error),
        };
        Progress::add(&progress.undecoded, error.iter().len());
        self.decoded.push(datum);
        self.bytes.append_option(bytes.filter(|_| error.is_some()));
        // An error leaves a null in each column.
        let values = if error.is_some() { MAX_COLUMNS } else { count.0 };
        self.errors.append_option(error);
        Ok(len + values * size_of::<Datum>())
    }

    fn take(&mut self, name: &str) -> Result<Vec<(String, ArrayRef, bool)>, ArrowError> {
        let bytes: ArrayRef = Arc::new(self.bytes.finish());
        let Some((_, column_type)) = self.decoding else {
            return Ok(vec![(name.into(), bytes, true)]);
        };
        let decoded = std::mem::take(&mut self.decoded);
        Ok(vec![
            (name.into(), array_of(column_type, &Vec::from_iter(&decoded))?, true),
            (format!("{name}_raw"), bytes, true),
            (format!("{name}_error"), Arc::new(self.errors.finish()), true),
        ])
    }
}

pub struct Rows<'a> {
    export: &'a Export,
    partition: PartitionIndex,
    offsets: Int64Builder,
    timestamps: TimestampMillisecondBuilder,
    fields: [FieldColumns<'a>; 2],
    header_counts: Vec<usize>,
    header_names: StringBuilder,
    header_values: BinaryBuilder,
    memory: usize,
}

impl<'a> Rows<'a> {
    pub fn new(export: &'a Export, types: &'a [SeenTypes; 2], partition: PartitionIndex) -> Self {
        let fields = [0, 1].map(|nth| FieldColumns {
            decoding: export.decoders[nth].as_ref().map(|it| (it, types[nth].column_type())),
            decoded: Vec::new(),
            bytes: BinaryBuilder::new(),
            errors: StringBuilder::new(),
        });
        Self {
            export,
            partition,
            offsets: Int64Builder::new(),
            timestamps: TimestampMillisecondBuilder::new().with_timezone("UTC"),
            fields,
            header_counts: Vec::new(),
            header_names: StringBuilder::new(),
            header_values: BinaryBuilder::new(),
            memory: 0,
        }
    }

    /// Returns a batch once there is enough for one.
    pub fn push(&mut self, record: &Record) -> Result<Option<RecordBatch>> {
        let progress = &self.export.progress;
        self.offsets.append_value(record.offset.0);
        self.timestamps.append_option(parquet_time(record.timestamp));
        for (columns, bytes) in self.fields.iter_mut().zip(fields_of(record)) {
            self.memory += OVERHEAD_BYTES + columns.push(bytes, progress)?;
        }
        self.header_counts.push(record.headers.len());
        for (name, value) in &record.headers {
            self.header_names.append_value(String::from_utf8_lossy(name));
            self.header_values.append_option(value.as_ref());
            self.memory += OVERHEAD_BYTES + name.len() + value.as_ref().map_or(0, |it| it.len());
        }
        Progress::add(&progress.records, 1);
        (self.memory >= BATCH_BYTES).then(|| self.take()).transpose()
    }

    /// The rows since the last batch. There may be none.
    pub fn take(&mut self) -> Result<RecordBatch> {
        self.memory = 0;
        self.build().map_err(|cause| Error::internal(cause.to_string()))
    }

    fn build(&mut self) -> Result<RecordBatch, ArrowError> {
        let rows = self.header_counts.len();
        let topic = StringArray::new_repeated(self.export.topic.public_name(), rows);
        let mut columns: Vec<(String, ArrayRef, bool)> = vec![
            ("topic".into(), Arc::new(topic), false),
            ("partition".into(), Arc::new(Int32Array::from_value(self.partition.0, rows)), false),
            ("offset".into(), Arc::new(self.offsets.finish()), false),
            ("timestamp".into(), Arc::new(self.timestamps.finish()), true),
        ];
        for (field, name) in self.fields.iter_mut().zip(FIELDS) {
            columns.extend(field.take(name)?);
        }
        let (names, values) = (self.header_names.finish(), self.header_values.finish());
        let headers: ArrayRef = Arc::new(pairs(Arc::new(names), Arc::new(values)));
        let offsets = OffsetBuffer::from_lengths(self.header_counts.drain(..));
        let lists =
            ListArray::try_new(field_for("element", &headers, false), offsets, headers, None)?;
        columns.push(("headers".into(), Arc::new(lists), false));
        RecordBatch::try_from_iter_with_nullable(columns)
    }
}

/// Readers turn milliseconds into microseconds, and fail on the whole file if one overflows, as a
/// producer's nanoseconds would.
fn parquet_time(time: Timestamp) -> Option<i64> {
    Some(time.0).filter(|millis| time != Timestamp::NONE && millis.checked_mul(1000).is_some())
}
