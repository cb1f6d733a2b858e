package ledger_test

import (
	"errors"
	"strings"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/ledger"
)

// reply is what a script's request got. Its checks return it, so that they chain.
type reply struct {
	*pb.Answer
	s        *script
	item     *pb.BatchItem
	response *pb.BatchResult
	err      *ledger.Error
	wrote    bool
}

func (r reply) failed(err error) reply {
	r.s.t.Helper()
	if !errors.As(err, &r.err) || r.err.Message == "" {
		r.s.t.Fatalf("not a *ledger.Error with a message: %#v", err)
	}
	return r
}

func (r reply) token() []byte { return r.item.GetClaim().GetToken() }

// repeat makes the same request again, as after a lost reply.
func (r reply) repeat() reply {
	r.s.t.Helper()
	return r.s.decide(r.item)
}

// is checks the decision and its reason, as in "REFUSED VOID_PERMIT" or "error BAD_ID".
// A reason that only repeats the decision is left out.
func (r reply) is(want string) reply {
	r.s.t.Helper()
	got, reason := short(r.GetDecision(), "DECISION_"), short(r.GetReason(), "REASON_")
	if r.err != nil {
		got, reason = "error", short(r.err.Reason, "REASON_")
	}
	if reason != "UNSPECIFIED" && reason != got {
		got += " " + reason
	}
	if got != want {
		r.s.t.Fatalf("got %s, want %s\nanswer: %v\nerror: %v", got, want, r.Answer, r.err)
	}
	return r
}

func (r reply) says(text string) reply {
	r.s.t.Helper()
	if r.err == nil || !strings.Contains(r.err.Message, text) {
		r.s.t.Fatalf("got the error %v, want one that says %q", r.err, text)
	}
	return r
}

func (r reply) lasts(want time.Duration) reply {
	r.s.t.Helper()
	equal(r.s.t, "duration", r.GetDuration().AsDuration(), want)
	return r
}

func (r reply) lastsBetween(low, high time.Duration) reply {
	r.s.t.Helper()
	if got := r.GetDuration().AsDuration(); got < low || got > high {
		r.s.t.Fatalf("duration: got %v, want %v to %v", got, low, high)
	}
	return r
}

// isLast checks that no further round is on offer.
func (r reply) isLast() reply {
	r.s.t.Helper()
	equal(r.s.t, "time of the next round", r.GetDuration(), nil)
	return r
}

func (r reply) numbered(attempt, round uint32) reply {
	r.s.t.Helper()
	equal(r.s.t, "attempt and round", [2]uint32{r.GetAttempt(), r.GetRound()}, [2]uint32{attempt, round})
	return r
}

func (r reply) stoppedBy(reason string) reply {
	r.s.t.Helper()
	equal(r.s.t, "stop reason", short(r.GetStopReason(), "STOP_REASON_"), reason)
	return r
}

func (r reply) replays(data string) reply {
	r.s.t.Helper()
	equal(r.s.t, "body", r.is("STORED").GetBody(), pb.Body_BODY_STORED)
	equal(r.s.t, "result", string(r.GetResult().GetData()), data)
	return r
}

func (r reply) replaysNoBody(why string) reply {
	r.s.t.Helper()
	equal(r.s.t, "body", short(r.is("STORED").GetBody(), "BODY_"), why)
	equal(r.s.t, "result", r.GetResult(), nil)
	equal(r.s.t, "stored result", r.s.record.Result, nil)
	return r
}

func (r reply) writesNothing() reply {
	r.s.t.Helper()
	if r.wrote {
		r.s.t.Fatalf("the request was a write: %v", r.item)
	}
	return r
}
