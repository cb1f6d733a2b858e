// Package gatewayguard lets HTTP callers reach a guarded gRPC server through grpc-gateway.
//
// The gateway claims nothing. It carries what names an operation to the server's
// interceptor, and gives the outcome and any refusal back as package httpguard would.
//
// Callers that bring only an idempotency key need a grpc step with sender "*". A sender with
// httpguard's transport can join them, with an external, repeatable step on the gateway's route.
// If all callers have the transport, put an http step on that route and none on the method, and
// give the transport [Replays]. Without that, a lost reply ends as NO_RESULT, with the right outcome.
package gatewayguard

import (
	"context"
	"net/http"
	"slices"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"

	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/sdk"
)

// NewServeMux is [runtime.NewServeMux] with the guard's options added to opts. An error
// handler among those gets every error but the guard's refusals.
//
// The client only reads the agreements. It is that of the service behind the gateway, or of a
// passive hop in its steps. Register services with a connection: RegisterXHandlerServer runs
// no interceptors, so its guarded methods are refused. To keep it, use an http step, and put
// httpguard's middleware around the mux.
//
// The mux passes on the idempotency key, the permit, the scope, and a step's id_header and
// match_headers, so a [runtime.WithMetadata] in opts must not.
func NewServeMux(client *sdk.Client, opts ...runtime.ServeMuxOption) *runtime.ServeMux {
	g := (*guard.Guard)(client)
	gw := &gateway{guard: g, received: httpwire.Receiving(g), forwarded: httpwire.Sending(g), plain: runtime.NewServeMux(opts...)}
	// The label goes first, as the application's own forwarding options may write the status.
	opts = slices.Insert(slices.Clip(opts), 0, runtime.WithForwardResponseOption(labelReply))
	return runtime.NewServeMux(append(opts,
		runtime.WithMiddlewares(answerRefusals),
		runtime.WithMetadata(gw.annotate),
		runtime.WithErrorHandler(gw.fail),
	)...)
}

type gateway struct {
	guard               *guard.Guard
	received, forwarded *httpwire.Router
	// plain has only the application's options, and so its error handler.
	plain *runtime.ServeMux
}

// refusal stops a call before it is made. Only an annotator learns the call's
// method, and as that can return no error, it panics with one of these.
type refusal struct{ guard.Conclusion }

func answerRefusals(next runtime.HandlerFunc) runtime.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request, params map[string]string) {
		defer func() {
			switch p := recover().(type) {
			case nil:
			case refusal:
				httpwire.ProblemOf(p.Conclusion).Write(w, r)
			default:
				panic(p)
			}
		}()
		next(w, r, params)
	}
}

// method is that of the call being served, or empty if the request fitted no route.
func method(ctx context.Context) string {
	name, _ := runtime.RPCMethod(ctx)
	return name
}
