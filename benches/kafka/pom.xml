<?xml version="1.0" encoding="UTF-8"?>
<!-- Only lists the jar that holds Kafka's LocalTieredStorage; scripts/bench copies it. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>frostline</groupId>
  <artifactId>bench-tools</artifactId>
  <version>0</version>
  <!-- scripts/bench sets ${kafka} to the version in tests/clients/java/pom.xml. -->
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka-storage</artifactId>
      <version>${kafka}</version>
      <classifier>test-fixtures</classifier>
    </dependency>
  </dependencies>
</project>
