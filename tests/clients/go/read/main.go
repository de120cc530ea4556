// Reads partitions with one of three Go clients. tests/support/readers.rs describes the commands
// and the output. Any failure ends the process.
package main

import (
	"bufio"
	"fmt"
	"hash/crc32"
	"log"
	"os"
	"time"
)

type command struct {
	bootstrap string
	topic     string
	partition int32
	committed bool
	// "earliest", "offset" or "time"
	startKind string
	start     int64
	last      int64
}

type header struct {
	name  string
	value []byte
}

type record struct {
	offset    int64
	timestamp time.Time
	key       []byte
	value     []byte
	headers   []header
}

var clients = map[string]func(command){
	"franz-go": readWithFranz,
	"sarama":   readWithSarama,
	"kafka-go": readWithKafkaGo,
}

func main() {
	if len(os.Args) != 2 || clients[os.Args[1]] == nil {
		log.Fatal("usage: read franz-go|sarama|kafka-go")
	}
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		var c command
		var isolation string
		_, err := fmt.Sscan(input.Text(), &c.bootstrap, &c.topic, &c.partition, &isolation, &c.startKind, &c.start, &c.last)
		check(err)
		c.committed = isolation == "read_committed"
		clients[os.Args[1]](c)
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func (r record) print() {
	digest := "-"
	if r.value != nil {
		digest = fmt.Sprint(crc32.ChecksumIEEE(r.value))
	}
	line := fmt.Sprintf("%d %d %s %s", r.offset, r.timestamp.UnixMilli(), hex(r.key), digest)
	for _, h := range r.headers {
		line += fmt.Sprintf(" x%x=%s", h.name, hex(h.value))
	}
	fmt.Println(line)
}

func hex(bytes []byte) string {
	if bytes == nil {
		return "-"
	}
	return fmt.Sprintf("x%x", bytes)
}
