package httpguard_test

import (
	"net/http"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/permit"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

func madeUp(step, scope, id string, revision uint32) string {
	key := &pb.OperationKey{Step: step, Scope: scope, Id: id}
	return permit.Permit{Key: key, Revision: revision, Attempt: 1, Nonce: make([]byte, 16)}.String()
}

func TestMadeUpPermitNeverOpensAnEnforcedRoute(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned+`, mode: observe`,
		`trial: {sender: orders, receiver: payments, http: POST /trials, mode: observe`,
		`theirs: {sender: returns, receiver: stock, http: POST /charges, mode: observe`,
		`hop: {sender: orders, receiver: stock, http: POST /holds, passive: [payments]`)
	rl := w.Client("payments")
	w.register(rl, owned)
	url := w.serve(httpguard.Middleware(rl)(counted(&w.effects, http.HandlerFunc(w.charge))))
	for _, step := range []string{"shop/charge", "shop/trial", "shop/theirs", "shop/hop", "shop/none"} {
		for _, revision := range []uint32{1, 2, 9} {
			w.post(url+"/charges", "k", "x", "Retryledger-Permit", madeUp(step, "", "k", revision)).is(412, "uncertain", "")
			if w.effects.Swap(0) > 0 {
				t.Errorf("the handler ran under a made-up permit of %s, revision %d", step, revision)
			}
		}
	}
}

func TestMadeUpPermitGetsNoOtherTenantsReply(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	url := w.serve(authenticated(httpguard.Middleware(w.Client("payments", byTenant))(counted(&w.effects, http.HandlerFunc(w.charge)))))
	w.post(url+"/charges", "k", "x", "Tenant", "a").is(201, "completed", "charge 1")
	w.post(url+"/charges", "k", "x", "Tenant", "b", "Retryledger-Permit", madeUp("shop/charge", "a", "k", 1)).is(412, "uncertain", "NO_PERMIT")
	w.counts(0, 1)
}

func TestObservedCallsStillReachAnEnforcedRoute(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open, `trial: {sender: trials, receiver: payments, http: POST /charges, mode: observe`,
		`old: {sender: orders, receiver: payments, http: POST /charges, mode: observe`)
	rl := w.Client("payments")
	guarded := httpguard.Middleware(rl)(counted(&w.effects, http.HandlerFunc(w.charge)))
	w.send(w.sender("trials"), w.serve(guarded), "k").ends(sdk.Completed, 201)

	// An operation keeps the revision that it began under.
	handover := w.serve(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		w.register(rl, `old: {sender: orders, receiver: payments, http: POST /charges`)
		guarded.ServeHTTP(rw, r)
	}))
	w.send(w.sender("orders"), handover, "k").ends(sdk.Completed, 201)
	w.counts(0, 2)
}

func TestRealPermitOpensNoOtherWork(t *testing.T) {
	for name, stray := range map[string]struct{ method, path string }{
		"a look-up":            {http.MethodGet, "/customers"},
		"another step's route": {http.MethodPost, "/refunds"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, owned, `refund: {sender: orders, receiver: payments, http: POST /refunds`)
			guarded := httpguard.Middleware(w.Client("payments"))(counted(&w.effects, http.HandlerFunc(w.charge)))
			hop := w.serve(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
				r.Method, r.URL.Path, r.RequestURI = stray.method, stray.path, stray.path
				guarded.ServeHTTP(rw, r)
			}))
			w.send(w.sender("orders"), hop, "k").ends(sdk.NotApplied, 0)
			w.counts(0, 0)
		})
	}
}
