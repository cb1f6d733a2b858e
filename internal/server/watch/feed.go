package watch

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
)

// feedPage names a page of a step's settlements.
type feedPage struct {
	step  string
	after uint64
	// afterDigest is what the reader saw at that position, or empty.
	afterDigest string
	size        int
}

// Settlements returns a page of a feed, and waits as the request allows for it to hold something.
func (w *Watches) Settlements(ctx context.Context, req *pb.ListSettlementsRequest, size int) (*pb.ListSettlementsResponse, error) {
	enough, end, err := w.Begin(req.GetWait().AsDuration())
	if err != nil {
		return nil, err
	}
	defer end()
	var read *pb.ListSettlementsResponse
	see := func(latest *pb.ListSettlementsResponse, _ bool) (bool, error) {
		read = latest
		return len(read.GetSettlements()) > 0 || read.GetRestarted(), nil
	}
	page := feedPage{req.GetStep(), req.GetAfter(), string(req.GetAfterDigest()), size}
	err = w.feeds.await(ctx, enough, page, see)
	restarted := read.GetRestarted()
	if err == nil && restarted {
		err = w.feeds.await(ctx, enough, feedPage{step: page.step, size: page.size}, see)
	}
	if err != nil {
		return nil, err
	}
	return &pb.ListSettlementsResponse{Settlements: read.GetSettlements(), Restarted: restarted, LastDigest: read.GetLastDigest()}, nil
}

// readFeeds reads the first page. If the database fails, that is the answer for them all.
func (w *Watches) readFeeds(ctx context.Context, pages []feedPage) []sighting[*pb.ListSettlementsResponse] {
	var first sighting[*pb.ListSettlementsResponse]
	first.value, first.err = w.readPage(ctx, pages[0])
	if first.err == nil || errors.Is(first.err, fault.ErrDamaged) {
		pages = pages[:1]
	}
	return slices.Repeat([]sighting[*pb.ListSettlementsResponse]{first}, len(pages))
}

func (w *Watches) readPage(ctx context.Context, page feedPage) (*pb.ListSettlementsResponse, error) {
	last, entries, continues, err := w.readFeed(ctx, page)
	if err != nil || !continues {
		return &pb.ListSettlementsResponse{Restarted: true}, err
	}
	settlements := make([]*pb.Settlement, len(entries))
	for i, entry := range entries {
		settlements[i] = &pb.Settlement{}
		if err := proto.Unmarshal(entry.Data, settlements[i]); err != nil {
			return nil, fmt.Errorf("%w: settlement %d of %s: %w", fault.ErrDamaged, entry.Position, page.step, err)
		}
		settlements[i].Position = entry.Position
	}
	if settlements = limits.FitPage(settlements, page.size); len(settlements) > 0 {
		last = entries[len(settlements)-1]
	}
	return &pb.ListSettlementsResponse{Settlements: settlements, LastDigest: digestOf(last)}, nil
}

// readFeed reads the reader's last entry, which is zero if it was purged, and those
// after it. The feed does not continue there if a restore has taken that entry away.
func (w *Watches) readFeed(ctx context.Context, page feedPage) (last store.Entry, later []store.Entry, continues bool, err error) {
	later, err = w.db.Settlements(ctx, page.step, max(page.after, 1)-1, page.size+1)
	switch {
	case err != nil || page.after == 0:
	case len(later) == 0:
		end, err := w.db.FeedEnd(ctx, page.step)
		return last, nil, page.after <= end, err
	case later[0].Position == page.after:
		return later[0], later[1:], page.afterDigest == "" || page.afterDigest == string(digestOf(later[0])), nil
	}
	return last, later, true, err
}

func digestOf(entry store.Entry) []byte {
	sum := sha256.Sum256(entry.Data)
	return sum[:]
}
