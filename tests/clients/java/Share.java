import java.time.Duration;
import java.util.List;
import java.util.Properties;
import org.apache.kafka.clients.consumer.AcknowledgeType;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/**
 * Share BOOTSTRAP TOPIC [SETTING=VALUE...] accepts "count" records as a member of a share group. It
 * first releases each odd offset once, and prints "PARTITION OFFSET DELIVERY" for every delivery.
 */
public final class Share {
    public static void main(String[] args) {
        Properties settings = Consume.settings(args);
        settings.put("share.acknowledgement.mode", "explicit");
        int left = Integer.parseInt((String) settings.remove("count"));
        try (var consumer = new KafkaShareConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            consumer.subscribe(List.of(args[1]));
            while (left > 0) {
                for (ConsumerRecord<byte[], byte[]> record : consumer.poll(Duration.ofMillis(200))) {
                    short delivery = record.deliveryCount().orElseThrow();
                    boolean releases = record.offset() % 2 == 1 && delivery == 1;
                    consumer.acknowledge(record, releases ? AcknowledgeType.RELEASE : AcknowledgeType.ACCEPT);
                    left -= releases ? 0 : 1;
                    System.out.println(record.partition() + " " + record.offset() + " " + delivery);
                }
                consumer.commitSync().values().forEach(error -> error.ifPresent(cause -> {
                    throw cause;
                }));
            }
        }
    }
}
