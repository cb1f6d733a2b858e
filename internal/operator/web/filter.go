package web

import (
	"cmp"
	"fmt"
	"maps"
	"net/url"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

const anyState = "any"

// filter is a queue's address, by parameter. It follows an operator from one
// operation to the next. It is nil for an operation that was not opened from a queue.
type filter map[string]string

func newFilter(query url.Values) filter {
	f := filter{}
	for _, name := range []string{"state", "step", "finding", "scope", "reference", "observed", "audit", "from", "before", "order", "after"} {
		if value := strings.TrimSpace(query.Get(name)); value != "" {
			f[name] = value
		}
	}
	f["state"] = cmp.Or(f["state"], "uncertain")
	return f
}

// queue is the filter that the address of an operation's page carries.
func (v *visit) queue() filter {
	query, err := url.ParseQuery(v.query("queue"))
	if err != nil || len(query) == 0 {
		return nil
	}
	return newFilter(query)
}

func (f filter) encode() string {
	query := url.Values{}
	for name, value := range f {
		query.Set(name, value)
	}
	return query.Encode()
}

// URL leads to the queue, with pairs of names and values changed.
func (f filter) URL(pairs ...string) string {
	changed := filter{}
	maps.Copy(changed, f)
	for i := 0; i < len(pairs); i += 2 {
		changed[pairs[i]] = pairs[i+1]
	}
	var all []string
	for name, value := range changed {
		all = append(all, name, value)
	}
	return address("/operations", all...)
}

// link leads to an operation.
type link struct {
	*pb.OperationKey
	URL string
}

// Link leads to an operation, and keeps the filter.
func (f filter) Link(key *pb.OperationKey) link { return link{key, f.operationURL(key)} }

func (f filter) operationURL(key *pb.OperationKey, pairs ...string) string {
	return address("/operation", append(keyPairs(key), append(pairs, "queue", f.encode())...)...)
}

func (f filter) uncertain() bool { return enum.Normalize(f["state"]) == "uncertain" }

// ByStep reports a queue of all that waits for a verdict, in one step or in every one.
func (f filter) ByStep() bool {
	return f.uncertain() && f["finding"]+f["scope"]+f["reference"]+f["observed"]+f["audit"]+f["from"]+f["before"] == ""
}

// Narrowed reports a queue that is not simply every uncertain operation.
func (f filter) Narrowed() bool { return !f.ByStep() || f["step"] != "" }

// request lists the queue from its start.
func (f filter) request() (*pb.ListOperationsRequest, error) {
	req := &pb.ListOperationsRequest{Step: f["step"], NewestFirst: f["order"] == "newest", Reference: explain.ParseReference(f["reference"])}
	if f["state"] != anyState {
		state, err := explain.ParseState(f["state"])
		if err != nil {
			return nil, badAddress(err)
		}
		req.States, req.SkipObservedDoubt = []pb.State{state}, f["observed"] == ""
	}
	if f["finding"] != "" {
		finding, err := explain.ParseFinding(f["finding"])
		if err != nil {
			return nil, badAddress(err)
		}
		req.Findings = []pb.FindingKind{finding}
	}
	if kind := f["audit"]; kind != "" {
		if req.AuditKind = enum.Named[pb.AuditKind](strings.ToUpper(kind)); req.AuditKind == 0 {
			return nil, badAddress(fmt.Errorf("%.40q is not a kind that the audit reports", kind))
		}
	}
	if scope := f["scope"]; scope != "" {
		req.Scope = &scope
	}
	var err error
	if req.CreatedFrom, err = f.Time("from"); err != nil {
		return nil, err
	}
	req.CreatedBefore, err = f.Time("before")
	return req, err
}

// Time reads a parameter that bounds when operations began. It is nil if there is none.
func (f filter) Time(name string) (*timestamppb.Timestamp, error) {
	if f[name] == "" {
		return nil, nil
	}
	t, err := time.Parse(time.RFC3339Nano, f[name])
	if err != nil {
		return nil, badAddress(fmt.Errorf("%.40q is not a time such as 2026-01-31T12:00:00Z", f[name]))
	}
	return timestamppb.New(t), nil
}
