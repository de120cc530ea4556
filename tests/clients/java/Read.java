import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.zip.CRC32;
import org.apache.kafka.clients.consumer.CloseOptions;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/**
 * Reads partitions with Kafka's own consumer. tests/support/readers.rs describes the commands and
 * the output. Any failure ends the process.
 */
public final class Read {
    public static void main(String[] args) throws Exception {
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            String[] words = line.split(" ");
            Properties settings = new Properties();
            settings.put("bootstrap.servers", words[0]);
            settings.put("isolation.level", words[3]);
            settings.put("auto.offset.reset", "none");
            var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
            seek(consumer, new TopicPartition(words[1], Integer.parseInt(words[2])), words[4], Long.parseLong(words[5]));
            printUntil(consumer, Long.parseLong(words[6]));
            // An orderly close waits for a long poll.
            consumer.close(CloseOptions.timeout(Duration.ZERO));
        }
    }

    private static void seek(KafkaConsumer<byte[], byte[]> consumer, TopicPartition partition, String kind, long start) {
        consumer.assign(List.of(partition));
        switch (kind) {
            case "offset" -> consumer.seek(partition, start);
            case "time" -> consumer.seek(partition, consumer.offsetsForTimes(Map.of(partition, start)).get(partition).offset());
            default -> consumer.seekToBeginning(List.of(partition));
        }
    }

    private static void printUntil(KafkaConsumer<byte[], byte[]> consumer, long last) {
        while (true) {
            for (ConsumerRecord<byte[], byte[]> record : consumer.poll(Duration.ofSeconds(1))) {
                StringBuilder line = new StringBuilder();
                line.append(record.offset() + " " + record.timestamp() + " " + hex(record.key()) + " " + digest(record.value()));
                for (Header header : record.headers()) {
                    line.append(" " + hex(header.key().getBytes(StandardCharsets.UTF_8)) + "=" + hex(header.value()));
                }
                System.out.println(line);
                if (record.offset() >= last) {
                    return;
                }
            }
        }
    }

    private static String hex(byte[] bytes) {
        return bytes == null ? "-" : "x" + HexFormat.of().formatHex(bytes);
    }

    private static String digest(byte[] bytes) {
        if (bytes == null) {
            return "-";
        }
        CRC32 crc = new CRC32();
        crc.update(bytes);
        return Long.toString(crc.getValue());
    }
}
