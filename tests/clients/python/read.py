"""read.py PORT TOPIC LAST [MECHANISM USER PASSWORD] prints partition 0's offsets, up to LAST."""

import sys

from kafka import KafkaConsumer, TopicPartition

port, topic, last, *login = sys.argv[1:]
settings = {"bootstrap_servers": f"127.0.0.1:{port}", "auto_offset_reset": "earliest"}
if login:
    names = ["sasl_mechanism", "sasl_plain_username", "sasl_plain_password"]
    settings.update(zip(names, login), security_protocol="SASL_PLAINTEXT")
consumer = KafkaConsumer(**settings)
consumer.assign([TopicPartition(topic, 0)])
for record in consumer:
    print(record.offset, flush=True)
    if record.offset >= int(last):
        break
