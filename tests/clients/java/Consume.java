import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.zip.CRC32C;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/**
 * Consume BOOTSTRAP TOPIC [SETTING=VALUE...] obeys lines from standard input.
 *
 * <pre>
 * read ISOLATION earliest|offset=N|time=T    every field up to the end, then "done"
 * follow ISOLATION COUNT                     "PARTITION OFFSET ID" as a group member, then commits
 * </pre>
 */
public final class Consume {
    static Properties settings(String[] args) {
        Properties settings = new Properties();
        settings.put("bootstrap.servers", args[0]);
        for (int at = 2; at < args.length; at++) {
            String[] pair = args[at].split("=", 2);
            (pair[0].startsWith("jdk.") ? System.getProperties() : settings).put(pair[0], pair[1]);
        }
        return settings;
    }

    public static void main(String[] args) throws Exception {
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            String[] words = line.split(" ");
            Properties settings = settings(args);
            settings.put("isolation.level", words[1]);
            settings.putIfAbsent("auto.offset.reset", words[0].equals("read") ? "none" : "earliest");
            try (var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
                if (words[0].equals("read")) {
                    read(consumer, args[1], words[2].split("="));
                } else {
                    follow(consumer, args[1], Long.parseLong(words[2]));
                }
            }
            System.out.println("done");
        }
    }

    private static void read(KafkaConsumer<byte[], byte[]> consumer, String topic, String[] start) {
        List<TopicPartition> partitions =
                consumer.partitionsFor(topic).stream().map(info -> new TopicPartition(topic, info.partition())).toList();
        consumer.assign(partitions);
        Map<TopicPartition, Long> ends = consumer.endOffsets(partitions);
        consumer.seekToBeginning(partitions);
        if (start[0].equals("offset")) {
            partitions.forEach(partition -> consumer.seek(partition, Long.parseLong(start[1])));
        } else if (start[0].equals("time")) {
            Map<TopicPartition, Long> times = new HashMap<>();
            partitions.forEach(partition -> times.put(partition, Long.parseLong(start[1])));
            consumer.offsetsForTimes(times).forEach((partition, found) -> consumer.seek(partition, found.offset()));
        }
        StringBuilder out = new StringBuilder();
        while (partitions.stream().anyMatch(partition -> consumer.position(partition) < ends.get(partition))) {
            for (ConsumerRecord<byte[], byte[]> record : consumer.poll(Duration.ofMillis(200))) {
                out.append(brief(record) + " " + record.timestamp() + " " + digest(record.key()) + " " + digest(record.value()));
                for (Header header : record.headers()) {
                    out.append(" " + header.key() + "=" + digest(header.value()));
                }
                out.append('\n');
            }
        }
        System.out.print(out);
    }

    private static void follow(KafkaConsumer<byte[], byte[]> consumer, String topic, long count) {
        consumer.subscribe(List.of(topic));
        while (count > 0) {
            StringBuilder out = new StringBuilder();
            for (ConsumerRecord<byte[], byte[]> record : consumer.poll(Duration.ofMillis(200))) {
                out.append(brief(record)).append('\n');
                count--;
            }
            System.out.print(out);
        }
        consumer.commitSync();
    }

    private static String brief(ConsumerRecord<byte[], byte[]> record) {
        String value = record.value() == null ? "null" : new String(record.value(), 0, 20, StandardCharsets.UTF_8);
        return record.partition() + " " + record.offset() + " " + value;
    }

    private static long digest(byte[] bytes) {
        CRC32C crc = new CRC32C();
        if (bytes == null) {
            return -1;
        }
        crc.update(bytes);
        return crc.getValue();
    }
}
