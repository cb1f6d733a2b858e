// Package workload is the senders and receivers of a fault run. They use the
// SDK as an application would, and keep to the agreements.
package workload

import (
	"context"
	"crypto/rand"
	_ "embed" // for the agreements
	"log"
	"os"
	"path/filepath"
	"strings"

	"google.golang.org/grpc"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/faultrun/internal/history"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/embedded"
	"github.com/retryledger/retryledger/server"
)

// Agreements has one step of each kind.
//
//go:embed agreements.yaml
var Agreements string

// The steps.
const (
	Plain      = "faults/plain"
	Verified   = "faults/verified"
	Repeatable = "faults/repeatable"
	Owned      = "faults/owned"
	External   = "faults/external"
	Open       = "faults/open"
)

// Steps lists them all.
var Steps = []string{Plain, Verified, Repeatable, Owned, External, Open}

const (
	workflow = "faults/"
	service  = "faults.Work"
	// sentHeader carries the time at which a request left its sender.
	sentHeader = "sent"
)

func nameOf(step string) string { return strings.TrimPrefix(step, workflow) }

func methodOf(step string) string { return "/" + service + "/" + nameOf(step) }

// An ID starts with the name of its step.
func stepOf(id string) string {
	name, _, _ := strings.Cut(id, "-")
	return workflow + name
}

// Config is the settings of one sender or receiver.
type Config struct {
	// Ledger is the target for sdk.Dial. With a DB, the party embeds a server instead.
	Ledger, DB string
	// Logs is the folder in which each process makes a log of its own.
	Logs string

	// Bank and Listen are a receiver's.
	Bank   Bank
	Listen string

	// Receivers and Rate, in calls a second, are a sender's.
	Receivers []string
	Rate      float64
}

// party is what senders and receivers share.
type party struct {
	rl       *sdk.Client
	instance string
	log      *os.File
}

func join(ctx context.Context, config Config, service string) (p *party, err error) {
	p = &party{instance: service + rand.Text()[:8]}
	if p.log, err = os.OpenFile(filepath.Join(config.Logs, p.instance), os.O_WRONLY|os.O_APPEND|os.O_CREATE|os.O_EXCL, 0o600); err != nil {
		return nil, err
	}
	opts := []sdk.Option{sdk.AsService(service), sdk.WithInstance(p.instance), sdk.WithDialOptions(grpc.WithChainUnaryInterceptor(p.recordAcks))}
	if config.DB != "" {
		p.rl, err = embedded.Open(ctx, server.Config{DB: config.DB}, opts...)
	} else {
		p.rl, err = sdk.Dial(ctx, config.Ledger, opts...)
	}
	return p, err
}

// must ends the process, which fails the run: a party that cannot keep its books proves nothing.
func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func (p *party) record(line history.Line) { must(line.Append(p.log)) }

// recordAcks notes each write that the ledger acknowledges, before the SDK can act on it.
func (p *party) recordAcks(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	err := invoke(ctx, method, req, reply, cc, opts...)
	batch, ok := req.(*pb.BatchRequest)
	if !ok {
		return err
	}
	if err != nil {
		p.record(history.Line{Unserved: len(batch.GetItems())})
		return err
	}
	for i, result := range reply.(*pb.BatchResponse).GetResults() {
		if ack := ackOf(batch.GetItems()[i], result); ack != nil {
			p.record(history.Line{Ack: ack})
		} else if result.GetError().GetReason() == pb.Reason_REASON_LEDGER_UNAVAILABLE {
			p.record(history.Line{Unserved: 1})
		}
	}
	return nil
}

// ackOf is the write that a result acknowledges, or nil.
func ackOf(item *pb.BatchItem, result *pb.BatchResult) *history.Ack {
	var (
		ack    history.Ack
		answer *pb.Answer
		made   bool
	)
	switch req := item.GetRequest().(type) {
	case *pb.BatchItem_RecordAttempt:
		answer = result.GetRecordAttempt().GetAnswer()
		ack.ID, ack.Permit = req.RecordAttempt.GetKey().GetId(), answer.GetPermit()
		made = answer.GetDecision() == pb.Decision_DECISION_SEND
		if answer.GetClaim() != nil {
			ack.Claimant = req.RecordAttempt.GetClaim().GetInstance()
		}
	case *pb.BatchItem_Claim:
		answer = result.GetClaim().GetAnswer()
		ack.ID, ack.Claimant = req.Claim.GetKey().GetId(), req.Claim.GetInstance()
		made = answer.GetDecision() == pb.Decision_DECISION_GRANTED
	case *pb.BatchItem_Complete:
		// A report is logged even if it settles nothing.
		answer = result.GetComplete().GetAnswer()
		ack.ID, ack.Report = req.Complete.GetKey().GetId(), req.Complete.GetOutcome()
		made = answer != nil && answer.GetDecision() != pb.Decision_DECISION_REFUSED
	case *pb.BatchItem_Resolve:
		answer = result.GetResolve().GetAnswer()
		ack.ID, ack.Verdict = req.Resolve.GetKey().GetId(), req.Resolve.GetKind()
		made = answer.GetDecision() == pb.Decision_DECISION_RECORDED
	}
	if !made {
		return nil
	}
	ack.Version, ack.Attempt = answer.GetVersion(), answer.GetAttempt()
	return &ack
}
