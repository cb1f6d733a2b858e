package integration

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/open"
)

func wantFound(t *testing.T, server *harness.Server, text, headline, by string) {
	t.Helper()
	got := strings.Join(strings.Fields(server.MustRun("ops", "find", text)), " ")
	if !strings.HasPrefix(got, headline+". The search found") || !strings.Contains(got, "found by its "+by) {
		t.Errorf("the search for %q printed: %s", text, got)
	}
}

func TestSearchFindsATenantAndATraceAsTheProxyReceivedThem(t *testing.T) {
	t.Parallel()
	const traceparent = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
	service := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	t.Cleanup(service.Close)
	server, keys := serveRoutes(t, incomingParties), harness.File(t, "keys", "test="+strings.Repeat("A", 43)+"=")
	proxy := proxyTo(t, harness.Binary(t), server, webService(service.URL), "--as=payments", "--scope-header=X-Account", "--key-ring="+keys)
	curlPost(t, proxy+"/pay", "k", "--header", "X-Account: acct:42=", "--header", "traceparent: "+traceparent).is(t, 200, "completed", "")
	for text, by := range map[string]string{"acct:42=": "tenant", traceparent: "trace ID", "k": "ID"} {
		wantFound(t, server, text, "Applied", by)
	}
}

func TestSearchFindsWhatAReleasedServerWritesBeforeAndBesideIt(t *testing.T) {
	t.Parallel()
	harness.EachStore(t, func(t *testing.T, db string) {
		agreements := harness.Agreements(t, `{workflow: shop, steps: {hook: {sender: "*", receiver: payments, http: POST /hook, lease: 5m, run_timeout: 10m}}}`)
		released := harness.Start(t, harness.Released(t, "retryledger"), "serve", "--db="+db, "--listen="+harness.AnyPort, "--http=off", agreements)
		old := pb.NewLedgerClient(harness.Conn(t, released.Await(`msg=serving grpc=(\S+).*\n`)[1]))
		run := func(id string, claimAt, completeAt pb.LedgerClient) {
			claim := &pb.ClaimRequest{
				Key: &pb.OperationKey{Step: "shop/hook", Scope: "acme", Id: id}, Service: "payments", Revision: 1, Token: []byte(rand.Text()),
				Fingerprint: &pb.Fingerprint{Scheme: "v1", Digest: []byte(id)}, TraceId: fmt.Sprintf("%032x", id),
			}
			_, err := claimAt.Claim(t.Context(), claim)
			harness.Must(t, err)
			_, err = completeAt.Complete(t.Context(), &pb.CompleteRequest{
				Key: claim.Key, Service: "payments", ClaimToken: claim.Token, Outcome: pb.Outcome_OUTCOME_COMPLETED, Result: &pb.Result{Data: []byte(id)},
			})
			harness.Must(t, err)
		}
		run("before", old, old)
		server := harness.Serve(t, db)
		current := pb.NewLedgerClient(harness.Conn(t, server.Addr))
		run("inserted", old, old)
		run("updated", current, old)
		findAll := func() {
			for _, id := range []string{"before", "inserted", "updated"} {
				wantFound(t, server, id, "Applied", "ID")
				wantFound(t, server, fmt.Sprintf("%032x", id), "Applied", "trace ID")
			}
		}
		findAll()

		s, err := open.With(t.Context(), db, open.Options{})
		harness.Must(t, err)
		defer s.Close()
		harness.Eventually(t, func() error {
			if left, err := s.List(t.Context(), store.Query{Unindexed: true}); err != nil || len(left) > 0 {
				return fmt.Errorf("%d rows are not indexed: %w", len(left), err)
			}
			return nil
		})
		findAll()
		// The released server still replays what was indexed under it.
		read, err := old.Status(t.Context(), &pb.StatusRequest{Key: &pb.OperationKey{Step: "shop/hook", Scope: "acme", Id: "before"}, WithResult: true})
		if err != nil || string(read.GetResult().GetData()) != "before" {
			t.Errorf("the released server reads %v, %v", read, err)
		}
	})
}
