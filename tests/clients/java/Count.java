import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Grouped;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.state.Stores;

/**
 * Count BOOTSTRAP TOPIC [SETTING=VALUE...] counts a topic's records exactly once, behind the
 * repartition topic "counter-all-repartition". It prints each value with the count so far.
 */
public final class Count {
  private Count() {}

  public static void main(String[] arguments) {
    Properties settings = new Properties();
    settings.put("bootstrap.servers", arguments[0]);
    settings.put("application.id", "counter");
    settings.put("processing.guarantee", "exactly_once_v2");
    settings.put("default.key.serde", Serdes.StringSerde.class);
    settings.put("default.value.serde", Serdes.StringSerde.class);
    settings.put("repartition.purge.interval.ms", "200");
    for (int nth = 2; nth < arguments.length; nth++) {
      String[] pair = arguments[nth].split("=", 2);
      settings.put(pair[0], pair[1]);
    }
    if (!settings.containsKey("group.protocol")) {
      settings.put("session.timeout.ms", "6000");
      settings.put("heartbeat.interval.ms", "1000");
    }

    StreamsBuilder builder = new StreamsBuilder();
    builder
        .<String, String>stream(arguments[1])
        .groupBy((key, value) -> "all", Grouped.as("all"))
        .aggregate(
            () -> "none 0",
            (key, value, before) -> value + " " + (Long.parseLong(before.split(" ")[1]) + 1),
            Materialized.<String, String>as(Stores.inMemoryKeyValueStore("counts")))
        .toStream()
        .foreach((key, count) -> System.out.println(count));
    KafkaStreams streams = new KafkaStreams(builder.build(), settings);
    Runtime.getRuntime().addShutdownHook(new Thread(streams::close));
    streams.start();
  }
}
