package server

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"testing"
	"time"

	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

// fetch asks for a path of the HTTP port, with an access token unless that is empty.
func (n *node) fetch(method, path, token string) (code int, body string) {
	n.t.Helper()
	req := must(http.NewRequestWithContext(n.t.Context(), method, "http://"+n.web+path, nil))(n.t)
	if req.Close = true; token != "" {
		req.Header.Set("Authorization", "Bearer "+token)
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		n.t.Fatal(err)
	}
	defer resp.Body.Close()
	return resp.StatusCode, string(must(io.ReadAll(resp.Body))(n.t))
}

func (n *node) code(path string) int {
	code, _ := n.fetch(http.MethodGet, path, "")
	return code
}

func TestGracefulStopFinishesAcceptedWorkAndReleasesTheRest(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db)
		wait, follower := n.waitFor(n.claimed("watched").GetKey()), n.follow(0)
		must(follower.Recv())(t)
		health := must(healthpb.NewHealthClient(n.conn).Watch(t.Context(), &healthpb.HealthCheckRequest{}))(t)
		equal(t, "health", must(health.Recv())(t).GetStatus(), healthpb.HealthCheckResponse_SERVING)
		stalled, resume := n.stall()
		queued := n.claimLater(t.Context(), claimRequest("queued"))
		n.awaitQueued(stalled + 1)

		n.stop()
		equal(t, "the wait", promptly(t, wait).GetOperation().GetState(), pb.State_STATE_PROCESSING)
		refused(t, errOf(follower.Recv()), pb.Reason_REASON_LEDGER_UNAVAILABLE)
		equal(t, "health", must(health.Recv())(t).GetStatus(), healthpb.HealthCheckResponse_NOT_SERVING)
		equal(t, "readiness", n.code("/readyz"), http.StatusServiceUnavailable)
		resume()
		equal(t, "the queued claim", must(queued())(t).GetAnswer().GetDecision(), pb.Decision_DECISION_GRANTED)
		equal(t, "Serve", n.served(), nil)
		equal(t, "log", n.log.String(), "")
	})
}

func TestDatabaseThatMustNotBeBelievedIsNotServed(t *testing.T) {
	t.Parallel()
	for _, cause := range []error{store.ErrStandby, store.ErrNewerSchema} {
		n, ctx := start(t, sqliteFile(t)), t.Context()
		n.db.down.Store(&cause)
		equal(t, "ping", n.s.parts.DB.Ping(ctx), cause)
		n.db.down.Store(nil) // queries work, so only the ping's word stops them
		for _, err := range []error{
			errOf(n.Claim(ctx, claimRequest("a"))),
			errOf(n.waitLater(keyOf(hook, "a"), 0)()),
			errOf(n.ListOperations(ctx, &pb.ListOperationsRequest{})),
			errOf(n.GetStep(ctx, &pb.GetStepRequest{Step: hook})),
			errOf(n.RegisterSteps(ctx, propose(noted(charge, "changed")))),
		} {
			refused(t, err, pb.Reason_REASON_LEDGER_UNAVAILABLE)
		}
		equal(t, "ping", n.s.parts.DB.Ping(ctx), nil)
		n.claimed("a")
	}
}

func TestReflectionListsTheServices(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t), func(s *setup) { s.level = slog.LevelInfo })
	stream := must(reflectionpb.NewServerReflectionClient(n.conn).ServerReflectionInfo(t.Context()))(t)
	equal(t, "Send", stream.Send(&reflectionpb.ServerReflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}}), nil)
	if list := must(stream.Recv())(t).String(); !strings.Contains(list, "retryledger.v1.Ledger") || !strings.Contains(list, "retryledger.v1.Registry") {
		t.Errorf("services: %s", list)
	}
	n.claimed("a")
	want := fmt.Sprintf("msg=serving grpc=%s http=%s\n", n.address, n.web)
	eventually(t, "the addresses are logged", func() bool { return strings.Contains(n.log.String(), want) })
	equal(t, "lines after successful calls", strings.Count(n.log.String(), "\n"), 1)
}

func TestOpenTakesMemoryAndAClockAndStartsNothing(t *testing.T) {
	t.Parallel()
	for _, db := range []string{":memory:", sqliteFile(t)} {
		now := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
		s := must(Open(t.Context(), Config{DB: db, Agreements: []*pb.Agreement{agreement(hook, "*", "payments")}, Now: func() time.Time { return now }}))(t)
		must(s.api.Ledger.Claim(t.Context(), claimRequest("a")))(t)
		now = now.Add(time.Hour)
		equal(t, "Sweep without Serve", s.Sweep(t.Context()), nil)
		equal(t, "uncertain", must(s.parts.DB.Backlog(t.Context()))(t)[0].Count, 1)

		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		equal(t, "Serve without HTTP", s.Serve(ctx, listen(t), nil), nil)
		equal(t, "a second Serve fails", s.Serve(ctx, listen(t), nil) != nil, true)
		equal(t, "Close", s.Close(), nil)
	}
}

func TestOpenSaysWhatIsWrong(t *testing.T) {
	t.Parallel()
	check := func(config Config, want string) {
		t.Helper()
		if _, err := Open(t.Context(), config); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("got %v, want %q and no password", err, want)
		}
	}
	check(Config{}, "database is missing")
	check(Config{DB: ":memory:", Agreements: []*pb.Agreement{agreement(hook, "*", "")}}, "receiver")
	check(Config{DB: "host=db password=hunter2", Now: time.Now}, "neither")
	check(Config{DB: pgtest.DSN(t), Now: time.Now}, "only SQLite")
}

func TestBackgroundWorkRunsWithoutAListener(t *testing.T) {
	t.Parallel()
	n := openNode(t, sqliteFile(t), func(s *setup) { s.SweepEvery = 5 * time.Millisecond })
	defer n.s.startBackground()()
	defer n.s.release()
	claim := claimRequest("a")
	version := must(n.s.api.Ledger.Claim(t.Context(), claim))(t).GetAnswer().GetVersion()
	n.db.ahead.Store(int64(time.Hour))
	resp := promptly(t, func() (*pb.StatusResponse, error) {
		return n.s.api.Ledger.Status(t.Context(), &pb.StatusRequest{Key: claim.GetKey(), KnownVersion: version, Wait: durationpb.New(limits.Wait)})
	})
	equal(t, "a sweep woke the wait", resp.GetOperation().GetVersion(), version+1)
}
