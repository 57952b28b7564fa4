// Runs Kafka's ProducerPerformance again and again in one JVM, so that the client is warm too and
// eight producers do not mean eight JVMs.
//
// Each line of input is a number of threads and then the tool's arguments, separated by tabs.
// The answer is "done" or "failed", once every thread has closed its producer.

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.util.Arrays;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.kafka.tools.ProducerPerformance;

public class ProducerHost {
    public static void main(String[] unused) throws Exception {
        PrintStream answers = System.out;
        System.setOut(System.err);
        BufferedReader requests = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = requests.readLine()) != null; ) {
            String[] words = line.split("\t");
            String[] arguments = Arrays.copyOfRange(words, 1, words.length);
            AtomicBoolean failed = new AtomicBoolean();
            Thread[] threads = new Thread[Integer.parseInt(words[0])];
            for (int i = 0; i < threads.length; i++) {
                threads[i] = new Thread(() -> {
                    try {
                        ProducerPerformance.main(arguments);
                    } catch (Throwable error) {
                        error.printStackTrace();
                        failed.set(true);
                    }
                });
                threads[i].start();
            }
            for (Thread thread : threads) {
                thread.join();
            }
            answers.println(failed.get() ? "failed" : "done");
            answers.flush();
        }
    }
}
