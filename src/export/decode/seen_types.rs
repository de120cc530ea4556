//! The types that a key or value has been seen with, and which of their fields are still in use.

use serde::{Deserialize, Serialize};

use super::Datum;
use super::column_type::{ColumnType, Field, Origin};
use crate::format::{Offset, PartitionIndex};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SeenTypes {
    /// Kept apart, so that one stray number or unusable object among objects does not turn the
    /// column into text.
    structs: ColumnType,
    others: ColumnType,
}

impl SeenTypes {
    pub fn add(&mut self, column_type: ColumnType) {
        let is_struct = matches!(column_type, ColumnType::Struct(..));
        let seen = if is_struct { &mut self.structs } else { &mut self.others };
        *seen = std::mem::take(seen).widened(column_type);
    }

    pub fn add_json(&mut self, datum: &Datum, origin: Origin) {
        let is_struct = matches!(datum, Datum::Struct(_));
        let seen = if is_struct { &mut self.structs } else { &mut self.others };
        if !seen.holds_json(datum, origin) {
            self.add(ColumnType::of_json(datum, origin, 0));
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.structs = std::mem::take(&mut self.structs).widened(other.structs);
        self.others = std::mem::take(&mut self.others).widened(other.others);
    }

    pub fn column_type(&self) -> &ColumnType {
        if self.structs == ColumnType::Null { &self.others } else { &self.structs }
    }

    /// Makes a field's origin unknown if it is a record that `may_be_gone`.
    pub fn forget_records(mut self, may_be_gone: impl Fn(PartitionIndex, Offset) -> bool) -> Self {
        self.retain_fields(|field| {
            if matches!(field.origin, Origin::Record(index, offset) if may_be_gone(index, offset)) {
                field.origin = Origin::Unknown;
            }
            true
        });
        self
    }

    pub fn without_unknown_origins(mut self) -> Self {
        self.retain_fields(|field| field.origin != Origin::Unknown);
        self
    }

    pub fn has_unknown_origins(&self) -> bool {
        self.clone().without_unknown_origins() != *self
    }

    fn retain_fields(&mut self, keep: impl Fn(&mut Field) -> bool) {
        retain_fields(&mut self.structs, &keep);
        retain_fields(&mut self.others, &keep);
    }
}

/// Works from the innermost fields outward, and returns the greatest origin of those that stay.
fn retain_fields(column_type: &mut ColumnType, keep: &impl Fn(&mut Field) -> bool) -> Origin {
    match column_type {
        ColumnType::List(item) | ColumnType::Map(item) => retain_fields(item, keep),
        ColumnType::Struct(_, fields) => {
            fields.retain(|_, field| {
                let inner = retain_fields(&mut field.column_type, keep);
                // A record that has an inner field has this one too.
                if field.origin == Origin::Unknown {
                    field.origin = field.origin.max(inner);
                }
                keep(field)
            });
            fields.values().map(|field| field.origin).max().unwrap_or_default()
        }
        _ => Origin::default(),
    }
}
