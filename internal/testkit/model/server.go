package model

import (
	"encoding/binary"
	"errors"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/ledger"
)

// step is one decision of the ledger, or one sweep, which has no item.
type step struct {
	item          *pb.BatchItem
	answer        *pb.Answer
	agreement     *pb.Agreement
	before, after ledger.Record
}

var statusRequest = &pb.BatchItem{Request: &pb.BatchItem_Status{Status: &pb.StatusRequest{Key: key}}}

// serve decides and commits one request. Any number of servers amount to this,
// as a store commits only on an unchanged version. An error gives nil.
func (w *world) serve(item *pb.BatchItem) *pb.BatchResult {
	s := step{item: item, agreement: w.agreement(), before: w.record}
	at := ledger.Moment{Now: w.time()}
	for i := 0; i < len(at.Random); i += 8 {
		binary.BigEndian.PutUint64(at.Random[i:], w.random.Uint64())
	}
	var result *pb.BatchResult
	command, err := ledger.NewCommand(item)
	if err == nil {
		s.after, result, err = ledger.Decide(s.before, s.agreement, w.brake(command), at)
	}
	if err != nil {
		w.logf("%v: error: %v", described{item}, err)
		refusal, _ := errors.AsType[*ledger.Error](err)
		if refusal == nil || refusal.Reason != pb.Reason_REASON_RETIRED && refusal.Reason != pb.Reason_REASON_UNKNOWN_OPERATION {
			w.fail("the API", "a well-formed request got an error: %v", err)
		}
		return nil
	}
	s.answer = answerOf(result)
	if view := result.GetStatus().GetOperation(); view != nil {
		w.referee.checkView(view)
	}
	w.commit(s)
	return result
}

func answerOf(result *pb.BatchResult) *pb.Answer {
	switch r := result.GetResponse().(type) {
	case *pb.BatchResult_RecordAttempt:
		return r.RecordAttempt.Answer
	case *pb.BatchResult_Claim:
		return r.Claim.Answer
	case *pb.BatchResult_Renew:
		return r.Renew.Answer
	case *pb.BatchResult_Complete:
		return r.Complete.Answer
	case *pb.BatchResult_Resolve:
		return r.Resolve.Answer
	case *pb.BatchResult_Inspect:
		return r.Inspect.Answer
	}
	return nil
}

func (w *world) sweep() {
	s := step{agreement: w.agreement(), before: w.record}
	var err error
	if s.after, err = ledger.Advance(s.before, s.agreement, w.time()); err != nil || s.after == s.before {
		w.fail("liveness", "Advance left a record that was due: %v", err)
	}
	w.commit(s)
}

func (w *world) commit(s step) {
	w.record = s.after
	if w.traced {
		w.logf("%s", s.describe())
	}
	w.referee.check(s)
	w.traps.notice(s)
	w.seen.count(s)
	op := s.after.Operation
	if s.after == s.before || op == nil {
		return
	}

	if op.State != s.before.Operation.GetState() {
		for _, wake := range w.watchers {
			w.after(time.Millisecond, wake)
		}
		w.watchers = nil
		w.summonJudges(op.State)
	}
	// A purge makes the ID new again, so it waits until the history is at rest.
	if due := ledger.Due(op, s.agreement); !due.IsZero() && due.Sub(epoch) < keepLog {
		lag := time.Duration(0)
		if w.fault(sweeperLate) {
			lag = w.delay()
		}
		w.after(due.Sub(w.time())+lag, func() {
			if w.record == s.after {
				if lag > 0 {
					// A reader gets there before the late sweeper.
					w.serve(statusRequest)
				}
				w.sweep()
			}
		})
	}
}
