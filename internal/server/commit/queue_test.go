package commit

import (
	"slices"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
)

func TestFurtherWritersStartOnlyForLargeCommits(t *testing.T) {
	t.Parallel()
	q := newQueue(4, limits.Default)
	var sizes []int
	for i := 1; i <= 200; i++ {
		if _, writer := q.add(&call{}, []Job{{Key: store.Key{byte(i)}}}); writer {
			updates, _ := q.take(nil)
			sizes = append(sizes, len(updates))
		}
	}
	if want := []int{1, 1, 49, 73}; !slices.Equal(sizes, want) {
		t.Errorf("the size of each writer's commit: got %v, want %v", sizes, want)
	}
}

func TestAnsweredJobsLeaveNoKeyBehind(t *testing.T) {
	t.Parallel()
	q, caller := newQueue(1, limits.Default), &call{done: make(chan struct{})}
	q.add(caller, make([]Job, 2))
	updates, _ := q.take(nil)
	q.release([]*update{&updates[0]})
	<-caller.done
	if len(q.keys) > 0 || q.Len() > 0 {
		t.Errorf("%d keys and %d jobs are left", len(q.keys), q.Len())
	}
}

func TestCacheIsBounded(t *testing.T) {
	t.Parallel()
	var c cache
	const written = 1000
	for i := range 20_000 {
		c.put(store.Key{byte(i), byte(i >> 8)}, ledger.Record{Operation: &pb.Operation{State: pb.State_STATE_PROCESSING}}, written)
	}
	if held := (len(c.young) + len(c.old)) * written; held == 0 || held > maxCacheBytes/2 {
		t.Errorf("the cache holds %d bytes of records", held)
	}
}

func TestLargeWritesHoldUpNoSmallOne(t *testing.T) {
	t.Parallel()
	q := newQueue(1, limits.Default)
	for i := range 20 {
		q.add(&call{}, []Job{{Key: store.Key{byte(i)}, priority: priorityRunning, size: limits.CommitBytes / 2}})
	}
	q.add(&call{}, []Job{{Key: store.Key{20}, priority: priorityOpening, size: 100}})
	updates, _ := q.take(nil)
	var keys []byte
	for _, u := range updates {
		keys = append(keys, u.waiting.key[0])
	}
	if want := []byte{0, 1, 20}; !slices.Equal(keys, want) {
		t.Errorf("the first commit: got %v, want %v", keys, want)
	}
}
