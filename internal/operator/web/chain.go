package web

import (
	"context"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

const (
	// maxChildren bounds an operation's own children, and maxLinks the other relatives that are read.
	maxChildren  = 100
	maxLinks     = 100
	maxAncestors = 32
)

// chain is an operation with its ancestors, and all that descends from them.
type chain struct {
	Root *chainLink
	// Lost is the root's parent, if it has one that is not shown.
	Lost *pb.OperationKey
	// First is the link to settle first, if the chain has a doubt.
	First *chainLink
	// Cut means that some links are left out.
	Cut bool
}

type chainLink struct {
	*pb.Operation
	Link        link
	Here, First bool
	Children    []*chainLink
}

type chainReader struct {
	*site
	chain
	queue filter
	// lineage holds the page's operation, and then its ancestors.
	lineage []*pb.Operation
	here    *chainLink
	seen    map[string]bool
	room    int
}

// chain is nil for an operation with no relatives. Its own children have been read already.
func (s *site) chain(ctx context.Context, f filter, op *pb.Operation, children *pb.ListOperationsResponse) (*chain, error) {
	if op.GetParent() == nil && len(children.GetOperations()) == 0 {
		return nil, nil
	}
	r := chainReader{site: s, queue: f, lineage: []*pb.Operation{op}, seen: map[string]bool{}, room: maxLinks}
	if err := r.climb(ctx); err != nil {
		return nil, err
	}
	// From the page's operation outwards, so that what is left out is the most distant.
	for _, ancestor := range r.lineage {
		below := r.Root
		r.Root = r.newLink(ancestor)
		if below == nil {
			r.here, r.Root.Here = r.Root, true
		}
		if err := r.descend(ctx, r.Root, children, below); err != nil {
			return nil, err
		}
		children = nil
	}
	if r.First = firstToSettle(r.here, false); r.First == nil {
		r.First = firstToSettle(r.Root, false)
	}
	if r.First != nil {
		r.First.First = true
	}
	return &r.chain, nil
}

// climb reads the ancestors. Clients name the parents, so they may form a circle.
func (r *chainReader) climb(ctx context.Context) error {
	r.seen[operationURL(r.lineage[0].GetKey())] = true
	for parent := r.lineage[0].GetParent(); parent != nil && !r.seen[operationURL(parent)]; parent = r.lineage[len(r.lineage)-1].GetParent() {
		if len(r.lineage) > maxAncestors {
			r.Cut = true
			break
		}
		status, err := r.Status(ctx, &pb.StatusRequest{Key: parent})
		if reason := rpcerr.Reason(err); reason == pb.Reason_REASON_UNKNOWN_OPERATION || reason == pb.Reason_REASON_UNKNOWN_STEP {
			r.Lost = parent
			break
		} else if err != nil {
			return err
		}
		r.lineage, r.seen[operationURL(parent)] = append(r.lineage, status.GetOperation()), true
	}
	return nil
}

func (r *chainReader) newLink(op *pb.Operation) *chainLink {
	return &chainLink{Operation: op, Link: r.queue.Link(op.GetKey())}
}

// descend gives a link its descendants. It reads the children unless they are given,
// and known is one of them that is whole already, or nil.
func (r *chainReader) descend(ctx context.Context, l *chainLink, children *pb.ListOperationsResponse, known *chainLink) (err error) {
	if children == nil && r.room > 0 {
		if children, err = r.operations(ctx, &pb.ListOperationsRequest{Parent: l.GetKey()}, r.room); err != nil {
			return err
		}
		r.room -= len(children.GetOperations())
	}
	r.Cut = r.Cut || children == nil || children.GetNextPageToken() != ""
	for _, op := range children.GetOperations() {
		switch id := operationURL(op.GetKey()); {
		case known != nil && ident.SameKey(op.GetKey(), known.GetKey()):
			l.Children = append(l.Children, known)
		case !r.seen[id]:
			r.seen[id] = true
			child := r.newLink(op)
			if err := r.descend(ctx, child, nil, nil); err != nil {
				return err
			}
			l.Children = append(l.Children, child)
		}
	}
	if known != nil && !slices.Contains(l.Children, known) {
		l.Children = append(l.Children, known)
	}
	return nil
}

// firstToSettle works upwards, as a verdict on a parent rests on what became of its children.
// A link that is still under way counts only if an uncertain ancestor waits for it.
func firstToSettle(l *chainLink, awaited bool) *chainLink {
	uncertain := l.GetState() == pb.State_STATE_UNCERTAIN
	for _, child := range l.Children {
		if first := firstToSettle(child, awaited || uncertain); first != nil {
			return first
		}
	}
	if uncertain || awaited && !protocol.Settled(l.GetState()) && l.GetState() != pb.State_STATE_NOT_APPLIED {
		return l
	}
	return nil
}
