import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Base64;
import java.util.HashMap;
import java.util.Map;
import java.util.Properties;
import java.util.Random;
import java.util.concurrent.Future;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * Produce BOOTSTRAP TOPIC [SETTING=VALUE...] obeys lines from standard input, and prints "done"
 * after each. A producer is named CODEC, or CODEC/TRANSACTIONAL_ID.
 *
 * <pre>
 * send PRODUCER PARTITIONS COUNT BYTES    prints "PARTITION OFFSET ID" for each acknowledged record
 * put PRODUCER FIRST COUNT BYTES          the keys "user-FIRST" and up; with 0 bytes, tombstones
 * begin|commit|abort PRODUCER
 * </pre>
 */
public final class Produce {
    private static final Random RANDOM = new Random(1);
    private static long sent = 0;

    public static void main(String[] args) throws Exception {
        Map<String, KafkaProducer<byte[], byte[]>> producers = new HashMap<>();
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            String[] words = line.split(" ");
            KafkaProducer<byte[], byte[]> producer = producers.computeIfAbsent(words[1], name -> open(name, args));
            switch (words[0]) {
                case "begin" -> producer.beginTransaction();
                case "commit" -> producer.commitTransaction();
                case "abort" -> producer.abortTransaction();
                case "put" -> put(producer, args[1], words);
                default -> send(producer, args[1], words);
            }
            System.out.println("done");
        }
        Runtime.getRuntime().halt(0);
    }

    private static KafkaProducer<byte[], byte[]> open(String name, String[] args) {
        Properties settings = Consume.settings(args);
        String[] parts = name.split("/");
        settings.put("compression.type", parts[0]);
        settings.putIfAbsent("batch.size", "200000");
        if (parts.length > 1) {
            settings.put("transactional.id", parts[1]);
            settings.put("transaction.timeout.ms", "900000");
        }
        var producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
        if (parts.length > 1) {
            producer.initTransactions();
        }
        return producer;
    }

    private static void put(KafkaProducer<byte[], byte[]> producer, String topic, String[] words) throws Exception {
        int first = Integer.parseInt(words[2]);
        int bytes = Integer.parseInt(words[4]);
        var sends = new ArrayList<Future<?>>();
        for (int number = first; number < first + Integer.parseInt(words[3]); number++) {
            String key = String.format("user-%05d", number);
            String value = key + "=" + sent++ + ".".repeat(bytes);
            sends.add(producer.send(new ProducerRecord<>(
                    topic, key.getBytes(StandardCharsets.UTF_8), bytes == 0 ? null : value.getBytes(StandardCharsets.UTF_8))));
        }
        for (Future<?> send : sends) {
            send.get();
        }
    }

    private static void send(KafkaProducer<byte[], byte[]> producer, String topic, String[] words) {
        byte[] noise = new byte[Integer.parseInt(words[4]) * 3 / 4];
        StringBuffer acknowledged = new StringBuffer();
        for (int left = Integer.parseInt(words[3]); left > 0; left--) {
            long number = sent++;
            String id = String.format("%020d", number);
            RANDOM.nextBytes(noise);
            byte[] value = (id + Base64.getEncoder().encodeToString(noise)).getBytes(StandardCharsets.UTF_8);
            byte[] key = number % 7 == 0 ? null : ("k" + number % 100).getBytes(StandardCharsets.UTF_8);
            var record = new ProducerRecord<>(topic, (int) (number % Integer.parseInt(words[2])), key, value);
            if (number % 5 == 0) {
                record.headers().add("trace", key).add("trace", id.getBytes(StandardCharsets.UTF_8));
            }
            producer.send(record, (place, error) -> {
                if (error != null) {
                    error.printStackTrace();
                    Runtime.getRuntime().halt(1);
                }
                acknowledged.append(place.partition() + " " + place.offset() + " " + id + "\n");
            });
        }
        producer.flush();
        System.out.print(acknowledged);
    }
}
