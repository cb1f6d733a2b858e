package client_test

import (
	"context"
	"net/http"
	"os"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/sdk"
)

// rotation keeps the token of the service payments in a file.
type rotation struct {
	*world
	path     string
	access   pb.AccessClient
	operator grpc.CallOption
}

func (w *world) rotation() *rotation {
	conn, err := grpc.NewClient(w.ledger.Addr(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	w.must(err)
	w.Cleanup(func() { conn.Close() })
	r := &rotation{world: w, path: w.file(""), access: pb.NewAccessClient(conn)}
	first, err := r.access.CreateToken(w.Context(), &pb.CreateTokenRequest{Name: "root", Role: pb.Role_ROLE_OPERATOR})
	w.must(err)
	r.operator = grpc.PerRPCCredentials(link.Bearer(first.GetSecret()))
	return r
}

// next puts a new token in the file, and returns the function that revokes it.
func (r *rotation) next() (revoke func()) {
	made, err := r.access.CreateToken(r.Context(), &pb.CreateTokenRequest{Name: "payments", Role: pb.Role_ROLE_SERVICE}, r.operator)
	r.must(err)
	r.must(os.WriteFile(r.path, []byte(made.GetSecret()+"\n"), 0o600))
	return func() {
		if _, err := r.access.RevokeToken(r.Context(), &pb.RevokeTokenRequest{Id: made.GetToken().GetId()}, r.operator); err != nil {
			r.Error(err)
		}
	}
}

func TestTokenThatIsReplacedAndAtOnceRevokedFailsNoCall(t *testing.T) {
	eachKind(t, enforced, func(w *world) {
		var log journal
		tokens := w.rotation()
		revoke := tokens.next()
		rl := w.dial(sdk.WithTokenFile(tokens.path), log.option())
		charge := w.start(w, rl)
		w.wantReply("charge 1")(charge("a"))
		revokeNext := tokens.next()
		w.during = func(context.Context) { revoke() }
		w.wantReply("charge 2")(charge("b"))
		if log.says("ERROR")() || rl.Ready() != nil {
			w.Errorf("Ready gives %v, and the log says %s", rl.Ready(), &log.text)
		}
		// The stream of agreements has moved on too, or it would not hear of this.
		revokeNext()
		w.eventually("the service is unready", func() bool { return probe(rl) == http.StatusServiceUnavailable })
	})
}

func TestOutcomeWaitsForTheNextTokenAndTheClientRecovers(t *testing.T) {
	t.Parallel()
	w := newWorld(t, kinds[0], kinds[0].agreements(enforced))
	tokens, refusals := w.rotation(), make(chan struct{}, 1)
	revoke := tokens.next()
	rl := w.dial(sdk.WithTokenFile(tokens.path), sdk.WithDialOptions(grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			err := invoke(ctx, method, req, reply, cc, opts...)
			if link.RefusesAccess(err) {
				select {
				case refusals <- struct{}{}:
				default:
				}
			}
			return err
		})))
	w.during = func(context.Context) { revoke() }
	charge, done := w.start(w, rl), make(chan struct{})
	go func() {
		defer close(done)
		w.wantReply("charge 1")(charge("a"))
	}()
	// The first is the handler's own try, and the second the backlog's.
	for range 2 {
		select {
		case <-refusals:
		case <-done:
			t.Fatal("the report was given up")
		}
	}
	w.eventually("the service is unready", func() bool { return rl.Ready() != nil })

	tokens.next()
	<-done
	w.eventually("the service is ready", func() bool { return rl.Ready() == nil })
	w.wantReply("charge 1")(charge("a"))
	w.wantEffects(1)
}

func TestTokenFileThatCannotServeFailsDial(t *testing.T) {
	t.Parallel()
	w := newWorld(t, kinds[0], kinds[0].agreements(enforced))
	for why, opts := range map[string][]sdk.Option{
		"no such file": {sdk.WithTokenFile("")},
		"is empty":     {sdk.WithTokenFile(w.file("\r\n"))},
		"one word":     {sdk.WithTokenFile(w.file("Bearer secret"))},
		"not both":     {sdk.WithTokenFile(w.file("secret")), sdk.WithToken("secret")},
	} {
		_, err := sdk.Dial(t.Context(), w.ledger.Addr(), append(opts, sdk.AsService("payments"))...)
		w.wantRefusal(why)("", err)
	}
	_, err := sdk.Dial(t.Context(), "passthrough:///"+w.ledger.Addr(), sdk.AsService("payments"), sdk.WithTokenFile(w.file("secret")))
	w.wantRefusal("in the clear")("", err)
}
