package link

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"math"
	"net"
	"runtime"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
	"github.com/retryledger/retryledger/internal/protocol/keyring"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/server"
)

// BenchmarkHold shows what a batch gains by waiting for more requests while large
// ones are out. 256 callers claim and complete, against a real server on PostgreSQL.
func BenchmarkHold(b *testing.B) {
	for name, holdFrom := range map[string]int{"held": minShare, "unheld": math.MaxInt} {
		b.Run(name, func(b *testing.B) {
			conn, err := connect(serve(b), Options{})
			if err != nil {
				b.Fatal(err)
			}
			l := newLink(b.Context(), pb.NewLedgerClient(conn))
			l.conn, l.holdFrom = conn, holdFrom
			l.start()
			defer l.Close()
			b.SetParallelism(256 / runtime.GOMAXPROCS(0))
			b.ResetTimer()
			b.RunParallel(func(more *testing.PB) {
				for more.Next() {
					if err := claimAndComplete(b.Context(), l); err != nil {
						b.Error(err)
						return
					}
				}
			})
			b.StopTimer()
		})
	}
}

func claimAndComplete(ctx context.Context, l *Link) error {
	key, token := &pb.OperationKey{Step: "shop/book", Id: rand.Text()}, []byte(rand.Text()[:12])
	digest, err := (*keyring.Ring)(nil).Fingerprint("", key, fingerprint.Function(nil))
	if err != nil {
		return err
	}
	claim := &pb.ClaimRequest{Key: key, Service: "payments", Revision: 1, Token: token, Fingerprint: digest}
	if _, err := l.Do(ctx, &pb.BatchItem{Request: &pb.BatchItem_Claim{Claim: claim}}); err != nil {
		return err
	}
	report := &pb.CompleteRequest{Key: key, Service: "payments", ClaimToken: token, Outcome: pb.Outcome_OUTCOME_COMPLETED}
	result, err := l.Do(ctx, &pb.BatchItem{Request: &pb.BatchItem_Complete{Complete: report}})
	if err == nil && result.GetComplete().GetAnswer().GetDecision() != pb.Decision_DECISION_RECORDED {
		err = errors.New("the outcome was not recorded: " + result.String())
	}
	return err
}

func serve(b *testing.B) (addr string) {
	b.Helper()
	must := func(err error) {
		if err != nil {
			b.Fatal(err)
		}
	}
	steps, err := registry.Parse("steps", []byte("workflow: shop\nsteps:\n  book: {sender: '*', receiver: payments, function: true}"))
	must(err)
	ledger, err := server.Open(b.Context(), server.Config{DB: pgtest.DSN(b), Agreements: steps, Logger: slog.New(slog.DiscardHandler)})
	must(err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(err)
	served := make(chan error)
	go func() { served <- ledger.Serve(b.Context(), listener, nil) }()
	b.Cleanup(func() { must(errors.Join(<-served, ledger.Close())) })
	return listener.Addr().String()
}
