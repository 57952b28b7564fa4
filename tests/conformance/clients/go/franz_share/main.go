// A franz-go share consumer that writes what it does to a journal. The arguments are described in
// tests/integration/clients/share_groups/jobs.py.
package main

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

const (
	slow  = 3 * time.Second
	pause = 200 * time.Millisecond
)

var events = map[kgo.AckStatus]string{
	kgo.AckAccept:  "accepted",
	kgo.AckRelease: "released",
	kgo.AckReject:  "rejected",
	kgo.AckRenew:   "renewed",
}

type member struct {
	journal    *os.File
	name       string
	isExplicit bool
	client     *kgo.Client
	// The callback names no offsets, so one refusal puts a whole round in doubt.
	refused atomic.Bool
}

func main() {
	journal, err := os.OpenFile(os.Args[1], os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		log.Fatal(err)
	}
	m := &member{journal: journal, name: os.Args[2], isExplicit: os.Args[6] == "explicit"}
	options := []kgo.Opt{
		kgo.SeedBrokers(strings.Split(os.Args[3], ",")...),
		kgo.ClientID(m.name),
		kgo.ShareGroup(os.Args[4]),
		kgo.ConsumeTopics(os.Args[5]),
		kgo.ShareAckCallback(m.noteAnswers),
		kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil)),
	}
	if os.Args[7] == "record_limit" {
		options = append(options, kgo.ShareMaxRecords(2), kgo.ShareMaxRecordsStrict())
	}
	if m.client, err = kgo.NewClient(options...); err != nil {
		log.Fatal(err)
	}
	defer m.client.Close()
	running, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	for running.Err() == nil {
		m.consume(running)
	}
}

func (m *member) consume(running context.Context) {
	jobs := m.client.PollFetches(running).Records()
	end := time.Now()
	for _, job := range jobs {
		m.note("got", job)
		if m.isExplicit && bytes.HasPrefix(job.Value, []byte("slow")) {
			end = time.Now().Add(slow)
		}
	}
	for ; time.Now().Before(end); time.Sleep(pause) {
		m.acknowledge(running, jobs, func(*kgo.Record) kgo.AckStatus { return kgo.AckRenew })
	}
	m.acknowledge(running, jobs, m.verdict)
}

func (m *member) verdict(job *kgo.Record) kgo.AckStatus {
	switch {
	case m.isExplicit && bytes.HasPrefix(job.Value, []byte("flaky")) && job.DeliveryCount() == 1:
		return kgo.AckRelease
	case m.isExplicit && bytes.HasPrefix(job.Value, []byte("bad")):
		return kgo.AckReject
	}
	return kgo.AckAccept
}

func (m *member) acknowledge(running context.Context, jobs []*kgo.Record, verdict func(*kgo.Record) kgo.AckStatus) {
	m.refused.Store(false)
	for _, job := range jobs {
		job.Ack(verdict(job))
	}
	if m.client.FlushAcks(running) == nil && !m.refused.Load() {
		for _, job := range jobs {
			m.note(events[verdict(job)], job)
		}
	}
}

func (m *member) noteAnswers(_ *kgo.Client, results kgo.ShareAckResults) {
	if err := results.Error(); err != nil {
		log.Print(err)
		m.refused.Store(true)
	}
}

func (m *member) note(event string, job *kgo.Record) {
	_, err := fmt.Fprintf(m.journal, "%s %s %d %d %s\n", m.name, event, job.Offset, job.DeliveryCount(), job.Value)
	if err != nil {
		log.Fatal(err)
	}
}
