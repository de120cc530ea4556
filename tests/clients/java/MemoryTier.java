import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteResourceNotFoundException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;

/** A plugin for Kafka's own tiered storage that keeps segments in the broker's memory. */
public final class MemoryTier implements RemoteStorageManager {
    private final Map<String, byte[]> objects = new ConcurrentHashMap<>();

    private static String key(RemoteLogSegmentMetadata segment, Object part) {
        return segment.remoteLogSegmentId().id() + "/" + part;
    }

    private byte[] get(RemoteLogSegmentMetadata segment, Object part) throws RemoteStorageException {
        byte[] bytes = objects.get(key(segment, part));
        if (bytes == null) {
            throw new RemoteResourceNotFoundException(key(segment, part));
        }
        return bytes;
    }

    @Override
    public Optional<RemoteLogSegmentMetadata.CustomMetadata> copyLogSegmentData(
            RemoteLogSegmentMetadata segment, LogSegmentData data) throws RemoteStorageException {
        ByteBuffer epochs = data.leaderEpochIndex().duplicate();
        byte[] epochBytes = new byte[epochs.remaining()];
        epochs.get(epochBytes);
        try {
            objects.put(key(segment, "log"), Files.readAllBytes(data.logSegment()));
            objects.put(key(segment, IndexType.OFFSET), Files.readAllBytes(data.offsetIndex()));
            objects.put(key(segment, IndexType.TIMESTAMP), Files.readAllBytes(data.timeIndex()));
            objects.put(key(segment, IndexType.LEADER_EPOCH), epochBytes);
        } catch (IOException cause) {
            throw new RemoteStorageException(cause);
        }
        return Optional.empty();
    }

    @Override
    public InputStream fetchLogSegment(RemoteLogSegmentMetadata segment, int start) throws RemoteStorageException {
        return fetchLogSegment(segment, start, segment.segmentSizeInBytes() - 1);
    }

    @Override
    public InputStream fetchLogSegment(RemoteLogSegmentMetadata segment, int start, int end) throws RemoteStorageException {
        return new ByteArrayInputStream(get(segment, "log"), start, end - start + 1);
    }

    @Override
    public InputStream fetchIndex(RemoteLogSegmentMetadata segment, IndexType type) throws RemoteStorageException {
        return new ByteArrayInputStream(get(segment, type));
    }

    @Override
    public void deleteLogSegmentData(RemoteLogSegmentMetadata segment) {}

    @Override
    public void configure(Map<String, ?> settings) {}

    @Override
    public void close() {}
}
