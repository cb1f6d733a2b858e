package sim

import (
	"context"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/sdk"
)

// replica is one process, with its own client and its own troubles in reaching the ledger.
type replica struct {
	*world
	name string
	// client is nil for a third party.
	client *sdk.Client
	// A replica that is cut off for good has crashed.
	cutOff, overloaded span
	// pausedUntil is when a replica that froze in mid-work hears from the ledger again.
	pausedUntil atomic.Int64
	// send makes a call to the next service.
	send func(context.Context, request) answer
}

const forever = time.Duration(math.MaxInt64)

var errNoRoute = status.Error(codes.Unavailable, "the ledger is out of reach")

func (w *world) newReplica(service string, n int) *replica {
	r := &replica{world: w, name: fmt.Sprint(service, n)}
	d := w.dice(r.name)
	switch {
	case w.plan.overload && service == "gateway":
		from := d.between(0, 4*time.Second)
		r.overloaded = span{from, from + 3*time.Second}
	case w.plan.ledgerFaults == 0:
	case n == 2 && d.percent(20):
		r.cutOff = span{d.between(0, stormy), forever}
	case d.percent(30):
		r.cutOff = d.span(7 * time.Second)
	case d.percent(10):
		r.overloaded = d.span(2 * time.Second)
	}
	w.log(r.name, "will be cut off %v, and shed %v", r.cutOff, r.overloaded)

	var err error
	r.client, err = sdk.Dial(w.t.Context(), "passthrough:///ledger",
		sdk.AsService(service), sdk.WithInstance(r.name), sdk.WithScope(tenantOf), sdk.WithLogger(slog.New(slog.DiscardHandler)),
		sdk.WithDialOptions(append(pipeOptions(dialer(w.ledger)), grpc.WithUnaryInterceptor(r.askLedger), grpc.WithStreamInterceptor(r.followLedger))...))
	w.must(err)
	w.t.Cleanup(func() { w.must(r.client.Close()) })
	w.replicas = append(w.replicas, r)
	return r
}

func (r *replica) crashed() bool { return r.cutOff.to == forever && r.cutOff.has(r.now()) }

func (r *replica) reachesLedger() bool {
	now := r.now()
	return !r.begun() || !r.cutOff.has(now) && !r.outage.has(now) && now >= time.Duration(r.pausedUntil.Load())
}

// observes reports whether the replica's copy of the agreements has a step in observe mode.
func (r *replica) observes(s *step) bool {
	return (*guard.Guard)(r.client).Steps().Current(s.key()).GetMode() == pb.Mode_MODE_OBSERVE
}

// askLedger is the network between the replica and the ledger.
func (r *replica) askLedger(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	batch, _ := req.(*pb.BatchRequest)
	d := r.dice(r.name + method + subjectOf(req))
	if err := sleep(ctx, d.between(time.Millisecond, 9*time.Millisecond)); err != nil {
		return err
	}
	again := func() {
		// The caller may have gone, and its messages with it.
		late, into := proto.CloneOf(batch), new(pb.BatchResponse)
		r.at(r.now()+d.between(0, longestDelay), func() { r.logBatch("late ", late, into, invoke(context.Background(), method, late, into, cc)) })
	}
	fault := ""
	if r.faulty() && batch != nil && d.percent(r.plan.ledgerFaults) {
		fault = oneOf(d, "request lost", "request late", "request repeated", "reply lost", "reply late")
	}
	switch {
	case !r.reachesLedger(), fault == "request lost":
		return errNoRoute
	case r.faulty() && r.overloaded.has(r.now()):
		return rpcerr.New(pb.Reason_REASON_OVERLOADED, "the server has no room")
	case fault == "request late":
		again()
		return errNoRoute
	case fault == "request repeated":
		again()
	}
	err := invoke(ctx, method, req, reply, cc, opts...)
	if results, ok := reply.(*pb.BatchResponse); ok {
		r.logBatch(fault+" ", batch, results, err)
	}
	pause := d.between(time.Millisecond, 9*time.Millisecond)
	if fault == "reply late" {
		pause = d.between(0, longestDelay)
	}
	if err := sleep(ctx, pause); err != nil {
		return err
	}
	if fault == "reply lost" || !r.reachesLedger() {
		return errNoRoute
	}
	return err
}

// subjectOf tells apart the requests that one replica makes at one instant.
func subjectOf(req any) string {
	var subjects []string
	switch req := req.(type) {
	case *pb.StatusRequest:
		return nameOf(req.GetKey())
	case *pb.BatchRequest:
		for _, item := range req.GetItems() {
			asked, key := describeItem(item)
			subjects = append(subjects, asked+nameOf(key))
		}
	}
	slices.Sort(subjects)
	return strings.Join(subjects, "")
}

// followLedger holds back news of the agreements while the ledger is out of reach.
func (r *replica) followLedger(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	if !r.reachesLedger() {
		return nil, errNoRoute
	}
	stream, err := open(ctx, desc, cc, method, opts...)
	return fragileStream{stream, r}, err
}

type fragileStream struct {
	grpc.ClientStream
	replica *replica
}

func (s fragileStream) RecvMsg(m any) error {
	if err := s.ClientStream.RecvMsg(m); err != nil || s.replica.reachesLedger() {
		return err
	}
	return errNoRoute
}

// sleep fails as a gRPC call does if ctx ends first.
func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

func (r *replica) logBatch(fault string, batch *pb.BatchRequest, results *pb.BatchResponse, err error) {
	for i, item := range batch.GetItems() {
		asked, key := describeItem(item)
		if key.GetStep() == "shop/noise" {
			continue
		}
		told := fmt.Sprint(err)
		if err == nil {
			told = describeResult(results.GetResults()[i])
		}
		r.log(r.name, "%s", strings.TrimSpace(fmt.Sprintf("%s%s on %s: %s", fault, asked, nameOf(key), told)))
	}
}

func describeItem(item *pb.BatchItem) (string, *pb.OperationKey) {
	switch req := item.GetRequest().(type) {
	case *pb.BatchItem_RecordAttempt:
		return fmt.Sprintf("%s after %q", req.RecordAttempt.GetIntent(), req.RecordAttempt.GetEnding().GetStatus()), req.RecordAttempt.GetKey()
	case *pb.BatchItem_Complete:
		return fmt.Sprint(req.Complete.GetOutcome(), " ", req.Complete.GetStatus()), req.Complete.GetKey()
	case *pb.BatchItem_Resolve:
		return fmt.Sprint(req.Resolve.GetKind(), " fencing ", req.Resolve.GetFencedAttempts()), req.Resolve.GetKey()
	}
	name, req := chosen[interface{ GetKey() *pb.OperationKey }](item)
	return name, req.GetKey()
}

func describeResult(result *pb.BatchResult) string {
	_, resp := chosen[interface{ GetAnswer() *pb.Answer }](result)
	if resp == nil {
		return fmt.Sprint(result.GetStatus().GetOperation().GetState(), " ", result.GetError().GetMessage())
	}
	a := resp.GetAnswer()
	text := fmt.Sprint(a.GetDecision(), " ", a.GetState(), " attempt ", a.GetAttempt())
	if a.GetReason() != pb.Reason_REASON_UNSPECIFIED {
		text += " " + a.GetReason().String()
	}
	return text
}

// chosen is the name and the value of the message in m's one oneof. The value is nil unless it is a T.
func chosen[T any](m proto.Message) (string, T) {
	field := m.ProtoReflect().WhichOneof(m.ProtoReflect().Descriptor().Oneofs().Get(0))
	value, _ := m.ProtoReflect().Get(field).Message().Interface().(T)
	return string(field.Name()), value
}
