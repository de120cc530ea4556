package main

import (
	"context"
	"errors"
	"log"
	"strings"
	"time"

	"github.com/segmentio/kafka-go"
)

func readWithKafkaGo(c command) {
	isolation := kafka.ReadUncommitted
	if c.committed {
		isolation = kafka.ReadCommitted
	}
	reader := kafka.NewReader(kafka.ReaderConfig{
		Brokers:               []string{c.bootstrap},
		Topic:                 c.topic,
		Partition:             int(c.partition),
		IsolationLevel:        isolation,
		MaxWait:               2 * time.Second,
		ReadLagInterval:       -1,
		OffsetOutOfRangeError: true,
		ErrorLogger:           kafka.LoggerFunc(failOnSkip),
	})
	// Closing waits for a long poll, which the next read need not do.
	defer func() { go reader.Close() }()
	switch c.startKind {
	case "offset":
		check(reader.SetOffset(c.start))
	case "time":
		check(reader.SetOffsetAt(context.Background(), time.UnixMilli(c.start)))
	}
	for {
		fetched, err := reader.ReadMessage(context.Background())
		// The Reader hands retriable errors to the application, and goes on by itself.
		var code kafka.Error
		if errors.As(err, &code) && code.Temporary() {
			log.Print(err)
			continue
		}
		check(err)
		r := record{offset: fetched.Offset, timestamp: fetched.Time, key: fetched.Key, value: fetched.Value}
		for _, h := range fetched.Headers {
			r.headers = append(r.headers, header{h.Key, h.Value})
		}
		r.print()
		if r.offset >= c.last {
			return
		}
	}
}

// No setting stops the Reader from skipping to the log's start, but it does log a skip in mid-read.
func failOnSkip(format string, arguments ...any) {
	if strings.Contains(format, "skipping from offset") {
		log.Fatalf(format, arguments...)
	}
	log.Printf(format, arguments...)
}
