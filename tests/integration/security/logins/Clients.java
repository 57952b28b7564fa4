import java.io.FileInputStream;
import java.io.FileReader;
import java.security.cert.CertificateFactory;
import java.security.cert.X509Certificate;
import java.time.Duration;
import java.util.List;
import java.util.Properties;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Prints a certificate's subject, makes a round trip for each settings file, and adds a user. */
public class Clients {
    public static void main(String[] arguments) throws Exception {
        var file = new FileInputStream(arguments[0]);
        var certificate = (X509Certificate) CertificateFactory.getInstance("X.509").generateCertificate(file);
        System.out.write((certificate.getSubjectX500Principal().getName() + "\n").getBytes("UTF-8"));
        var settings = new Properties();
        for (int index = 1; index < arguments.length; index++) {
            settings = new Properties();
            settings.load(new FileReader(arguments[index]));
            roundTrip(settings, "java-" + index);
        }
        org.apache.kafka.tools.ConfigCommand.main(new String[] {
            "--bootstrap-server", settings.getProperty("bootstrap.servers"),
            "--command-config", arguments[arguments.length - 1],
            "--alter", "--entity-type", "users", "--entity-name", "duke",
            "--add-config", "SCRAM-SHA-256=[iterations=4096,password=hush-duke]"});
    }

    static void roundTrip(Properties settings, String topic) throws Exception {
        try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
            producer.send(new ProducerRecord<>(topic, "read " + topic)).get();
        }
        settings.putAll(java.util.Map.of("group.id", topic, "auto.offset.reset", "earliest", "fetch.max.wait.ms", "10"));
        try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(List.of(topic));
            System.out.println(consumer.poll(Duration.ofSeconds(60)).iterator().next().value());
        }
    }
}
