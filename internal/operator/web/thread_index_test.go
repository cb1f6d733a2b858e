package web

import (
	"context"
	"slices"
	"strconv"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

func TestThreadIndexReadsOnlyNewPostsAndFollowsARestore(t *testing.T) {
	t.Parallel()
	var (
		posts []*pb.Post
		read  int
	)
	s := &site{threads: threadIndexes{byWorkflow: map[string]*explain.Thread{}}}
	s.ListPosts = func(_ context.Context, req *pb.ListPostsRequest) (*pb.ListPostsResponse, error) {
		after, _ := strconv.Atoi(req.GetPageToken())
		if after > len(posts) {
			return nil, rpcerr.New(pb.Reason_REASON_BAD_REQUEST, "page_token is beyond the end")
		}
		page := posts[after:min(after+int(req.GetPageSize()), len(posts))]
		read += len(page)
		return &pb.ListPostsResponse{Posts: page, Head: &pb.ThreadHead{Number: uint64(len(posts))}}, nil
	}
	for _, c := range []struct {
		keep, add int
		step      string
		inForce   []string
		maxRead   int
	}{
		{0, 1200, "a", []string{"a"}, 1202},
		{1200, 1, "b", []string{"a", "b"}, 2},
		{1200, 2, "c", []string{"a", "c"}, 1210},
		{3, 0, "", []string{"a"}, 3},
	} {
		posts, read = posts[:c.keep], 0
		for range c.add {
			posts = append(posts, &pb.Post{Number: uint64(len(posts) + 1), Kind: pb.PostKind_POST_KIND_REVISION, Step: c.step, Hash: []byte(c.step)})
		}
		var steps []string
		err := s.withThread(t.Context(), "shop", func(thread *explain.Thread) {
			for _, p := range thread.InForce() {
				steps = append(steps, p.GetStep())
			}
		})
		if err != nil || !slices.Equal(steps, c.inForce) || read > c.maxRead {
			t.Errorf("%+v: read %d posts, and has %q in force: %v", c, read, steps, err)
		}
	}
}
