package main

import (
	"log"

	"github.com/IBM/sarama"
)

func readWithSarama(c command) {
	config := sarama.NewConfig()
	config.Consumer.Return.Errors = true
	config.Metadata.Full = false
	if c.committed {
		config.Consumer.IsolationLevel = sarama.ReadCommitted
	}
	client, err := sarama.NewClient([]string{c.bootstrap}, config)
	check(err)
	start := sarama.OffsetOldest
	switch c.startKind {
	case "offset":
		start = c.start
	case "time":
		start, err = client.GetOffset(c.topic, c.partition, c.start)
		check(err)
	}
	consumer, err := sarama.NewConsumerFromClient(client)
	check(err)
	partition, err := consumer.ConsumePartition(c.topic, c.partition, start)
	check(err)
	// Sarama retries after these. When it gives up, as on an offset out of range, it closes Messages.
	go func() {
		for err := range partition.Errors() {
			log.Print(err)
		}
	}()
	for fetched := range partition.Messages() {
		r := record{offset: fetched.Offset, timestamp: fetched.Timestamp, key: fetched.Key, value: fetched.Value}
		for _, h := range fetched.Headers {
			r.headers = append(r.headers, header{string(h.Key), h.Value})
		}
		r.print()
		if r.offset >= c.last {
			// Closing waits for a long poll, which the next read need not do.
			go func() {
				partition.Close()
				client.Close()
			}()
			return
		}
	}
	log.Fatal("the partition's consumer gave up")
}
