package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"regexp"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/jackc/pgx/v5/pgxpool"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx"
	"github.com/retryledger/retryledger/sdk/sdktest"
)

func TestAmountThatIsNotPositiveIsRejectedBeforeAnyEffect(t *testing.T) {
	t.Parallel()
	for _, amount := range []int64{0, -5} {
		// With no provider and no database, reaching either would panic.
		_, err := payments{}.Charge(t.Context(), &shopv1.ChargeRequest{Amount: amount})
		if status.Code(err) != codes.InvalidArgument {
			t.Errorf("amount %d: got %v", amount, err)
		}
	}
}

// provider authorizes every request that reaches it.
type provider struct {
	shopv1.UnimplementedCardsServer
	authorizations atomic.Int32
}

func (p *provider) Authorize(context.Context, *shopv1.AuthorizeRequest) (*shopv1.AuthorizeResponse, error) {
	return &shopv1.AuthorizeResponse{AuthorizationId: fmt.Sprint("auth-", p.authorizations.Add(1))}, nil
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// connect serves srv, and dials it as rl.
func connect(t *testing.T, srv *grpc.Server, rl *sdk.Client) *grpc.ClientConn {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	go func() { _ = srv.Serve(listener) }()
	t.Cleanup(srv.Stop)
	conn, err := grpc.NewClient(listener.Addr().String(), append(rl.DialOptions(), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	must(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

func TestOrderRetriedAfterItsAuthorizationIsPurgedDoesNotAuthorizeAgain(t *testing.T) {
	t.Parallel()
	file, err := os.ReadFile("agreements.yaml")
	must(t, err)
	window := regexp.MustCompile(`repeatable: \w+`)
	for _, rule := range []string{window.FindString(string(file)), "repeatable: forever"} {
		t.Run(rule, func(t *testing.T) {
			t.Parallel()
			ctx, ledger := t.Context(), sdktest.New(t, window.ReplaceAllString(string(file), rule))
			pool, err := pgxpool.New(ctx, pgtest.DSN(t))
			must(t, err)
			t.Cleanup(pool.Close)
			must(t, pgtx.Migrate(ctx, pool))

			rl, cards, atProvider := ledger.Client("payments"), &provider{}, grpc.NewServer()
			shopv1.RegisterCardsServer(atProvider, cards)
			srv := grpc.NewServer(grpc.UnaryInterceptor(rl.UnaryServerInterceptor()))
			shopv1.RegisterPaymentsServer(srv, payments{pool: pool, cards: shopv1.NewCardsClient(connect(t, atProvider, rl))})
			orders := shopv1.NewPaymentsClient(connect(t, srv, ledger.Client("orders")))
			order := func(id string) error {
				_, err := orders.Charge(ctx, &shopv1.ChargeRequest{Customer: "acme", Amount: 100}, sdk.OperationID(id))
				return err
			}

			// With no table of charges, nothing can be committed.
			for _, id := range []string{"early", "late"} {
				if err := order(id); sdk.OutcomeOf(err) != sdk.Uncertain {
					t.Fatalf("the first try got %v", err)
				}
			}
			_, err = pool.Exec(ctx, createCharges)
			must(t, err)

			ledger.Advance(time.Hour)
			must(t, order("early"))
			ledger.Advance(36 * 24 * time.Hour)
			if err := order("late"); sdk.OutcomeOf(err) != sdk.Uncertain {
				t.Errorf("after 36 days the order got %v", err)
			}
			if n := cards.authorizations.Load(); n != 2 {
				t.Errorf("two orders have %d authorizations", n)
			}
		})
	}
}
