package gatewayguard

import (
	"cmp"
	"context"
	"net/http"
	"strconv"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// label moves the guard's trailers into headers, which every client gets, and returns the outcome.
func label(ctx context.Context, h http.Header) pb.Outcome {
	md, _ := runtime.ServerMetadataFromContext(ctx)
	// Only the trailer is the guard's. A header matcher may pass on what a handler has copied.
	for _, name := range []string{httpwire.OutcomeHeader, httpwire.GuardHeader, httpwire.ReplayedHeader} {
		md.HeaderMD.Delete(name)
		h.Del(name)
	}
	if len(md.TrailerMD.Get(guard.ReplayedHeader)) > 0 {
		h.Set(httpwire.ReplayedHeader, "true")
	}
	outcome := guard.ParseOutcome(md.TrailerMD.Get(guard.OutcomeHeader))
	if outcome != pb.Outcome_OUTCOME_UNSPECIFIED {
		httpwire.SetOutcome(h, outcome)
	}
	return outcome
}

func labelReply(ctx context.Context, w http.ResponseWriter, _ proto.Message) error {
	label(ctx, w.Header())
	return nil
}

// fail answers a refusal with a problem, and leaves any other error to the application's handler.
func (gw *gateway) fail(ctx context.Context, _ *runtime.ServeMux, marshaler runtime.Marshaler, w http.ResponseWriter, r *http.Request, err error) {
	outcome, e := cmp.Or(label(ctx, w.Header()), pb.Outcome_OUTCOME_UNCERTAIN), rpcerr.From(err)
	if e.Reason == pb.Reason_REASON_UNSPECIFIED {
		if len(gw.stepsOf(ctx, r)) > 0 {
			// With no trailer, the status proves nothing: a reply that is too large for the gateway is a 429.
			httpwire.SetOutcome(w.Header(), outcome)
		}
		runtime.HTTPError(ctx, gw.plain, marshaler, w, r, err)
		return
	}
	problem := httpwire.Problem{Reason: e.Reason, Outcome: outcome, Detail: e.Message, RetryAfter: e.RetryAfter, DuplicateOf: e.DuplicateOf}
	if e.Code != (guard.Conclusion{Reason: e.Reason}).Code() {
		// The step's uncertain_as has replaced the code.
		problem.Shown = strconv.Itoa(runtime.HTTPStatusFromCode(e.Code))
	}
	problem.Write(w, r)
}
