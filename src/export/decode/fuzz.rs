//! What the fuzz target `value` runs.

use super::schemas::Schema;
use super::{Decoder, Format, Origin, SeenTypes, TypeSurvey, ValueCount};

/// Reads `input` as a schema's text, the byte 0xff, and a value. Returns in how many formats the
/// value decodes and fits the column that it gives.
pub fn value(input: &[u8]) -> usize {
    let mut parts = input.splitn(2, |&byte| byte == 0xff);
    let text = String::from_utf8_lossy(parts.next().unwrap_or_default());
    let value = parts.next().unwrap_or_default();
    let decode = |format| {
        let mut decoder = Decoder::new(format, &[], None, None).ok()?;
        if format != Format::Json {
            decoder.schemas.for_any_id = Some(Schema::parse(format, &text, &[], None).ok()?);
        }
        let mut line = Vec::new();
        decoder.write_json(value, &mut line).ok()?;
        assert!(serde_json::from_slice::<serde::de::IgnoredAny>(&line).is_ok());
        assert!(!String::from_utf8_lossy(&line).contains(char::is_control));
        let (mut survey, mut seen) = (TypeSurvey::default(), SeenTypes::default());
        decoder.survey(value, Origin::Unknown, &mut survey).ok()?;
        survey.add_to(&mut seen);
        seen.column_type().convert(decoder.decode(value).ok()?, &mut ValueCount::default()).ok()
    };
    [Format::Json, Format::Avro, Format::Protobuf].into_iter().filter_map(decode).count()
}
