package integration

import (
	"bytes"
	"context"
	"crypto/rand"
	"flag"
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/embedded"
	"github.com/retryledger/retryledger/server"
)

var fullFloods = flag.Bool("full-floods", false, "run the memory tests at full size, on both stores, and beside thousands of clients and waits")

const promisedBytes = 256e6

const memoryAgreement = "workflow: jobs\nsteps:\n  render: {sender: \"*\", receiver: worker, function: true, lease: 5m, run_timeout: 10m, budget: 10m}\n"

// wantBoundedMemory reads the most that a process has ever had in memory.
func wantBoundedMemory(t *testing.T, p *harness.Process, most float64, after string) {
	t.Helper()
	peak := peakMemory(p.PID())
	if t.Logf("%.0f MB after %s", peak/1e6, after); peak == 0 || peak > most {
		t.Errorf("the process took more than %.0f MB, or that is not known", most/1e6)
	}
}

func together(t *testing.T, calls int, call func(i int) error) {
	t.Helper()
	var group errgroup.Group
	for i := range calls {
		group.Go(func() error { return call(i) })
	}
	harness.Must(t, group.Wait())
}

func renderClaim(id string) *pb.ClaimRequest {
	return &pb.ClaimRequest{
		Key: &pb.OperationKey{Step: "jobs/render", Id: id}, Service: "worker", Revision: 1,
		Token: []byte(rand.Text()), Fingerprint: &pb.Fingerprint{Scheme: "v1", Digest: []byte("a")},
	}
}

// floodedServer is the real binary, with plain stubs on several connections.
type floodedServer struct {
	*testing.T
	server *harness.Server
	stubs  [8]pb.LedgerClient
	most   float64
	// try makes a stub's call.
	try func(call func() error) error
}

func (f *floodedServer) wantBounded(after string) {
	f.Helper()
	wantBoundedMemory(f.T, f.server.Process, f.most, after)
}

// onFloodedServers runs a test on one store at a time, as each takes both of a small machine's cores.
func onFloodedServers(t *testing.T, name string, test func(*floodedServer)) {
	stores := map[string]func(testing.TB) string{"sqlite": harness.SQLite}
	if *fullFloods {
		stores["postgres"] = pgtest.DSN
	}
	for store, db := range stores {
		t.Run(name+"/"+store, func(t *testing.T) {
			f := &floodedServer{T: t, most: promisedBytes, server: harness.Serve(t, db(t), harness.Agreements(t, memoryAgreement))}
			f.try = func(call func() error) error { return call() }
			for i := range f.stubs {
				f.stubs[i] = pb.NewLedgerClient(harness.Conn(t, f.server.Addr))
				_, err := f.stubs[i].Claim(t.Context(), renderClaim("first"))
				harness.Must(t, err)
			}
			test(f)
		})
	}
}

// repeatRefusals is for loads past the limits. Any other error still fails a call.
func repeatRefusals(call func() error) error {
	for {
		err := call()
		if rpcerr.Reason(err) != pb.Reason_REASON_OVERLOADED {
			return err
		}
		time.Sleep(rpcerr.From(err).RetryAfter)
	}
}

// callsPerOperation spares the disk.
const callsPerOperation = 10

func sameResult(got, want []byte, err error) error {
	if err == nil && !bytes.Equal(got, want) {
		return fmt.Errorf("got %d bytes that are not the result", len(got))
	}
	return err
}

// floodByStubs sends reports all at once, and then replays them.
func (f *floodedServer) floodByStubs(load flood) {
	replays, size := load.replays, load.size
	ctx, result := f.Context(), bytes.Repeat([]byte("x"), size)
	claims := make([]*pb.ClaimRequest, replays/callsPerOperation)
	together(f.T, len(claims), func(i int) error {
		claims[i] = renderClaim(fmt.Sprint("stub-", size, "-", i))
		_, err := f.stubs[0].Claim(ctx, claims[i])
		return err
	})
	together(f.T, min(replays, 500), func(i int) error {
		claim := claims[i%len(claims)]
		return f.try(func() error {
			_, err := f.stubs[i%len(f.stubs)].Complete(ctx, &pb.CompleteRequest{
				Key: claim.GetKey(), Service: "worker", ClaimToken: claim.GetToken(),
				Outcome: pb.Outcome_OUTCOME_COMPLETED, Status: "OK", Result: &pb.Result{Data: result},
			})
			return err
		})
	})
	f.wantBounded(fmt.Sprint("reports of ", size))
	together(f.T, replays, func(i int) error {
		return f.try(func() error {
			resp, err := f.stubs[i%len(f.stubs)].Claim(ctx, renderClaim(claims[i%len(claims)].GetKey().GetId()))
			return sameResult(resp.GetAnswer().GetResult().GetData(), result, err)
		})
	})
	f.wantBounded(fmt.Sprint(replays, " replays to stubs of ", size))
}

func floodBySDK(t *testing.T, client *sdk.Client, load flood) {
	replays, size := load.replays, load.size
	result := bytes.Repeat([]byte("x"), size)
	do := func(operation int, work []byte) error {
		got, err := client.Do(t.Context(), "jobs/render", fmt.Sprint("sdk-", size, "-", operation), nil, func(context.Context) ([]byte, error) { return work, nil })
		return sameResult(got, result, err)
	}
	together(t, replays/callsPerOperation, func(i int) error { return do(i, result) })
	together(t, replays, func(i int) error { return do(i/callsPerOperation, []byte("a second run")) })
}

type flood struct{ replays, size int }

func floods() []flood {
	if *fullFloods {
		return []flood{{2000, 100_000}, {500, 1_000_000}}
	}
	return []flood{{200, 1_000_000}}
}

// besideClients connects more SDK clients than release 1 admitted, all of which must hear of a new step.
func (f *floodedServer) besideClients() {
	const clients, eachBytes = 4200, 80_000
	f.most += (clients - limits.SmallFleet) * eachBytes
	links := make([]*link.Link, clients)
	for i := range links {
		l, err := link.Dial(f.Context(), f.server.Addr, link.Options{Service: "worker"})
		harness.Must(f, err)
		links[i] = l
		f.Cleanup(func() { l.Close() })
	}
	f.server.MustRun("apply", harness.File(f, "more.yaml", strings.ReplaceAll(memoryAgreement, "jobs", "more")))
	for _, l := range links {
		harness.Eventually(f, func() error {
			if steps := len(l.Steps().All()); steps != 2 {
				return fmt.Errorf("a client knows %d steps", steps)
			}
			return nil
		})
	}
	f.wantBounded(fmt.Sprint(clients, " clients"))
}

// besideWaits starts more waits than fit.
func (f *floodedServer) besideWaits() {
	const waits, mostFit = 15_000, 10_500
	claim := renderClaim("awaited")
	granted, err := f.stubs[0].Claim(f.Context(), claim)
	harness.Must(f, err)
	wait := &pb.StatusRequest{Key: claim.GetKey(), KnownVersion: granted.GetAnswer().GetVersion(), Wait: durationpb.New(time.Minute)}
	ended := make(chan error, waits)
	for i := range waits {
		go func() {
			var err error
			for err == nil {
				_, err = f.stubs[i%len(f.stubs)].Status(f.Context(), wait)
			}
			ended <- err
		}()
	}
	for range waits - mostFit {
		if err := <-ended; rpcerr.Reason(err) != pb.Reason_REASON_OVERLOADED {
			f.Fatal(err)
		}
	}
	f.wantBounded(fmt.Sprint(waits, " waits"))
}

func TestServerMemoryThroughFloodsOfLargeResults(t *testing.T) {
	// Stubs repeat nothing here, so each of their calls must succeed the first time.
	onFloodedServers(t, "alone", func(f *floodedServer) {
		client := harness.Client(f, f.server.Addr, "worker")
		for _, flood := range floods() {
			f.floodByStubs(flood)
			floodBySDK(f.T, client, flood)
			f.wantBounded(fmt.Sprint(flood.replays, " replays to the SDK of ", flood.size))
		}
	})
	if *fullFloods {
		for name, crowd := range map[string]func(*floodedServer){"clients": (*floodedServer).besideClients, "waits": (*floodedServer).besideWaits} {
			onFloodedServers(t, name, func(f *floodedServer) {
				crowd(f)
				f.try = repeatRefusals
				f.floodByStubs(flood{500, 1_000_000})
			})
		}
	}
}

func TestEmbeddedServerAnswersFloodsOfLargeResults(t *testing.T) {
	steps, err := registry.Parse("agreements", []byte(memoryAgreement))
	harness.Must(t, err)
	// Under the race detector SQLite is so slow with large rows that it really fails to answer in time.
	stores := []string{pgtest.DSN(t)}
	if *fullFloods {
		stores = append(stores, harness.SQLite(t))
	}
	for _, db := range stores {
		client, err := embedded.Open(t.Context(), server.Config{DB: db, Agreements: steps}, sdk.AsService("worker"))
		harness.Must(t, err)
		for _, flood := range floods() {
			floodBySDK(t, client, flood)
		}
		harness.Must(t, client.Close())
	}
}
