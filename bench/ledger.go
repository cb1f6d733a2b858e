package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/embedded"
	"github.com/retryledger/retryledger/server"
)

const (
	claimStep = "bench/claim"
	briefStep = "bench/brief"

	agreements = `
workflow: bench
steps:
  claim: {sender: "*", receiver: payments, function: true}
  charge: {sender: orders, receiver: payments, grpc: /shop.v1.Payments/Charge}
  # The sweeper purges these as fast as they are made.
  brief: {sender: "*", receiver: payments, function: true, attempt_timeout: 1ms, budget: 1ms, lease: 3s, keep_result: 3100ms, keep_log: 3100ms}
`
)

// ledger is a real server with its default settings, which log every attempt.
type ledger struct {
	child
	db   string
	stub pb.LedgerClient
}

func (l *lab) ledger(ctx context.Context, db string) ledger { return l.ledgerWith(ctx, db, agreements) }

func (l *lab) ledgerWith(ctx context.Context, db, steps string) ledger {
	file := l.path("agreements")
	l.check(os.WriteFile(file, []byte(steps), 0o600))
	server := l.self(ctx, ledgerRole, "serve", "--listen", "127.0.0.1:0", "--http", "off", "--db", db, "--agreements", file)
	return ledger{child: server, db: db, stub: pb.NewLedgerClient(l.conn(server.addr))}
}

// connector is sdk.Dial or embed.
type connector func(ctx context.Context, target string, opts ...sdk.Option) (*sdk.Client, error)

// embed runs the server in this process, with its default settings, which log only warnings.
func embed(ctx context.Context, db string, opts ...sdk.Option) (*sdk.Client, error) {
	return embedded.Open(ctx, server.Config{DB: db}, opts...)
}

func (l *lab) client(ctx context.Context, server ledger, service string) *sdk.Client {
	return l.connect(ctx, sdk.Dial, server.addr, service)
}

func (l *lab) connect(ctx context.Context, connect connector, target, service string) *sdk.Client {
	if l.err != nil {
		return nil
	}
	rl, err := connect(ctx, target, sdk.AsService(service))
	if l.check(err) {
		l.cleanup(func() { _ = rl.Close() })
	}
	return rl
}

// completed counts a step's COMPLETED operations that have their result, as a reader finds them.
func (l *lab) completed(ctx context.Context, server ledger, step string) func() int64 {
	return func() (n int64) {
		req := &pb.ListOperationsRequest{Step: step, PageSize: 1000}
		for {
			page, err := server.stub.ListOperations(ctx, req)
			for _, op := range page.GetOperations() {
				if op.GetState() == pb.State_STATE_COMPLETED && op.GetBody() == pb.Body_BODY_STORED {
					n++
				}
			}
			if req.PageToken = page.GetNextPageToken(); !l.check(err) || req.PageToken == "" {
				return n
			}
		}
	}
}

// do is Claim and Complete through the SDK. It fails unless the work runs exactly when it should.
func do(rl *sdk.Client, step string, isNew bool) work {
	return func(ctx context.Context, id string) error {
		ran := false
		got, err := rl.Do(ctx, step, id, []byte(id), func(context.Context) ([]byte, error) {
			ran = true
			return result, nil
		})
		if err == nil && (ran != isNew || !bytes.Equal(got, result)) {
			err = fmt.Errorf("operation %s: ran is %t, and the result has %d bytes", id, ran, len(got))
		}
		return err
	}
}

func (l *lab) throughSDK(ctx context.Context, name string, server ledger) *contestant {
	return &contestant{name: name, work: do(l.client(ctx, server, "payments"), claimStep, true), stored: l.completed(ctx, server, claimStep)}
}

// inProcess uses only the server's database. The server itself registers the steps, and counts the work.
func (l *lab) inProcess(ctx context.Context, name string, server ledger) *contestant {
	return &contestant{name: name, work: do(l.connect(ctx, embed, server.db, "payments"), claimStep, true), stored: l.completed(ctx, server, claimStep)}
}

func (l *lab) throughStubs(ctx context.Context, name string, server ledger) *contestant {
	return &contestant{name: name, stored: l.completed(ctx, server, claimStep), work: func(ctx context.Context, id string) error {
		claim := claimRequest(id)
		granted, err := server.stub.Claim(ctx, claim)
		if granted.GetAnswer().GetDecision() != pb.Decision_DECISION_GRANTED {
			return errors.Join(err, errNotNew)
		}
		recorded, err := server.stub.Complete(ctx, completeRequest(claim))
		if err == nil && recorded.GetAnswer().GetState() != pb.State_STATE_COMPLETED {
			err = fmt.Errorf("operation %s was not completed: %v", id, recorded)
		}
		return err
	}}
}

func claimRequest(id string) *pb.ClaimRequest {
	token, digest := make([]byte, 12), sha256.Sum256([]byte(id))
	rand.Read(token)
	return &pb.ClaimRequest{
		Key:         &pb.OperationKey{Step: claimStep, Id: id},
		Service:     "payments",
		Revision:    1,
		Token:       token,
		Fingerprint: &pb.Fingerprint{Scheme: "v1", Digest: digest[:]},
	}
}

func completeRequest(claim *pb.ClaimRequest) *pb.CompleteRequest {
	return &pb.CompleteRequest{
		Key:        claim.GetKey(),
		Service:    claim.GetService(),
		ClaimToken: claim.GetToken(),
		Outcome:    pb.Outcome_OUTCOME_COMPLETED,
		Status:     "OK",
		Result:     &pb.Result{Data: result},
	}
}

func claimItem(claim *pb.ClaimRequest) *pb.BatchItem {
	return &pb.BatchItem{Request: &pb.BatchItem_Claim{Claim: claim}}
}

func completeItem(claim *pb.ClaimRequest) *pb.BatchItem {
	return &pb.BatchItem{Request: &pb.BatchItem_Complete{Complete: completeRequest(claim)}}
}
