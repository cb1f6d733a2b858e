package server

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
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

func (s ledgerService) ListSettlements(ctx context.Context, req *pb.ListSettlementsRequest) (*pb.ListSettlementsResponse, error) {
	if wait := req.GetWait(); wait != nil && (!wait.IsValid() || wait.AsDuration() < 0) {
		return nil, badRequest("wait must be a duration of zero or more")
	}
	if n := len(req.GetAfterDigest()); n != 0 && n != sha256.Size {
		return nil, badRequest("after_digest is not a last_digest that this feed returned")
	}
	// A settlement names no revision, so the current one says who may read it.
	err := s.checkReader(ctx, req.GetStep(), req.GetService(), func(revisions []*pb.Agreement) []*pb.Agreement {
		return revisions[len(revisions)-1:]
	})
	if err != nil {
		return nil, err
	}
	enough, end, err := s.beginWait(req.GetWait().AsDuration())
	if err != nil {
		return nil, err
	}
	defer end()
	var read *pb.ListSettlementsResponse
	see := func(latest *pb.ListSettlementsResponse) (bool, error) {
		read = latest
		return len(read.GetSettlements()) > 0 || read.GetRestarted(), nil
	}
	page := feedPage{req.GetStep(), req.GetAfter(), string(req.GetAfterDigest()), pageSize(req.GetPageSize(), maxOperationsPage)}
	err = s.feeds.await(ctx, enough, page, see)
	restarted := read.GetRestarted()
	if err == nil && restarted {
		err = s.feeds.await(ctx, enough, feedPage{step: page.step, size: page.size}, see)
	}
	if err != nil {
		return nil, s.failed(ctx, err)
	}
	return &pb.ListSettlementsResponse{Settlements: read.GetSettlements(), Restarted: restarted, LastDigest: read.GetLastDigest()}, nil
}

func (s *Server) readFeeds(ctx context.Context, pages []feedPage) []sighting[*pb.ListSettlementsResponse] {
	last, entries, continues, err := s.readFeed(ctx, pages[0])
	if err != nil {
		return slices.Repeat([]sighting[*pb.ListSettlementsResponse]{{err: s.public(err)}}, len(pages))
	}
	if !continues {
		return []sighting[*pb.ListSettlementsResponse]{{value: &pb.ListSettlementsResponse{Restarted: true}}}
	}
	settlements := make([]*pb.Settlement, len(entries))
	for i, entry := range entries {
		settlements[i] = &pb.Settlement{}
		if err := proto.Unmarshal(entry.Data, settlements[i]); err != nil {
			return []sighting[*pb.ListSettlementsResponse]{{err: fmt.Errorf("%w: settlement %d of %s: %w", errDamaged, entry.Position, pages[0].step, err)}}
		}
		settlements[i].Position = entry.Position
	}
	if settlements = fitPage(settlements, pages[0].size); len(settlements) > 0 {
		last = entries[len(settlements)-1]
	}
	return []sighting[*pb.ListSettlementsResponse]{{value: &pb.ListSettlementsResponse{Settlements: settlements, LastDigest: digestOf(last)}}}
}

// readFeed reads the reader's last entry, which is zero if it was purged, and those
// after it. The feed does not continue there if a restore has taken that entry away.
func (s *Server) readFeed(ctx context.Context, page feedPage) (last store.Entry, later []store.Entry, continues bool, err error) {
	later, err = s.store.Settlements(ctx, page.step, max(page.after, 1)-1, page.size+1)
	switch {
	case err != nil || page.after == 0:
	case len(later) == 0:
		end, err := s.store.FeedEnd(ctx, page.step)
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
