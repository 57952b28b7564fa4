<!-- MirrorMaker, in the newest release whose jar could be fetched. It does not run on the jars of
     another release, so `make kafka` copies its own to .kafka/libs/mirror-maker. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>floodmark</groupId>
  <artifactId>mirror-maker</artifactId>
  <version>0</version>
  <packaging>pom</packaging>
  <properties>
    <kafka.version>4.3.2</kafka.version>
  </properties>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>connect-mirror</artifactId>
      <version>${kafka.version}</version>
    </dependency>
    <!-- Without a binding, Kafka logs nothing, not even why it failed to start. -->
    <dependency>
      <groupId>org.apache.logging.log4j</groupId>
      <artifactId>log4j-slf4j-impl</artifactId>
      <version>2.25.3</version>
    </dependency>
  </dependencies>
  <build>
    <plugins>
      <plugin>
        <artifactId>maven-dependency-plugin</artifactId>
        <configuration>
          <outputDirectory>${outputDirectory}/mirror-maker</outputDirectory>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>
