package integration

import (
	"testing"

	"google.golang.org/grpc"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/integration/internal/shop"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

func TestThreeServersStartTogetherThroughPgBouncer(t *testing.T) {
	t.Parallel()
	servers := harness.ServeMany(t, 3, pgtest.PgBouncer(t, pgtest.DSN(t)), shop.Agreement(t, unhurried))

	// Each operation is opened on one server, and claimed on the next.
	payments := new(shop.Payments)
	var conns []*grpc.ClientConn
	for i, server := range servers {
		conns = append(conns, shop.Orders(t, server.Addr, payments.Serve(t, servers[(i+1)%len(servers)].Addr)))
	}
	load := shop.StartLoad(t, payments, 8, conns...)
	load.Await(600)
	load.Stop()

	op, err := pb.NewLedgerClient(harness.Conn(t, servers[0].Addr)).Status(t.Context(),
		&pb.StatusRequest{Key: &pb.OperationKey{Step: shop.Step, Id: "order-1"}})
	if revision := op.GetOperation().GetRevision(); err != nil || revision != 1 {
		t.Errorf("the step is at revision %d (error %v), want it registered once", revision, err)
	}
}

// loadedServers is three servers under load, on a step whose times are the defaults.
func loadedServers(t *testing.T) ([]*harness.Server, *shop.Load) {
	t.Helper()
	servers := harness.ServeMany(t, 3, pgtest.DSN(t), shop.Agreement(t, "sender: orders"))
	target, payments := harness.Target(servers...), new(shop.Payments)
	load := shop.StartLoad(t, payments, 16, shop.Orders(t, target, payments.Serve(t, target)))
	load.Await(200)
	return servers, load
}

func TestRollingRestartFailsNoCall(t *testing.T) {
	t.Parallel()
	servers, load := loadedServers(t)
	for _, server := range servers {
		if result := server.Terminate(); result.Status != 0 {
			t.Errorf("after SIGTERM the status is %d, want 0", result.Status)
		}
		load.Await(100)
		server.Restart()
		load.Await(100)
	}
	load.Stop()
}

func TestCallsFailOverPastAPausedServer(t *testing.T) {
	t.Parallel()
	servers, load := loadedServers(t)
	servers[0].Pause()
	load.Await(1000)

	// Once it wakes, it is used again.
	servers[0].Resume()
	servers[1].Kill()
	servers[2].Kill()
	load.Await(200)
	load.Stop()
}
