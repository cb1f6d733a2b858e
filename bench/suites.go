package main

import (
	"context"
	"crypto/rand"
	"fmt"
	mathrand "math/rand/v2"
	"strconv"

	"google.golang.org/grpc"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"
)

// throughput is Claim and Complete from many callers.
func throughput(ctx context.Context, l *lab) error {
	pool := l.bestPool(ctx)
	recipe := l.recipe(ctx, fmt.Sprintf("recipe, pool of %d", pool), pool)
	viaSDK := l.throughSDK(ctx, "SDK", l.ledger(ctx, l.database(ctx)))
	viaStubs := l.throughStubs(ctx, "unary stubs", l.ledger(ctx, l.database(ctx)))
	inProcess := l.inProcess(ctx, "SDK in process", l.ledger(ctx, l.database(ctx)))
	if err := l.race(ctx, recipe, inProcess, viaSDK, viaStubs); err != nil {
		return err
	}
	l.report.faster(inProcess, recipe, 3)
	l.report.faster(viaSDK, recipe, 2.5)
	l.report.faster(viaStubs, recipe, 1.2)

	// Half of what the recipe can do, so that neither is saturated.
	rate := int(recipe.spread(perSecond).Median/200) * 100
	steady := func(c *contestant) *contestant {
		return &contestant{name: fmt.Sprintf("%s, at %d/s", c.name, rate), work: c.work, stored: c.stored, rate: max(rate, 1)}
	}
	return l.race(ctx, steady(recipe), steady(viaSDK))
}

// latency is the same work from one caller, where nothing can be batched.
func latency(ctx context.Context, l *lab) error {
	recipe := l.recipe(ctx, "recipe, one caller", 1)
	viaSDK := l.throughSDK(ctx, "SDK, one caller", l.ledger(ctx, l.database(ctx)))
	viaStubs := l.throughStubs(ctx, "unary stubs, one caller", l.ledger(ctx, l.database(ctx)))
	remote := l.remoteRecipe(ctx, "recipe behind gRPC, one caller")
	inProcess := l.inProcess(ctx, "SDK in process, one caller", l.ledger(ctx, l.database(ctx)))
	recipe.callers, inProcess.callers, viaSDK.callers, viaStubs.callers, remote.callers = 1, 1, 1, 1, 1
	if err := l.race(ctx, recipe, inProcess, viaSDK, viaStubs, remote); err != nil {
		return err
	}
	l.report.noSlower(inProcess, recipe, 1.3)
	l.report.noSlower(viaSDK, recipe, 2)
	l.report.noSlower(viaStubs, recipe, 2)
	l.report.Ratios = append(l.report.Ratios, compare(remote, recipe, medianLatency, 0))
	return nil
}

// calls is a whole gRPC call to a service in another process.
func calls(ctx context.Context, l *lab) error {
	pool := strconv.Itoa(l.bestPool(ctx))
	server, recipeDB, dbosDB := l.ledger(ctx, l.database(ctx)), l.recipeDatabase(ctx), l.database(ctx)
	rl := l.client(ctx, server, "orders")
	// Each side of this ledger has a server in its own process.
	shared := l.ledger(ctx, l.database(ctx))
	own := l.connect(ctx, embed, shared.db, "orders")
	if l.err != nil {
		return l.err
	}
	charge := func(role, target string, rl *sdk.Client) work {
		return l.charge(l.self(ctx, role, target, pool).addr, rl)
	}
	guarded := &contestant{name: "guarded call", work: charge(guardedRole, server.addr, rl), stored: l.completed(ctx, server, "bench/charge")}
	inProcess := &contestant{name: "guarded call, in process", work: charge(embeddedRole, shared.db, own), stored: l.completed(ctx, shared, "bench/charge")}
	recipe := &contestant{name: "call with the recipe", work: charge(recipeRole, recipeDB, nil), stored: l.counter(ctx, recipeDB, recipeCount)}
	workflow := &contestant{name: "call with DBOS", work: charge(dbosRole, dbosDB, nil),
		stored: l.counter(ctx, dbosDB, "SELECT count(*) FROM dbos.workflow_status WHERE status = 'SUCCESS'")}
	if err := l.race(ctx, guarded, inProcess, recipe, workflow); err != nil {
		return err
	}
	l.report.faster(guarded, recipe, 1.3)
	l.report.faster(inProcess, recipe, 1.6)
	l.report.faster(guarded, workflow, 3)
	l.reportSize(ctx, guarded, server.db, "retryledger_operations")
	l.reportSize(ctx, recipe, recipeDB, "idempotency")
	return nil
}

// charge calls a service, through rl's guard unless that is nil.
func (l *lab) charge(addr string, rl *sdk.Client) work {
	var opts []grpc.DialOption
	if rl != nil {
		opts = rl.DialOptions()
	}
	client := shop.NewPaymentsClient(l.conn(addr, opts...))
	return func(ctx context.Context, id string) error {
		reply, err := client.Charge(ctx, &shop.ChargeRequest{RequestId: id, Customer: "customer-1", Amount: 4200}, sdk.OperationID(id))
		if err == nil && len(reply.GetChargeId()) != len(chargeID) {
			err = fmt.Errorf("the reply is %v", reply)
		}
		return err
	}
}

// others is what has no target.
func others(ctx context.Context, l *lab) error {
	rl := l.client(ctx, l.ledger(ctx, l.database(ctx)), "payments")
	if l.err != nil {
		return l.err
	}
	const replayed = 20_000
	known := make([]string, replayed)
	for i := range known {
		known[i] = rand.Text()
	}
	if err := each(ctx, l.callers, len(known), func(ctx context.Context, i int) error { return do(rl, claimStep, true)(ctx, known[i]) }); err != nil {
		return err
	}
	replay := do(rl, claimStep, false)
	return l.race(ctx,
		l.throughSDK(ctx, "SDK on SQLite", l.ledger(ctx, l.path("sqlite"))),
		l.redis(ctx),
		&contestant{name: "SDK, replays", work: func(ctx context.Context, _ string) error { return replay(ctx, known[mathrand.N(replayed)]) }},
		&contestant{name: "SDK, one hot ID", work: func(ctx context.Context, _ string) error { return replay(ctx, known[0]) }},
	)
}
