// Runs share groups of KafkaShareConsumers, one after another in one JVM, so that the client is
// warm too. The consumers have their default settings, so each poll accepts the last one's records.
//
// A run begins with a line of the bootstrap address, the group, the topic, the number of consumers
// and the number of records in the topic, separated by tabs. The consumers join, and wait for a
// line with a number of seconds. Once that time or the topic has run out, and the broker has answered
// every acceptance, the answer is the number of records. A second answer, "closed", says that the
// consumers have left. On an error, the JVM exits.

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

public class QueueHost {
    static final Duration POLL = Duration.ofMillis(20);

    final CountDownLatch started = new CountDownLatch(1);
    final CountDownLatch drained = new CountDownLatch(1);
    final CountDownLatch committed;
    final AtomicLong taken = new AtomicLong();
    final List<Thread> threads = new ArrayList<>();
    final long records;
    volatile boolean isOver;

    public static void main(String[] unused) throws Exception {
        PrintStream answers = System.out;
        System.setOut(System.err);
        BufferedReader requests = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = requests.readLine()) != null; ) {
            QueueHost run = new QueueHost(line.split("\t"));
            long milliseconds = (long) (Double.parseDouble(requests.readLine()) * 1000);
            run.started.countDown();
            run.drained.await(milliseconds, TimeUnit.MILLISECONDS);
            run.isOver = true;
            run.committed.await();
            answers.println(run.taken);
            for (Thread thread : run.threads) {
                thread.join();
            }
            answers.println("closed");
        }
    }

    QueueHost(String[] words) {
        int consumers = Integer.parseInt(words[3]);
        records = Long.parseLong(words[4]);
        committed = new CountDownLatch(consumers);
        for (int i = 0; i < consumers; i++) {
            threads.add(new Thread(() -> consume(Map.of("bootstrap.servers", words[0], "group.id", words[1]), words[2])));
            threads.get(i).start();
        }
    }

    void consume(Map<String, Object> config, String topic) {
        var bytes = new ByteArrayDeserializer();
        try (var consumer = new KafkaShareConsumer<>(config, bytes, bytes)) {
            consumer.setAcknowledgementCommitCallback((offsets, error) -> {
                if (error != null) {
                    fail(error);
                }
            });
            consumer.subscribe(List.of(topic));
            take(consumer, Duration.ZERO); // It joins only once it has been polled.
            started.await();
            while (!isOver) {
                take(consumer, POLL);
            }
            consumer.commitSync().values().forEach(error -> error.ifPresent(QueueHost::fail));
            committed.countDown();
        } catch (Throwable error) {
            fail(error);
        }
    }

    void take(KafkaShareConsumer<?, ?> consumer, Duration timeout) {
        if (taken.addAndGet(consumer.poll(timeout).count()) >= records) {
            drained.countDown();
        }
    }

    static void fail(Throwable error) {
        error.printStackTrace();
        System.exit(1);
    }
}
