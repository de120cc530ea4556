//! Hostile and awkward input. The end-to-end tests have records from the formats' own libraries.

use proptest::prelude::*;

use super::*;
use crate::format::{Offset, PartitionIndex};
use crate::testing::seeded_config;

fn decoder(format: Format, schema: &str, message: Option<&str>) -> Result<Decoder> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, schema).unwrap();
    Decoder::new(format, &[SchemaFile { id: None, path: file.path().into() }], message, None)
}

fn framed(id: u8, body: &[u8]) -> Vec<u8> {
    [&[0, 0, 0, 0, id], body].concat()
}

fn reason<T: fmt::Debug>(result: Result<T, DecodeError>) -> String {
    match result {
        Err(DecodeError::Record(reason)) => reason,
        other => panic!("{other:?}"),
    }
}

/// What each record becomes in a column that has the type of them all: its JSON, or its error.
fn column(decoder: &Decoder, records: &[&[u8]]) -> Vec<String> {
    let (mut survey, mut seen) = (TypeSurvey::default(), SeenTypes::default());
    records.iter().for_each(|bytes| decoder.survey(bytes, Origin::Unknown, &mut survey).unwrap());
    survey.add_to(&mut seen);
    assert_eq!(
        serde_json::from_str::<SeenTypes>(&serde_json::to_string(&seen).unwrap()).unwrap(),
        seen
    );
    let cell = |bytes: &&[u8]| {
        let converted = decoder
            .decode(bytes)
            .and_then(|it| seen.column_type().convert(it, &mut ValueCount::default()));
        match converted {
            Ok(datum) => datum.into_text(),
            error => format!("error: {}", reason(error)),
        }
    };
    records.iter().map(cell).collect()
}

#[test]
fn json_types_widen_without_changing_a_value() {
    let json = Decoder::new(Format::Json, &[], None, None).unwrap();
    let misfit =
        |text| format!("error: {text} does not fit the type that other records gave its column");
    for (records, expected) in [
        (&[r#"{"a":1}"#, r#"{"b":[true],"a":0.5}"#][..], &["[1.0,null]", "[0.5,[true]]"][..]),
        (
            &[r#"{"a":1}"#, r#"{"a":{"x":"y"}}"#, r#"{"a":"n/a"}"#],
            &[r#"["1"]"#, r#"["{\"x\":\"y\"}"]"#, r#"["n/a"]"#],
        ),
        (&[r#"{"a":{}}"#, "7", "null"], &[r#"["{}"]"#, &misfit("7"), "null"]),
        (
            &[r#"{"z":1,"a":2,"z":3}"#, r#"{"a":3}"#],
            &[r#"error: it has the field "z" twice"#, "[null,3]"],
        ),
        (&[r#"{"m":{"":1}}"#, r#"{"m":{"a":1}}"#], &[r#"["{\"\":1}"]"#, r#"["{\"a\":1}"]"#]),
        (&[r#"{"x\u0000":1}"#, r#"{"a":1}"#], &["error: the field \"x\0\" has no column", "[1]"]),
        (
            &["[-9223372036854775809,1]", "[1e400]"],
            &[r#"["-9223372036854775809","1"]"#, r#"["1e400"]"#],
        ),
        (&[r#"{"id":1}"#, r#"{"ID":2}"#], &[r#"{"id":1}"#, r#"{"ID":2}"#]),
        (&["1e30", "1"], &["1e+30", "1.0"]),
        (
            &[r#"{"a":[12345678901234567890123],"a":0}"#, "1"],
            &[r#"error: it has the field "a" twice"#, &misfit("1")],
        ),
        (&["[12345678901234567890123]", "true"], &["[12345678901234567890123]", "true"]),
        (&[r#"{"$serde_json::private::RawValue":"1"}"#], &[r#"["1"]"#]),
        (&["-1", "18446744073709551615"], &["-1", "18446744073709551615"]),
        (&["0.5", "9007199254740993"], &["0.5", "9007199254740993"]),
        (&["\u{feff}1\r\n", "\0\0\0\0\u{1}2"], &["1", "2"]),
    ] {
        assert_eq!(
            column(&json, &Vec::from_iter(records.iter().map(|it| it.as_bytes()))),
            expected
        );
    }
    let with_own_key =
        Vec::from_iter((0..1100).map(|nth| format!(r#"{{"by":{{"k{nth}":1}},"n":2}}"#)));
    let cells = column(&json, &Vec::from_iter(with_own_key.iter().map(|it| it.as_bytes())));
    assert_eq!(cells[7], r#"["{\"k7\":1}",2]"#);
    let too_wide =
        format!("{{{}\"n\":1}}", String::from_iter((0..1100).map(|it| format!("\"k{it}\":1,"))));
    let cells = column(&json, &[too_wide.as_bytes(), br#"{"n":2}"#]);
    assert_eq!(cells, [r#"error: the field "k0" has no column"#, "[2]"]);
    for depth in [120, 100_000] {
        let nested = |depth, middle: &str| "[".repeat(depth) + middle + &"]".repeat(depth);
        let expected = nested(16, &format!("\"{}\"", nested(depth - 16, "")));
        assert_eq!(column(&json, &[nested(depth, "").as_bytes()]), [expected]);
    }
    assert!(reason(json.write_json(br#"["\ud800"]"#, &mut Vec::new())).contains("not JSON"));
    json.write_json(br#"["\ud83d\ude00"]"#, &mut Vec::new()).unwrap();

    let mut line = Vec::new();
    json.write_json(b"{\r\n\t\"a\": 0.12345678901234567890123}\n", &mut line).unwrap();
    assert_eq!(line, br#"{"a": 0.12345678901234567890123}"#);
}

const LINKED: &str = r#"{"type": "record", "name": "Node", "fields": [
    {"name": "nulls", "type": {"type": "array", "items": "null"}}, {"name": "next", "type": ["null", "Node"]}]}"#;
const TREE: &str = "syntax = 'proto3'; package p; message Tree { repeated Tree children = 1; map<bool, sint32> m = 2; }";

#[test]
fn a_few_bytes_cannot_exhaust_the_stack_or_the_memory() {
    let avro = decoder(Format::Avro, &format!("\u{feff}{LINKED}"), None).unwrap();
    assert_eq!(
        column(&avro, &[&framed(1, &[0, 2, 0, 0])]),
        [r#"[[],"{\"nulls\":[],\"next\":null}"]"#]
    );
    assert!(reason(avro.decode(&framed(1, &[0, 2].repeat(100_000)))).contains("nested"));
    assert!(reason(avro.decode(&framed(1, &[0xfe, 0xff, 0xff, 0xff, 0x7f]))).contains("values"));
    let nested = "message A {".repeat(50_000);
    assert!(decoder(Format::Protobuf, &nested, None).err().unwrap().to_string().contains("nested"));
    // Each message uses the next ten times.
    let fields = |nth: usize| {
        String::from_iter((1..=10).map(|it| format!("optional M{} f{it} = {it};", nth + 1)))
    };
    let wide =
        String::from_iter((0..12).map(|nth| format!("message M{nth} {{ {} }}", fields(nth))));
    let wide = decoder(Format::Protobuf, &(wide + "message M12 {}"), None).unwrap();
    assert_eq!(column(&wide, &[&framed(1, &[0])]).len(), 1);
}

#[test]
fn a_few_bytes_cannot_repeat_a_schemas_long_text() {
    use serde_json::json;

    let long = "x".repeat(100_000);
    let array_of = |items| json!({"type": "array", "items": items}).to_string();
    let record = |fields| json!({"type": "record", "name": "R", "fields": fields});
    // A block of 4,096 items, each of them the byte 0, and the block that ends the array.
    let items = framed(1, &[&[0x80, 0x40][..], &[0; 4097]].concat());
    for schema in [
        array_of(json!({"type": "enum", "name": "E", "symbols": [long]})),
        array_of(record(json!([{"name": long, "type": "int"}]))),
    ] {
        let avro = decoder(Format::Avro, &schema, None).unwrap();
        assert!(reason(avro.decode(&items)).contains("values"));
    }
    let messages = framed(1, &[&[0][..], &[0x0a, 0].repeat(4096)].concat());
    for rest in [format!("int32 {long} = 2; }}"), format!("E e = 2; }} enum E {{ {long} = 0; }}")] {
        let schema = format!("syntax = 'proto3'; message M {{ repeated M m = 1; {rest}");
        let protobuf = decoder(Format::Protobuf, &schema, None).unwrap();
        assert!(reason(protobuf.decode(&messages)).contains("values"));
    }
    let with_default = array_of(record(json!([{"name": "a", "type": "string", "default": long}])));
    let newer = avro::AvroSchema::parse(&with_default, &[]).unwrap().column_type();
    let older = Datum::List(vec![Datum::Struct(Vec::new()); 4096]);
    assert!(reason(newer.convert(older, &mut ValueCount::default())).contains("values"));
}

#[test]
fn one_avro_file_is_not_taken_for_two_versions() {
    let avro = decoder(Format::Avro, r#""long""#, None).unwrap();
    assert!(reason(avro.decode(&framed(9, &[2, 2]))).contains("follow"));
    assert_eq!(avro.decode(&framed(1, &[3])).unwrap(), Datum::Integer(-2));
    let Err(DecodeError::Export(error)) = avro.decode(&framed(2, &[3])) else {
        panic!("it decodes")
    };
    assert!(error.to_string().contains("1=FILE and 2=FILE"));
}

#[test]
fn a_decimal_too_wide_for_parquets_readers_is_text_and_an_error_names_its_field() {
    let schema = r#"{"type": "record", "name": "R", "fields": [
        {"name": "d", "type": {"type": "bytes", "logicalType": "decimal", "precision": 50, "scale": 3}},
        {"name": "flag", "type": "boolean"}]}"#;
    let as_the_registry_sends_it = serde_json::json!({"id": 1, "schema": schema}).to_string();
    let avro = decoder(Format::Avro, &as_the_registry_sends_it, None).unwrap();
    let two_to_the_128 = [&[34, 1][..], &[0; 16], &[1]].concat();
    let records = [&[2, 0xfb, 0][..], &two_to_the_128, &[2, 1, 7]].map(|it| framed(1, it));
    let expected = [
        r#"["-0.005",false]"#,
        r#"["340282366920938463463374607431768211.456",true]"#,
        "error: flag: a boolean is neither 0 nor 1",
    ];
    assert_eq!(column(&avro, &records.each_ref().map(Vec::as_slice)), expected);
}

#[test]
fn an_import_is_found_from_the_root_of_its_tree() {
    let root = tempfile::tempdir().unwrap();
    let dir = root.path().join("shop/v1");
    std::fs::create_dir_all(&dir).unwrap();
    std::fs::write(dir.join("tree.proto"), TREE).unwrap();
    let path = dir.join("wood.proto");
    std::fs::write(
        &path,
        "import 'shop/v1/tree.proto';\r\nmessage Wood { optional p.Tree t = 1; }",
    )
    .unwrap();
    let wood =
        Decoder::new(Format::Protobuf, &[SchemaFile { id: None, path }], None, None).unwrap();
    assert_eq!(wood.decode(&framed(1, &[0])).unwrap().into_text(), r#"{"t":null}"#);
}

#[test]
fn protobuf_without_framing_needs_its_message_named() {
    let bare = [0x12, 4, 8, 1, 16, 3];
    assert!(
        reason(decoder(Format::Protobuf, TREE, None).unwrap().decode(&bare)).contains("framing")
    );
    let named = decoder(Format::Protobuf, TREE, Some("Tree")).unwrap();
    assert_eq!(named.decode(&bare).unwrap().into_text(), r#"{"children":[],"m":{"true":-2}}"#);
    assert!(decoder(Format::Protobuf, TREE, Some("Bush")).is_err());
}

#[test]
fn one_kind_of_event_does_not_get_the_defaults_of_another() {
    let schema = "syntax = 'proto3'; message A { int32 a = 1; } message B { string b = 1; }";
    let events = decoder(Format::Protobuf, schema, None).unwrap();
    assert_eq!(
        column(&events, &[&framed(1, &[0]), &framed(1, &[2, 2])]),
        ["[0,null]", r#"[null,""]"#]
    );
}

fn any_json() -> impl Strategy<Value = Datum> {
    let leaves = ["null", "true", "1", "0.5", "9007199254740993", "18446744073709551615", "\"\""];
    let leaf = prop::sample::select(leaves.to_vec());
    leaf.prop_map(|it| json::decode(it.as_bytes()).unwrap()).prop_recursive(3, 8, 3, |inner| {
        let fields = prop::collection::btree_map("[ab]", inner.clone(), 0..3);
        prop_oneof![
            prop::collection::vec(inner, 0..3).prop_map(Datum::List),
            fields.prop_map(|it| Datum::Struct(it.into_iter().collect())),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..seeded_config() })]

    #[test]
    fn json_that_a_type_holds_would_not_widen_it(values in prop::collection::vec(any_json(), 1..12)) {
        let (mut quick, mut plain) = (SeenTypes::default(), SeenTypes::default());
        for (value, offset) in values.iter().zip(0..) {
            let origin = Origin::Record(PartitionIndex(0), Offset(offset));
            quick.add_json(value, origin);
            plain.add(ColumnType::of_json(value, origin, 0));
            prop_assert_eq!(&quick, &plain);
        }
    }

    #[test]
    fn any_bytes_are_a_value_or_an_error(bodies in prop::collection::vec(prop::collection::vec(0..20_u8, 0..12), 30)) {
        let records = Vec::from_iter(bodies.iter().map(|body| framed(1, body)));
        let records = Vec::from_iter(records.iter().map(Vec::as_slice));
        for (format, schema) in [(Format::Avro, LINKED), (Format::Protobuf, TREE)] {
            let cells = column(&decoder(format, schema, None).unwrap(), &records);
            prop_assert!(cells.iter().all(|cell| !cell.contains("does not fit")));
        }
    }
}
