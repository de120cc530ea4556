package main

import (
	"context"

	"github.com/twmb/franz-go/pkg/kgo"
)

func readWithFranz(c command) {
	start := kgo.NoResetOffset().AtStart()
	switch c.startKind {
	case "offset":
		start = kgo.NoResetOffset().At(c.start)
	case "time":
		start = kgo.NoResetOffset().AfterMilli(c.start)
	}
	isolation := kgo.ReadUncommitted()
	if c.committed {
		isolation = kgo.ReadCommitted()
	}
	client, err := kgo.NewClient(
		kgo.SeedBrokers(c.bootstrap),
		kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{c.topic: {c.partition: start}}),
		kgo.ConsumeResetOffset(kgo.NoResetOffset()),
		kgo.FetchIsolationLevel(isolation),
	)
	check(err)
	// Closing can wait for a long poll, which the next read need not do.
	defer func() { go client.Close() }()
	for {
		fetches := client.PollFetches(context.Background())
		for fetched := range fetches.RecordsAll() {
			r := record{offset: fetched.Offset, timestamp: fetched.Timestamp, key: fetched.Key, value: fetched.Value}
			for _, h := range fetched.Headers {
				r.headers = append(r.headers, header{h.Key, h.Value})
			}
			r.print()
			if r.offset >= c.last {
				return
			}
		}
		check(fetches.Err())
	}
}
