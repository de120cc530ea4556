"""typed.py produce PORT REGISTRY avro|protobuf VERSION writes to the topic of that name, with
Confluent's serializers. typed.py check PATH avro|protobuf VERSION compares an export with it."""

import json
import sys
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow.parquet

PLACED = datetime(2026, 3, 1, 9, 30, 0, 123000, UTC)
# No framing, an unknown schema, and a record that is cut short.
BROKEN = [b"\xffplain", b"\0\0\0\x27\x0f\x02", "cut"]


def avro_schema(version):
    def logical(base, name, **more):
        return {"type": base, "logicalType": name, **more}

    line = {"type": "record", "name": "Line", "fields": [{"name": "sku", "type": "string"}]}
    fields = {
        "id": "int" if version == 1 else "long",
        "state": {"type": "enum", "name": "State", "symbols": ["NEW", "PAID"]},
        "total": logical("bytes", "decimal", precision=9, scale=2),
        "lines": {"type": "array", "items": line},
        "gift": ["null", "Line"],
        "notes": {"type": "map", "values": "double"},
        "placed": logical("long", "timestamp-millis"),
        "due": logical("int", "date"),
        "uuid": logical("string", "uuid"),
        "token": {"type": "fixed", "name": "Token", "size": 2},
        "urgent": "boolean",
        "weight": "float",
    }
    fields = [{"name": name, "type": kind} for name, kind in fields.items()]
    if version == 2:
        fields.insert(1, {"name": "currency", "type": "string", "default": "EUR"})
    return json.dumps({"type": "record", "name": "Order", "namespace": "shop", "fields": fields})


def avro_value(version, number):
    return {
        "id": number if version == 1 else number << 40,
        **({"currency": "CHF"} if version == 2 else {}),
        "state": ["NEW", "PAID"][number % 2],
        "total": Decimal(number * 333 - 500).scaleb(-2),
        "lines": [{"sku": f"é{nth}"} for nth in range(number)],
        "gift": {"sku": "box"} if number % 2 else None,
        "notes": {"a": number / 7},
        "placed": PLACED,
        "due": date(1969, 12, 1 + number),
        "uuid": str(uuid.UUID(int=number)),
        "token": bytes([255, number]),
        "urgent": number == 2,
        "weight": number / 4,
    }


def protobuf_value(version, number):
    return {
        "id": 2**64 - 1 - number,
        "state": ["NEW", "PAID"][number % 2],
        "total": {"cents": -number, "currency": "EUR"} if number else None,
        "weights": [0.25] * number,
        "notes": {number: "é"},
        "placed": PLACED,
        "token": bytes([255]) * (number - 1) if number else None,
        "parent": None,
        **({"quantity": number} if version == 2 else {}),
    }


def protobuf_class(version):
    """Leaves the .proto files in the working directory."""
    from grpc_tools import protoc

    added = "int32 quantity = 9;" if version == 2 else ""
    for source in (Path(__file__).parent / "schemas").iterdir():
        Path(source.name).write_text(source.read_text().replace("// Later versions add here.", added))
    known = Path(protoc.__file__).parent / "_proto"
    assert protoc.main(["", "-I.", f"-I{known}", "--python_out=.", "order.proto", "money.proto"]) == 0
    sys.dont_write_bytecode = True
    sys.path.insert(0, ".")
    return __import__("order_pb2").Events.Order


def produce(port, registry, kind, version):
    from confluent_kafka import Producer
    from confluent_kafka.schema_registry import SchemaRegistryClient
    from confluent_kafka.schema_registry.avro import AvroSerializer
    from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
    from confluent_kafka.serialization import MessageField, SerializationContext

    client = SchemaRegistryClient({"url": registry, "basic.auth.user.info": "analyst:secret"})
    settings = {"subject.name.strategy.type": "TOPIC"}
    if kind == "avro":
        Path(f"order-{version}.avsc").write_text(avro_schema(version))
        serialize = AvroSerializer(client, avro_schema(version), conf=settings)
        values = [avro_value(version, number) for number in range(4)]
    else:
        order = protobuf_class(version)
        serialize = ProtobufSerializer(order, client, settings)
        values = [order(**protobuf_value(version, number)) for number in range(4)]
    values = [serialize(value, SerializationContext(kind, MessageField.VALUE)) for value in values]
    broken = [values[3][:-1] if value == "cut" else value for value in BROKEN]
    producer = Producer({"bootstrap.servers": f"127.0.0.1:{port}"})
    for value in [*values, None, *broken]:
        producer.produce(kind, value)
    assert producer.flush(60) == 0
    print(int.from_bytes(values[0][1:5]))


def check(path, kind, newest):
    rows = pyarrow.parquet.read_table(path).sort_by("offset").to_pylist(maps_as_pydicts="strict")
    assert [row["offset"] for row in rows] == list(range(8 * newest))
    for row in rows:
        version, number = row["offset"] // 8 + 1, row["offset"] % 8
        got = row["value"], row["value_raw"], row["value_error"]
        if number > 4:
            assert got[0] is None and got[2] and BROKEN[number - 5] in (got[1], "cut"), got
            continue
        value = (avro_value if kind == "avro" else protobuf_value)(version, number)
        value["notes"] = {str(key): note for key, note in value["notes"].items()}
        if version < newest:
            value |= {"currency": "EUR"} if kind == "avro" else {"quantity": 0}
        assert got == (value if number < 4 else None, None, None), (got, value)


*arguments, version = sys.argv[2:]
{"produce": produce, "check": check}[sys.argv[1]](*arguments, int(version))
