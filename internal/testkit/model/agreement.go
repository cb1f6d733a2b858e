package model

import (
	"fmt"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
)

// The services of the step.
const (
	sender   = "orders"
	hop      = "gateway"
	receiver = "payments"
)

// Times that every agreement shares. They are short, so that faults cross them often.
const (
	attemptTimeout = time.Second
	lease          = 2 * time.Second
	cooldown       = 4 * time.Second
	runTimeout     = 10 * time.Second
	keepResult     = 20 * time.Second
	keepLog        = 24 * time.Hour
)

// A family is the agreements that one pair of services could move between.
var families = sync.OnceValue(func() [][]*pb.Agreement {
	const (
		direct   = "sender: " + sender
		hopped   = direct + "; passive: [" + hop + "]"
		external = direct + "; external: true"
		anyone   = `sender: "*"`
	)
	common := []string{
		"budget: 15s; max_rounds: 2",
		"budget: 4s; max_attempts: 2; max_rounds: 3",
		"budget: 15s; max_rounds: 2; repeatable: 14s",
		"budget: 6s; max_attempts: 2; max_rounds: 2; repeatable: forever",
	}
	guarded := append([]string{"budget: 15s; owner: receiver", "budget: 4s; owner: receiver; repeatable: 14s", "mode: observe"}, common...)
	return [][]*pb.Agreement{
		family(direct, guarded), family(direct, guarded), family(hopped, guarded),
		family(external, common), family(anyone, append([]string{"mode: observe"}, common...)),
	}
})

func family(parties string, variants []string) []*pb.Agreement {
	var all []*pb.Agreement
	for _, rules := range variants {
		text := fmt.Sprintf("workflow: checkout\nsteps:\n  charge:; receiver: %s; grpc: /shop.v1.Payments/Charge; %s; %s; "+
			"attempt_timeout: %v; lease: %v; cooldown: %v; run_timeout: %v; keep_result: %v; keep_log: 1d",
			receiver, parties, rules, attemptTimeout, lease, cooldown, runTimeout, keepResult)
		parsed, err := registry.Parse("sim.yaml", []byte(strings.ReplaceAll(text, "; ", "\n    ")))
		if err != nil {
			panic(err)
		}
		parsed[0].Note = parties + "; " + rules
		all = append(all, parsed[0])
	}
	return all
}

// revise registers the step's next revision.
func (w *world) revise() {
	a := proto.CloneOf(pick(w, w.family...))
	a.Revision = uint32(len(w.revisions) + 1)
	a.Retired = a.Revision > 1 && w.chance(10)
	w.revisions = append(w.revisions, a)
	w.logf("revision %d: %s; retired: %t", a.Revision, a.Note, a.Retired)
}

// agreement is the operation's revision or, before it has begun, the current one.
func (w *world) agreement() *pb.Agreement {
	if op := w.record.Operation; op != nil {
		return w.revisions[op.Revision-1]
	}
	return w.revisions[len(w.revisions)-1]
}

// cachedAgreement is what a process believes, which may be out of date.
func (w *world) cachedAgreement() *pb.Agreement { return pick(w, w.revisions...) }

func receiverOwns(a *pb.Agreement) bool { return a.Owner == pb.Owner_OWNER_RECEIVER }

func observed(a *pb.Agreement) bool { return a.Mode == pb.Mode_MODE_OBSERVE }

func claimant(a *pb.Agreement) string {
	if a.External {
		return sender
	}
	return receiver
}
