import java.io.FileOutputStream;
import java.io.IOException;
import java.time.Duration;
import java.time.Instant;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import org.apache.kafka.clients.consumer.AcknowledgeType;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.common.serialization.StringDeserializer;

/**
 * A share consumer that writes what it does to a journal. The arguments are described in
 * tests/integration/clients/share_groups/jobs.py.
 */
public record JavaShare(FileOutputStream journal, String name, boolean isExplicit) {
    private static final Duration SLOW = Duration.ofSeconds(3);
    private static final Duration PAUSE = Duration.ofMillis(200);
    private static final Map<AcknowledgeType, String> EVENTS = Map.of(
        AcknowledgeType.ACCEPT, "accepted",
        AcknowledgeType.RELEASE, "released",
        AcknowledgeType.REJECT, "rejected",
        AcknowledgeType.RENEW, "renewed");
    /** By offset, when each slow job will be done. A poll returns a renewed record again. */
    private static final Map<Long, Instant> underWay = new HashMap<>();
    private static volatile boolean stopping;

    public static void main(String[] arguments) throws Exception {
        var journal = new FileOutputStream(arguments[0], true);
        var member = new JavaShare(journal, arguments[1], arguments[5].equals("explicit"));
        var config = new HashMap<String, Object>();
        config.put("client.id", member.name);
        config.put("bootstrap.servers", arguments[2]);
        config.put("group.id", arguments[3]);
        config.put("share.acknowledgement.mode", arguments[5]);
        config.put("share.acquire.mode", arguments[6]);
        if (arguments[6].equals("record_limit")) {
            config.put("max.poll.records", 2);
        }

        var closed = new CompletableFuture<Void>();
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            stopping = true;
            closed.join();
        }));
        var text = new StringDeserializer();
        try (var consumer = new KafkaShareConsumer<>(config, text, text)) {
            consumer.subscribe(List.of(arguments[4]));
            while (!stopping) {
                member.consume(consumer);
            }
        } finally {
            closed.complete(null);
        }
    }

    private void consume(KafkaShareConsumer<String, String> consumer) throws Exception {
        var verdicts = new LinkedHashMap<ConsumerRecord<String, String>, AcknowledgeType>();
        for (var job : consumer.poll(PAUSE)) {
            if (!underWay.containsKey(job.offset())) {
                note("got", job);
            }
            verdicts.put(job, isExplicit ? verdict(job) : AcknowledgeType.ACCEPT);
            if (isExplicit) {
                consumer.acknowledge(job, verdicts.get(job));
            }
        }
        if (verdicts.isEmpty()) {
            return;
        }
        var errors = List.copyOf(consumer.commitSync().values());
        if (!errors.equals(List.of(Optional.empty()))) {
            System.err.println(errors);
            return;
        }
        for (var entry : verdicts.entrySet()) {
            note(EVENTS.get(entry.getValue()), entry.getKey());
        }
        if (!underWay.isEmpty()) {
            Thread.sleep(PAUSE.toMillis());
        }
    }

    private static AcknowledgeType verdict(ConsumerRecord<String, String> job) {
        if (job.value().startsWith("slow")) {
            if (underWay.computeIfAbsent(job.offset(), offset -> Instant.now().plus(SLOW)).isAfter(Instant.now())) {
                return AcknowledgeType.RENEW;
            }
            underWay.remove(job.offset());
        }
        if (job.value().startsWith("flaky") && job.deliveryCount().get() == 1) {
            return AcknowledgeType.RELEASE;
        }
        return job.value().startsWith("bad") ? AcknowledgeType.REJECT : AcknowledgeType.ACCEPT;
    }

    private void note(String event, ConsumerRecord<String, String> job) throws IOException {
        var line = "%s %s %d %d %s\n".formatted(name, event, job.offset(), job.deliveryCount().get(), job.value());
        journal.write(line.getBytes());
    }
}
