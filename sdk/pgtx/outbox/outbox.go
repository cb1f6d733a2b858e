// Package outbox repeats calls until they have an outcome, and only if a PostgreSQL transaction commits.
//
// [Call] and [Publish] write a message in the transaction. A [Relay] delivers it through
// any outage, with one effect on an enforced step, and [Then] tells the application how
// it ended. pgtx.Setup creates the table.
//
// A message is sent only once its transaction is on disk, and on the synchronous standby if
// there is one. While that standby is away nothing is sent, and each taking counts as a try.
package outbox

import (
	"context"
	"errors"
	"iter"
	"log/slog"
	"net/http"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/appdb/pgxdb"
	core "github.com/retryledger/retryledger/internal/client/outbox"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

// Message is a message that has not been delivered yet.
type Message struct {
	// Serial names the message in this outbox.
	Serial int64
	// Destination is a gRPC method, or the name given to [Publish].
	Destination string
	// Scope and ID name its operation, and are the same in every delivery.
	Scope, ID string
	Payload   []byte
	WrittenAt time.Time
	// Tries counts the deliveries begun since it was written or requeued.
	Tries int
	// DueAt is when a relay may next take it. It is zero if the message is
	// parked: no relay takes it until [Requeue].
	DueAt time.Time
	// LastError says why the latest try that ended did not deliver it.
	LastError string

	// Waits counts the tries that only found that it must wait. They do not count toward MaxTries.
	Waits int
	// Successor is the ID that the guard puts in place of ID, once that has used up its rounds.
	Successor   string
	OrderingKey string
	References  []*pb.Reference
}

// Result is how a message ended.
type Result[R proto.Message] struct {
	Message
	// Outcome is Completed, Failed for a decline, or NotApplied for an operation that was cancelled.
	Outcome sdk.Outcome
	// Reply is the reply of the route's last guarded call. It is nil if none is kept, as after
	// a verdict that brought none. As a *retryledgerv1.Reply it holds a reply of any
	// protocol, an HTTP decline too.
	Reply R
	// Err is nil if, and only if, the outcome is Completed. It has the error's gRPC status.
	Err error
}

// Route delivers one message, and must pass its Scope and ID on to the consumer.
// It returns nil once the message is delivered. After an error it is called
// again later, unless [sdk.OutcomeOf] the error is Failed, which parks the message.
//
// The relay sees the guarded calls that a route makes with its context, over gRPC or
// HTTP or to a function. It waits out their outages, and gives them successors.
//
// A route must return when its context ends. One that makes several calls must go on after an
// error whose outcome is Completed, as when a verdict brought no reply: returning it finishes the message.
type Route func(context.Context, Message) error

// Publish writes a message for the route named destination, which is sent once tx commits.
//
// Of the options it uses [sdk.OperationID], [sdk.Scope], [sdk.Reference] and [OrderingKey].
// By default the ID is random, and the scope is that of the guarded handler that ctx
// belongs to, or empty. The message carries the trace context of ctx.
func Publish(ctx context.Context, tx pgx.Tx, destination string, payload []byte, opts ...sdk.CallOption) error {
	return core.Publish(ctx, pgxdb.In(tx), destination, payload, opts...)
}

// Call is [Publish] for a unary gRPC method, such as "/shop.v1.Receipts/SendReceipt",
// whose route is [GRPC]. To hear how it ended, see [RelayFor].
func Call(ctx context.Context, tx pgx.Tx, method string, req proto.Message, opts ...sdk.CallOption) error {
	return core.Call(ctx, pgxdb.In(tx), method, req, opts...)
}

// OrderingKey holds a message back until every earlier one with the same key is gone,
// whatever their destinations. The key is 1 to 255 printable ASCII characters.
//
// Writing the message locks the key until the transaction ends, so the order is that of the commits.
// Two transactions that take several keys in different orders can deadlock, and a long
// queue behind one key slows its destination.
func OrderingKey(key string) sdk.CallOption {
	return core.OrderingKey(key)
}

// GRPC is the route for messages written with [Call]. The connection must have
// [sdk.Client.DialOptions], and the method's generated package must be linked in.
func GRPC(conn grpc.ClientConnInterface) Route {
	return public(core.GRPC(conn))
}

// HTTP is a route that POSTs each payload to url, through the guard of rl and then base, which may be nil.
// The request needs a step whose sender is rl's service, and not "*". The outcome function of [Then] takes a *[sdk.Reply].
func HTTP(rl *sdk.Client, base http.RoundTripper, url, contentType string, opts ...httpguard.Option) Route {
	return public(core.HTTP(rl, base, url, contentType, opts...))
}

// Then gives a route an outcome function. Once a message has its final outcome, the relay
// calls outcome in the transaction that removes the message. That commits once, however
// many relays race. If outcome fails or panics it is rolled back, and called again later
// with the same result. It must not end the transaction.
//
// The route's last guarded call decides the outcome, unless that completed and the route
// then failed, or the route used [sdk.WithOutcome]. A cancellation is heard of at the next delivery.
func Then[R proto.Message](route Route, outcome func(context.Context, pgx.Tx, Result[R]) error) Route {
	return public(core.Then(shared(route), sharedOutcome(outcome)))
}

// List yields every message that has not been delivered, parked or not, oldest
// first. It ends after yielding an error.
func List(ctx context.Context, pool *pgxpool.Pool) iter.Seq2[Message, error] {
	return func(yield func(Message, error) bool) {
		core.List(ctx, pgxdb.New(pool))(func(m core.Message, err error) bool { return yield(Message(m), err) })
	}
}

// Requeue gives a parked message its tries again, under the same operation ID or its successor.
// On an observed step, or after keep_log, the work may run again: check first that it did not apply.
func Requeue(ctx context.Context, pool *pgxpool.Pool, serial int64) error {
	return core.Requeue(ctx, pgxdb.New(pool), serial)
}

// Discard removes a parked message for good. Its outcome function is not called.
func Discard(ctx context.Context, pool *pgxpool.Pool, serial int64) error {
	return core.Discard(ctx, pgxdb.New(pool), serial)
}

// Relay delivers an outbox's messages. Any number may run, in any processes.
type Relay struct {
	Pool *pgxpool.Pool
	// Routes has a route for each destination that this relay serves. Other
	// messages are left for other relays.
	Routes map[string]Route
	// Workers is how many messages of each destination are delivered at once. The default is 16.
	Workers int
	// Interval is how often an idle relay looks for messages. It is also the first
	// pause after an error, which doubles up to 5 minutes and is never shorter than
	// the ledger's cooldown. The default is 250 ms.
	Interval time.Duration
	// Timeout bounds one delivery, and should cover the step's budget. It bounds an outcome
	// function too. If a relay dies, its messages are taken again after twice this. The default is 30 s.
	Timeout time.Duration
	// MaxTries is how many deliveries a message gets before it is parked, not counting
	// its Waits. The default is 100.
	MaxTries int
	// Logger takes a line for each failure. The default is [slog.Default].
	Logger *slog.Logger
	// Metrics has the relay's Prometheus metrics while it runs. By default there are none.
	Metrics prometheus.Registerer

	// invalid is a mistake in the arguments of [RelayFor].
	invalid error
}

// RelayFor returns a relay for the messages that [Call] writes for one method. It sends
// them as [GRPC] does, and gives their outcomes to a function as [Then] does.
func RelayFor[R proto.Message](pool *pgxpool.Pool, conn grpc.ClientConnInterface, method string, outcome func(context.Context, pgx.Tx, Result[R]) error) Relay {
	route, err := core.RouteFor(conn, method, sharedOutcome(outcome))
	return Relay{Pool: pool, Routes: map[string]Route{method: public(route)}, invalid: err}
}

// Run delivers messages until ctx ends, then lets the deliveries under way
// finish and returns nil. It outlasts outages of the database, and returns an
// error only if the relay's fields cannot work. It logs that error too.
func (r Relay) Run(ctx context.Context) error {
	if r.Pool == nil {
		r.invalid = errors.New("the relay has no Pool")
	}
	routes := map[string]core.Route{}
	for destination, route := range r.Routes {
		routes[destination] = shared(route)
	}
	return core.Relay{
		DB: pgxdb.New(r.Pool), Routes: routes, Workers: r.Workers, Interval: r.Interval, Timeout: r.Timeout,
		MaxTries: r.MaxTries, Logger: r.Logger, Metrics: r.Metrics, Invalid: r.invalid,
	}.Run(ctx)
}
