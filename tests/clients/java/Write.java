import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.Future;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * Write BOOTSTRAP TOPIC,TOPIC... writes the records that it is given to every one of the topics.
 * It obeys lines from standard input, and prints "done" after each. A producer is named CODEC, or
 * CODEC/TRANSACTIONAL_ID.
 *
 * <pre>
 * topics TOPIC,TOPIC...                changes the topics
 * send PRODUCER PARTITION RECORD...    one batch; prints its first offset in each topic
 * begin|commit|abort PRODUCER
 * </pre>
 *
 * A record is TIMESTAMP,KEY,VALUE[,HEADER=VALUE...], where "-" is null.
 */
public final class Write {
    private static final Map<String, KafkaProducer<byte[], byte[]>> PRODUCERS = new HashMap<>();

    public static void main(String[] args) throws Exception {
        String[] topics = args[1].split(",");
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            String[] words = line.split(" ");
            switch (words[0]) {
                case "topics" -> topics = words[1].split(",");
                case "begin" -> producer(args[0], words[1]).beginTransaction();
                case "commit" -> producer(args[0], words[1]).commitTransaction();
                case "abort" -> producer(args[0], words[1]).abortTransaction();
                default -> send(producer(args[0], words[1]), topics, words);
            }
            System.out.println("done");
        }
        Runtime.getRuntime().halt(0);
    }

    private static KafkaProducer<byte[], byte[]> producer(String bootstrap, String name) {
        return PRODUCERS.computeIfAbsent(name, absent -> open(bootstrap, name.split("/")));
    }

    private static KafkaProducer<byte[], byte[]> open(String bootstrap, String[] name) {
        boolean transactional = name.length > 1;
        Properties settings = new Properties();
        settings.put("bootstrap.servers", bootstrap);
        settings.put("compression.type", name[0]);
        // Only a flush sends, so that each command makes one batch.
        settings.put("linger.ms", "60000");
        settings.put("batch.size", "200000");
        settings.put("retry.backoff.ms", "20");
        // The cleaner leaves an idempotent producer's last batch behind as an empty one, which
        // kafka-go and kafkajs cannot read even from Kafka.
        settings.put("enable.idempotence", Boolean.toString(transactional));
        if (transactional) {
            settings.put("transactional.id", name[1]);
            settings.put("transaction.timeout.ms", "900000");
        }
        var producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
        if (transactional) {
            producer.initTransactions();
        }
        return producer;
    }

    private static void send(KafkaProducer<byte[], byte[]> producer, String[] topics, String[] words) throws Exception {
        int partition = Integer.parseInt(words[2]);
        var batches = new ArrayList<ArrayList<Future<RecordMetadata>>>();
        for (String topic : topics) {
            var batch = new ArrayList<Future<RecordMetadata>>();
            for (int at = 3; at < words.length; at++) {
                batch.add(producer.send(record(topic, partition, words[at].split(",", -1))));
            }
            batches.add(batch);
        }
        producer.flush();
        for (var batch : batches) {
            for (var sent : batch) {
                sent.get();
            }
            System.out.println(batch.get(0).get().offset());
        }
    }

    private static ProducerRecord<byte[], byte[]> record(String topic, int partition, String[] fields) {
        var record = new ProducerRecord<>(topic, partition, Long.parseLong(fields[0]), bytes(fields[1]), bytes(fields[2]));
        for (int at = 3; at < fields.length; at++) {
            String[] header = fields[at].split("=", 2);
            record.headers().add(header[0], bytes(header[1]));
        }
        return record;
    }

    private static byte[] bytes(String field) {
        return field.equals("-") ? null : field.getBytes(StandardCharsets.UTF_8);
    }
}
