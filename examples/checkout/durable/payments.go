package main

import (
	"context"
	"crypto/rand"
	"log"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx"
	"github.com/retryledger/retryledger/sdk/pgtx/outbox"
)

const createCharges = `CREATE TABLE IF NOT EXISTS charges (
	id text PRIMARY KEY, customer text NOT NULL, amount bigint NOT NULL, authorization_id text NOT NULL)`

type payments struct {
	shopv1.UnimplementedPaymentsServer
	pool  *pgxpool.Pool
	cards shopv1.CardsClient
}

func (p payments) Charge(ctx context.Context, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
	if req.GetAmount() <= 0 {
		return nil, status.Error(codes.InvalidArgument, "the amount must be positive")
	}

	// The call's ID is derived from this operation's, so a second run gets the first one's reply.
	card, err := p.cards.Authorize(ctx, &shopv1.AuthorizeRequest{Customer: req.GetCustomer(), Amount: req.GetAmount()})
	if sdk.OutcomeOf(err) == sdk.NotApplied {
		return nil, sdk.WithOutcome(err, sdk.NotApplied) // Nothing else has happened yet.
	}
	if err != nil {
		return nil, err
	}

	reply, err := pgtx.Run(ctx, p.pool, func(tx pgx.Tx) (*shopv1.ChargeResponse, error) {
		id := "charge-" + rand.Text()[:8]
		_, err := tx.Exec(ctx, `INSERT INTO charges VALUES ($1, $2, $3, $4)`, id, req.GetCustomer(), req.GetAmount(), card.GetAuthorizationId())
		if err != nil {
			return nil, err
		}
		mail := &shopv1.SendReceiptRequest{Customer: req.GetCustomer(), ChargeId: id, Amount: req.GetAmount()}
		return &shopv1.ChargeResponse{ChargeId: id}, outbox.Call(ctx, tx, shopv1.Receipts_SendReceipt_FullMethodName, mail)
	})
	if *crash && err == nil {
		log.Fatalf("crashing, with %s committed", reply.GetChargeId())
	}
	return reply, err
}

// findAuthorization asks the provider what became of a call that got no answer.
func (p payments) findAuthorization(ctx context.Context, op sdk.Operation) (sdk.Verdict, error) {
	found, err := p.cards.FindAuthorization(ctx, &shopv1.FindAuthorizationRequest{Key: op.DerivedKey()})
	switch {
	case err != nil:
		return sdk.Verdict{}, err
	case found.GetAuthorizationId() == "":
		// The request may still be on its way, so the ledger takes this only after run_timeout.
		return sdk.Verdict{Outcome: sdk.NotApplied, Why: "the provider does not know the key"}, nil
	}
	reply := &shopv1.AuthorizeResponse{AuthorizationId: found.GetAuthorizationId()}
	return sdk.Verdict{Outcome: sdk.Completed, Reply: reply, Why: "the provider knows the key"}, nil
}
