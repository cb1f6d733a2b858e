package server

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/registry"
)

const (
	maxPostsPage = 500
	// In any postWindow, a thread takes this many posts from one author, and from all together.
	postWindow      = time.Minute
	maxAuthorPosts  = 10
	maxThreadPosts  = 60
	minPostToken    = 8
	maxPostToken    = 64
	maxThreadCalls  = 2
	threadCallsWait = 5 * time.Second
)

var errThreadsFull = overloaded("calls about threads")

// threadService serves the threads straight from the store, so that every server shows the same.
type threadService struct {
	pb.UnimplementedThreadsServer
	*Server
}

func (s threadService) ListPosts(ctx context.Context, req *pb.ListPostsRequest) (*pb.ListPostsResponse, error) {
	return threadCall(ctx, s.Server, req, s.listPosts)
}

func (s threadService) AddPost(ctx context.Context, req *pb.AddPostRequest) (*pb.AddPostResponse, error) {
	if n := len(req.GetToken()); n < minPostToken || n > maxPostToken {
		return nil, badRequest("token must be %d to %d random bytes, not %d", minPostToken, maxPostToken, n)
	}
	return threadCall(ctx, s.Server, req, s.addPost)
}

// threadCall lets a few calls at a time reach the database. Reading needs no
// login, and must not take the connections that commits need.
func threadCall[Req interface{ GetWorkflow() string }, Resp proto.Message](
	ctx context.Context, s *Server, req Req, call func(context.Context, Req) (Resp, error),
) (none Resp, _ error) {
	if err := registry.CheckName(req.GetWorkflow()); err != nil {
		return none, badRequest("workflow: %v", err)
	}
	patience, end, err := s.beginWait(threadCallsWait)
	if err != nil {
		return none, err
	}
	defer end()
	select {
	case s.threadCalls <- struct{}{}:
		defer func() { <-s.threadCalls }()
	case <-patience.Done():
		if s.running.Err() != nil {
			return none, errStopping
		}
		return none, errThreadsFull
	case <-ctx.Done():
		return none, gone(ctx)
	}
	resp, err := call(ctx, req)
	if err != nil {
		return none, s.failed(ctx, err)
	}
	return resp, nil
}

// threadHead is lastPost for a thread that must exist.
func (s *Server) threadHead(ctx context.Context, workflow string) (*pb.Post, error) {
	head, err := s.lastPost(ctx, workflow)
	if err == nil && head == nil {
		err = rpcerr.New(pb.Reason_REASON_UNKNOWN_STEP, "workflow %s has no steps, and so no thread: `retryledger steps` lists those that have", workflow)
	}
	return head, err
}

// posts reads up to limit posts after a number, and stops early at about maxPageBytes.
func (s *Server) posts(ctx context.Context, workflow string, after uint64, limit int) ([]*pb.Post, error) {
	var posts []*pb.Post
	for bytes := 0; len(posts) < limit && bytes < maxPageBytes; {
		entries, err := s.readThread(ctx, workflow, after, min(limit-len(posts), threadChunk))
		if err != nil || len(entries) == 0 {
			return posts, err
		}
		for _, entry := range entries {
			post, err := decodePost(entry)
			if err != nil {
				return nil, err
			}
			posts, after, bytes = append(posts, post), entry.Position, bytes+len(entry.Data)
		}
	}
	return fitPage(posts, limit), nil
}

func (s threadService) listPosts(ctx context.Context, req *pb.ListPostsRequest) (*pb.ListPostsResponse, error) {
	head, err := s.threadHead(ctx, req.GetWorkflow())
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
	posts, err := s.posts(ctx, req.GetWorkflow(), after, int(size))
	if err != nil {
		return nil, err
	}
	resp := &pb.ListPostsResponse{Posts: posts, Head: &pb.ThreadHead{Number: head.GetNumber(), Hash: head.GetHash()}}
	if n := len(posts); n > 0 && posts[n-1].GetNumber() < head.GetNumber() {
		resp.NextPageToken = strconv.FormatUint(posts[n-1].GetNumber(), 10)
	}
	return resp, nil
}

// addPost appends the post together with a receipt for its token. The store
// refuses both if either place is taken, so servers need no other agreement.
func (s threadService) addPost(ctx context.Context, req *pb.AddPostRequest) (*pb.AddPostResponse, error) {
	sum := ident.Sum("post", req.GetWorkflow(), req.GetAuthor(), string(req.GetToken()))
	receipt := store.Entry{Journal: "receipt/" + hex.EncodeToString(sum[:]), Position: 1}
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	for {
		head, err := s.threadHead(ctx, req.GetWorkflow())
		if err != nil {
			return nil, err
		}
		post, err := registry.PersonPost(head, req, s.store.Now().Truncate(time.Microsecond))
		if err != nil {
			return nil, badRequest("%v", err)
		}
		// The receipt is read after the head, so that a repeat is never held to the rate by its own post.
		if earlier, err := s.repeatedPost(ctx, receipt.Journal, post); earlier != nil || err != nil {
			return &pb.AddPostResponse{Post: earlier}, err
		}
		if err := s.checkPostRate(ctx, post); err != nil {
			return nil, err
		}
		entry, err := postEntry(post)
		if err != nil {
			return nil, err
		}
		receipt.Data = strconv.AppendUint(nil, post.GetNumber(), 10)
		if err := s.store.Append(ctx, []store.Entry{entry, receipt}); !errors.Is(err, store.ErrTaken) {
			return &pb.AddPostResponse{Post: post}, err
		}
	}
}

// repeatedPost is the post that a receipt stands for, or nil if there is no receipt.
func (s *Server) repeatedPost(ctx context.Context, receipt string, post *pb.Post) (*pb.Post, error) {
	entry, err := s.store.Last(ctx, receipt)
	if err != nil || entry.Position == 0 {
		return nil, err
	}
	number, err := strconv.ParseUint(string(entry.Data), 10, 63)
	if err != nil || number == 0 {
		return nil, fmt.Errorf("%w: %s", errDamaged, receipt)
	}
	found, err := s.posts(ctx, post.GetWorkflow(), number-1, 1)
	switch {
	case err != nil:
		return nil, err
	case len(found) == 0:
		return nil, fmt.Errorf("%w: %s names a post that is not there", errDamaged, receipt)
	case found[0].GetText() != post.GetText() || found[0].GetReplyTo() != post.GetReplyTo():
		return nil, badRequest("token was used for post %d, which says something else: make a new one for each post", number)
	}
	return found[0], nil
}

// checkPostRate counts in the thread itself, so it keeps no state and holds across servers.
func (s *Server) checkPostRate(ctx context.Context, post *pb.Post) error {
	before := post.GetNumber() - 1
	n := min(before, maxThreadPosts)
	recent, err := s.posts(ctx, post.GetWorkflow(), before-n, int(n))
	if err != nil {
		return err
	}
	// What is left of the window for each recent post, oldest first.
	var all, own []time.Duration
	for _, p := range recent {
		left := p.GetTime().AsTime().Add(postWindow).Sub(post.GetTime().AsTime())
		if left <= 0 || p.GetKind() != pb.PostKind_POST_KIND_PERSON {
			continue
		}
		if all = append(all, left); p.GetAuthor() == post.GetAuthor() {
			own = append(own, left)
		}
	}
	switch {
	case len(own) >= maxAuthorPosts:
		return tooManyPosts(maxAuthorPosts, "one author", own[len(own)-maxAuthorPosts])
	case len(all) >= maxThreadPosts:
		return tooManyPosts(maxThreadPosts, "everybody together", all[0])
	}
	return nil
}

func tooManyPosts(limit int, from string, pause time.Duration) error {
	pause = (pause + time.Second - 1).Truncate(time.Second)
	return rpcerr.New(pb.Reason_REASON_OVERLOADED, "a thread takes %d posts a minute from %s; try again in %s", limit, from, pause).After(pause)
}
