package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

func TestReleasedServerTakesNoNewTokenForMoreThanItIs(t *testing.T) {
	t.Parallel()
	db, released := pgtest.DSN(t), harness.Released(t, "retryledger")
	const steps = "workflow: shop\nsteps:\n  order: {sender: \"*\", receiver: orders, http: POST /orders}\n"
	current := harness.Serve(t, db, harness.Agreements(t, steps))
	create := func(role string, flags ...string) string {
		return "--token=" + strings.TrimSpace(harness.Run(t, append([]string{"token", "create", "orders", "--db", db, "--role", role}, flags...)...).Stdout)
	}
	operator, viewer, deployer, expiring := create("operator"), create("viewer"), create("deployer"), create("operator", "--expires=30d")
	process := harness.Start(t, released, "serve", "--db="+db, "--listen="+harness.AnyPort, "--http=off")
	old := &harness.Server{Process: process, Addr: process.Await(`msg=serving grpc=(\S+)\s`)[1]}
	refuses := func(server *harness.Server, why string, args ...string) {
		t.Helper()
		if got := server.Run(args...); got.Status != 1 || !strings.Contains(got.Stderr, why) {
			t.Errorf("%v: got %+v, want a refusal with %q", args[:2], got, why)
		}
	}

	current.MustRun("token", "list", expiring)
	for token, why := range map[string]string{viewer: "may not use", deployer: "may not use", expiring: "not known"} {
		for _, command := range [][]string{
			{"token", "list"}, {"ops", "list"}, {"steps", "retire", "shop/order", "--unguard"},
			{"ops", "erase", "shop/order", "a", "--why", "asked"}, {"thread", "post", "shop", "hello"},
		} {
			refuses(old, why, append(command, token)...)
		}
	}

	// It makes no token that would last in place of one that expires.
	refuses(old, "older release", "token", "create", "temp", "--role=operator", "--expires=1h", operator)
	refuses(old, "role must be", "token", "create", "temp", "--role=viewer", operator)
	list := old.MustRun("token", "list", operator)
	rows := strings.Split(strings.TrimSpace(list), "\n")
	if len(rows) != 5 {
		t.Fatalf("the tokens:\n%s", list)
	}

	// What it writes of an expiring token is still that token.
	old.MustRun("token", "revoke", strings.Fields(rows[4])[0], operator)
	refuses(old, "not known", "token", "list", expiring)
	harness.Eventually(t, func() error {
		if got := current.Run("token", "list", expiring); !strings.Contains(got.Stderr, "was revoked") {
			return fmt.Errorf("the revoked token got %+v", got)
		}
		return nil
	})
}
