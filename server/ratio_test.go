package server

import (
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// withRatio gives charge a ratio, and no backoff or cooldown to wait for.
func withRatio(percent float64) func(*setup) {
	return func(s *setup) {
		a := s.Agreements[0]
		a.RetryRatioPercent, a.Backoff, a.Cooldown = &percent, &pb.Backoff{Initial: durationpb.New(0)}, durationpb.New(0)
		s.level = slog.LevelInfo
	}
}

// fleet is servers on one database, whose clocks stand at one time.
func fleet(t *testing.T, db string, size int, changes ...func(*setup)) (nodes []*node) {
	now := time.Now()
	for range size {
		n := start(t, db, changes...)
		n.db.frozen.Store(&now)
		nodes = append(nodes, n)
	}
	return nodes
}

func (n *node) ask(req *pb.RecordAttemptRequest) *pb.Answer {
	resp, err := n.RecordAttempt(n.t.Context(), req)
	if err != nil {
		n.t.Error(err)
	}
	return resp.GetAnswer()
}

// fail ends an attempt with a status, and asks for the next.
func (n *node) fail(id string, sent *pb.Answer, status string) *pb.Answer {
	req := sendRequest(id)
	req.Round, req.Ending = sent.GetRound(), &pb.Ending{Permit: sent.GetPermit(), Status: status}
	return n.ask(req)
}

func (n *node) open(count int, prefix string) (permits map[string]*pb.Answer) {
	permits = map[string]*pb.Answer{}
	for i := range count {
		id := fmt.Sprint(prefix, i)
		permits[id] = n.ask(sendRequest(id))
		equal(n.t, "a first attempt", permits[id].GetDecision(), pb.Decision_DECISION_SEND)
	}
	return permits
}

// retryAll fails the attempts at once, spread over the servers, and counts the retries that are granted.
func retryAll(nodes []*node, permits map[string]*pb.Answer) int32 {
	var (
		granted atomic.Int32
		calls   sync.WaitGroup
		turn    int
	)
	for id, sent := range permits {
		n := nodes[turn%len(nodes)]
		turn++
		calls.Go(func() {
			switch answer := n.fail(id, sent, "UNAVAILABLE"); {
			case answer.GetDecision() == pb.Decision_DECISION_SEND:
				granted.Add(1)
			case answer.GetState() != pb.State_STATE_NOT_APPLIED || answer.GetStopReason() != pb.StopReason_STOP_REASON_RETRY_RATIO:
				n.t.Errorf("a denied retry got %v", answer)
			}
		})
	}
	calls.Wait()
	return granted.Load()
}

func TestServersShareOneAllowanceOfRetries(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		nodes := fleet(t, db, 3, withRatio(50))
		permits, late := nodes[0].open(60, "a"), nodes[0].open(20, "late")
		equal(t, "Share", nodes[0].s.parts.Committer.Ratios.Share(t.Context()), nil)
		equal(t, "entries while nothing is retried", must(nodes[0].db.Last(t.Context(), "ratio/"+charge))(t).Position, 0)

		// These two have heard of no first attempt yet, so they have only what is always allowed, between them.
		equal(t, "retries", retryAll(nodes[1:], late), 10)
		equal(t, "Share", nodes[0].s.parts.Committer.Ratios.Share(t.Context()), nil)
		equal(t, "further retries", retryAll(nodes, permits), 30)

		started := start(t, db, withRatio(50))
		started.db.frozen.Store(new(nodes[0].db.Now()))
		equal(t, "retries after two more first attempts, on a new server", retryAll([]*node{started}, started.open(2, "new")), 1)

		started.db.ahead.Add(int64(10 * time.Second))
		equal(t, "retries once the window has passed", retryAll([]*node{started}, started.open(30, "later")), 15)
	})
}

func TestNewRatioHoldsBackTheRoundsOfOlderOperationsAndUsesNoneUp(t *testing.T) {
	t.Parallel()
	n := fleet(t, sqliteFile(t), 1, withRatio(0), func(s *setup) { s.Agreements[0].RetryRatioPercent, s.Agreements[0].MaxRounds = nil, 2 })[0]
	permits := n.open(12, "a")
	for id, sent := range permits {
		equal(t, "the state", n.fail(id, sent, "INTERNAL").GetState(), pb.State_STATE_NOT_APPLIED)
	}
	limited := agreement(charge, "orders", "payments")
	limited.RetryRatioPercent = new(0.0)
	must(n.RegisterSteps(t.Context(), propose(limited)))(t)

	var denied []string
	for id := range permits {
		if n.ask(sendRequest(id)).GetDecision() != pb.Decision_DECISION_SEND {
			denied = append(denied, id)
		}
	}
	equal(t, "denied rounds", len(denied), 2)
	commits := n.db.commits.Load()
	answer := n.ask(sendRequest(denied[0]))
	equal(t, "the decision", answer.GetDecision(), pb.Decision_DECISION_NOT_APPLIED)
	equal(t, "why", answer.GetStopReason(), pb.StopReason_STOP_REASON_RETRY_RATIO)
	equal(t, "the wait", answer.GetDuration().AsDuration(), time.Second)
	equal(t, "writes for a repeated denial", n.db.commits.Load(), commits)
	_, metrics := n.fetch("GET", "/metrics", "")
	equal(t, "the metric", strings.Contains(metrics, `retryledger_retries_denied_total{step="shop/charge"} 3`), true)
	equal(t, "lines in the log", strings.Count(n.log.String(), "round=2 reason=retry_ratio"), 2)

	n.after(time.Second)
	equal(t, "the round that opens", n.ask(sendRequest(denied[0])).GetRound(), 2)
}
