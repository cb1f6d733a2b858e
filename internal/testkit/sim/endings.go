package sim

import (
	"fmt"
	"slices"

	"google.golang.org/grpc/codes"

	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/sdk"
)

// truth is what became of the work behind a reply.
type truth int

const (
	applied truth = iota
	nothing
	// anything means that the work applied, or did not, or will after the reply.
	anything
)

// ending is one way in which a handler or a provider can answer. Each is honest:
// it keeps to the assumptions of the guarantees, and to no more than those.
type ending struct {
	name  string
	truth truth
	// code and status are the reply over gRPC and HTTP. With a code of none, or no status, there is no such reply.
	code     codes.Code
	status   int
	header   map[string]string
	declared *sdk.Outcome
	// from limits who answers so.
	from []protocol.Source
	// transaction is the state in which the handler leaves its receipt's transaction.
	transaction protocol.Transaction
	// silent waits for the context to end, and panics never returns.
	silent, panics bool
}

const none = codes.Code(99)

var (
	ownHandler = []protocol.Source{protocol.Handler}
	thirdParty = []protocol.Source{protocol.ThirdParty}

	success     = &ending{name: "success", truth: applied, code: codes.OK, status: 201}
	rejection   = &ending{name: "rejection", truth: nothing, code: codes.InvalidArgument, status: 402}
	busy        = &ending{name: "too many requests", truth: nothing, code: codes.ResourceExhausted, status: 429}
	serverError = &ending{name: "server error", truth: anything, code: codes.Internal, status: 500}
	notApplied  = &ending{name: "declared not applied", truth: nothing, code: codes.Unavailable, status: 503, declared: new(sdk.NotApplied), from: ownHandler}
	unavailable = &ending{name: "unavailable", truth: anything, code: codes.Unavailable, status: 503}
	timeout     = &ending{name: "timeout", truth: anything, code: codes.DeadlineExceeded, status: 408}
	crash       = &ending{name: "panic", truth: anything, status: 500, panics: true}
)

// endings has every row of the table of what a reply proves.
var endings = []*ending{
	success, rejection, busy, serverError, notApplied, unavailable, timeout, crash,
	{name: "see other", truth: applied, code: none, status: 303, header: map[string]string{"Location": "/receipt"}},
	{name: "found", truth: applied, code: none, status: 302, header: map[string]string{"Location": "/receipt"}, from: ownHandler},
	{name: "login page", truth: nothing, code: none, status: 302, header: map[string]string{"Location": "/login"}, from: thirdParty},
	{name: "moved", truth: anything, code: none, status: 307, header: map[string]string{"Location": "http://elsewhere{path}"}},
	{name: "slash redirect", truth: nothing, code: none, status: 308, header: map[string]string{"Location": "{path}/"}},
	{name: "cancelled", truth: anything, code: codes.Canceled, status: 499},
	{name: "status in uncertain_on", truth: anything, code: codes.OutOfRange, status: 400},
	{name: "key in use", truth: anything, code: codes.Aborted, status: 409, from: thirdParty},
	{name: "gRPC error in a 200", truth: anything, code: none, status: 200, header: map[string]string{"Content-Type": "application/grpc-web", "Grpc-Status": "13"}},
	{name: "broken off", truth: anything, code: none, status: 200, header: map[string]string{"Content-Length": "999"}, from: thirdParty},
	{name: "declared failed", truth: nothing, code: codes.Internal, status: 500, declared: new(sdk.Failed), from: ownHandler},
	{name: "declared uncertain", truth: anything, code: codes.InvalidArgument, status: 422, declared: new(sdk.Uncertain), from: ownHandler},
	{name: "silence", truth: anything, status: 200, silent: true, from: ownHandler},
	{name: "rejection after a commit", truth: anything, code: codes.AlreadyExists, status: 409, transaction: protocol.MayHaveCommitted, from: ownHandler},
	{name: "error after a rollback", truth: nothing, code: codes.Unavailable, status: 503, transaction: protocol.RolledBack, from: ownHandler},
}

func (e *ending) transports() []transport {
	switch {
	case e.code == none:
		return []transport{overHTTP}
	case e.silent, slices.Equal(e.from, thirdParty):
		// A function that returns no error has succeeded, and none is a third party's.
		return []transport{overGRPC, overHTTP}
	}
	return []transport{overGRPC, overHTTP, asFunction}
}

func (e *ending) on(t transport) string { return fmt.Sprintf("reply over %s: %s", t, e.name) }

// fits reports whether the receiver of s can honestly end so.
func (e *ending) fits(s *step, observed bool) bool {
	source := protocol.Handler
	if s.external {
		source = protocol.ThirdParty
	}
	// "Failed" speaks for every run, and another may still apply. Without a guard that holds it back, silence is a success.
	dishonest := s.idempotent && e.declared != nil && *e.declared == sdk.Failed || observed && e.silent
	return !dishonest && slices.Contains(e.transports(), s.transport) && (e.from == nil || slices.Contains(e.from, source))
}
