// Reads a topic with franz-go from its earliest offset, as a member of a group, and prints
// "partition offset value" for each record until it is stopped.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/twmb/franz-go/pkg/kgo"
)

func main() {
	if len(os.Args) != 5 {
		log.Fatal("usage: franz BOOTSTRAP TOPIC GROUP read_committed|read_uncommitted")
	}
	isolation := kgo.ReadUncommitted()
	if os.Args[4] == "read_committed" {
		isolation = kgo.ReadCommitted()
	}
	client, err := kgo.NewClient(
		kgo.SeedBrokers(os.Args[1]),
		kgo.ConsumeTopics(os.Args[2]),
		kgo.ConsumerGroup(os.Args[3]),
		kgo.ClientID(os.Args[3]),
		kgo.FetchIsolationLevel(isolation),
	)
	if err != nil {
		log.Fatal(err)
	}
	for {
		fetches := client.PollFetches(context.Background())
		fetches.EachError(func(_ string, partition int32, err error) {
			log.Printf("partition %d: %v", partition, err)
		})
		fetches.EachRecord(func(record *kgo.Record) {
			fmt.Printf("%d %d %.20s\n", record.Partition, record.Offset, record.Value)
		})
	}
}
