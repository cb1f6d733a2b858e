package api

import (
	"context"
	"errors"
	"strconv"
	"time"

	"golang.org/x/sync/semaphore"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/catalog"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/watch"
	"github.com/retryledger/retryledger/registry"
)

const (
	maxPostsPage               = 500
	minPostToken, maxPostToken = 8, 64
	maxThreadCalls             = 2
	threadCallsWait            = 5 * time.Second
)

// threadService serves the threads straight from the store, so that every server shows the same.
type threadService struct {
	pb.UnimplementedThreadsServer
	catalog *catalog.Catalog
	watches *watch.Watches
	calls   *semaphore.Weighted
}

func (s *threadService) ListPosts(ctx context.Context, req *pb.ListPostsRequest) (*pb.ListPostsResponse, error) {
	return threadCall(ctx, s, req, s.listPosts)
}

func (s *threadService) AddPost(ctx context.Context, req *pb.AddPostRequest) (*pb.AddPostResponse, error) {
	if n := len(req.GetToken()); n < minPostToken || n > maxPostToken {
		return nil, fault.BadRequest("token must be %d to %d random bytes, not %d", minPostToken, maxPostToken, n)
	}
	return threadCall(ctx, s, req, s.catalog.AddPost)
}

// threadCall lets a few calls at a time reach the database. Reading needs no
// login, and must not take the connections that commits need.
func threadCall[Req interface{ GetWorkflow() string }, Resp any](
	ctx context.Context, s *threadService, req Req, call func(context.Context, Req) (*Resp, error),
) (*Resp, error) {
	if err := registry.CheckName(req.GetWorkflow()); err != nil {
		return nil, fault.BadRequest("workflow: %v", err)
	}
	patience, end, err := s.watches.Begin(threadCallsWait)
	if err != nil {
		return nil, err
	}
	defer end()
	err = fault.While(ctx, patience, func(ctx context.Context) error { return s.calls.Acquire(ctx, 1) })
	if err != nil && errors.Is(patience.Err(), context.DeadlineExceeded) {
		return nil, fault.Overloaded("calls about threads")
	} else if err != nil {
		return nil, err
	}
	defer s.calls.Release(1)
	return call(ctx, req)
}

func (s *threadService) listPosts(ctx context.Context, req *pb.ListPostsRequest) (*pb.ListPostsResponse, error) {
	head, err := s.catalog.Head(ctx, req.GetWorkflow())
	if err != nil {
		return nil, err
	}
	var after uint64
	if token := req.GetPageToken(); token != "" {
		if after, err = strconv.ParseUint(token, 10, 64); err != nil || after > head.GetNumber() {
			return nil, errBadPageToken
		}
	}
	size := min(uint64(pageSize(req.GetPageSize(), maxPostsPage)), head.GetNumber()-after)
	posts, err := s.catalog.Posts(ctx, req.GetWorkflow(), after, int(size))
	if err != nil {
		return nil, err
	}
	resp := &pb.ListPostsResponse{Posts: posts, Head: &pb.ThreadHead{Number: head.GetNumber(), Hash: head.GetHash()}}
	if n := len(posts); n > 0 && posts[n-1].GetNumber() < head.GetNumber() {
		resp.NextPageToken = strconv.FormatUint(posts[n-1].GetNumber(), 10)
	}
	return resp, nil
}
