package server

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/registry"
)

func postRequest(author, text string) *pb.AddPostRequest {
	return &pb.AddPostRequest{Workflow: "shop", Author: author, Text: text, Token: token()}
}

func (n *node) addPost(ctx context.Context, req *pb.AddPostRequest) (*pb.Post, error) {
	resp, err := pb.NewThreadsClient(n.conn).AddPost(ctx, req)
	return resp.GetPost(), err
}

// wholeThread reads the shop's thread without a token, and verifies it against its head.
func (n *node) wholeThread(pageSize uint32) (posts []*pb.Post, pages int) {
	n.t.Helper()
	for req := (&pb.ListPostsRequest{Workflow: "shop", PageSize: pageSize}); ; {
		resp := must(pb.NewThreadsClient(n.conn).ListPosts(n.t.Context(), req))(n.t)
		posts, pages = append(posts, resp.GetPosts()...), pages+1
		if size := proto.Size(resp); size > limits.PageBytes+16<<10 {
			n.t.Errorf("a page has %d bytes", size)
		}
		if req.PageToken = resp.GetNextPageToken(); req.PageToken == "" {
			equal(n.t, "the chain", registry.VerifyThread(posts, resp.GetHead()), nil)
			return posts, pages
		}
	}
}

func (n *node) reviseCharge(attempts uint32, dryRun bool) error {
	a := agreement(charge, "orders", "payments")
	a.MaxAttempts = attempts
	return errOf(n.RegisterSteps(n.t.Context(), &pb.RegisterStepsRequest{Author: "dana", DryRun: dryRun, Proposals: []*pb.Proposal{{Agreement: a}}}))
}

func TestEveryRevisionPostsItselfOnce(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db)
		start(t, db) // a second server with the same agreements
		equal(t, "a dry run", n.reviseCharge(4, true), nil)
		equal(t, "a change", n.reviseCharge(2, false), nil)
		equal(t, "no change", n.reviseCharge(2, false), nil)
		must(n.RetireStep(t.Context(), &pb.RetireStepRequest{Step: ship, Author: "lee"}))(t)

		posts, pages := n.wholeThread(2)
		var headlines []string
		for _, post := range posts {
			headline, _, _ := strings.Cut(post.GetText(), ".")
			headlines = append(headlines, fmt.Sprint(headline, " ", post.GetRevision()))
		}
		equal(t, "pages", pages, 3)
		equal(t, "posts", strings.Join(headlines, "; "), "serve registered the step shop/charge 1; serve registered the step shop/hook 1; "+
			"serve registered the step shop/ship 1; dana changed the step shop/charge 2; lee retired the step shop/ship 2")
		equal(t, "what changed", strings.Contains(posts[3].GetText(), "max_attempts went from 3 to 2."), true)
	})
}

func TestRevisionThatCannotBePostedIsNotStored(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db)
		equal(t, "damage", n.db.Append(t.Context(), []store.Entry{{Journal: "thread/shop", Position: 4, Data: []byte("junk")}}), nil)
		if n.reviseCharge(2, false) == nil {
			t.Error("the step was revised")
		}
		equal(t, "revision", must(n.GetStep(t.Context(), &pb.GetStepRequest{Step: charge}))(t).GetAgreement().GetRevision(), 1)
	})
}

func TestRacingServersKeepOneChainAndStoreEachPostOnce(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		nodes := []*node{start(t, db), start(t, db)}
		var (
			calls   sync.WaitGroup
			numbers [8][2]uint64
		)
		for i := range numbers {
			req := postRequest(fmt.Sprint("user", i), "hello")
			for j, n := range nodes {
				calls.Go(func() {
					post, err := n.addPost(t.Context(), req)
					if numbers[i][j] = post.GetNumber(); err != nil {
						t.Error(err)
					}
				})
			}
		}
		for j, n := range nodes {
			calls.Go(func() {
				if err := n.reviseCharge(uint32(1+j), false); err != nil {
					t.Error(err)
				}
			})
		}
		calls.Wait()
		posts, _ := nodes[0].wholeThread(0)
		equal(t, "posts", len(posts), 3+len(numbers)+len(nodes))
		for i, pair := range numbers {
			equal(t, "the repeat's number", pair[1], pair[0])
			equal(t, "author", posts[pair[0]-1].GetAuthor(), fmt.Sprint("user", i))
		}
	})
}

func TestPostRateHoldsAcrossServersAndSparesRepeats(t *testing.T) {
	t.Parallel()
	db, ctx := sqliteFile(t), t.Context()
	nodes := []*node{start(t, db), start(t, db)}
	nodes[0].freeze()
	nodes[1].db.frozen.Store(nodes[0].db.frozen.Load())
	n := nodes[0]
	var last *pb.AddPostRequest
	for i := range limits.ThreadPosts {
		last = postRequest(fmt.Sprint("user", i/limits.AuthorPosts), "again")
		must(nodes[i%2].addPost(ctx, last))(t)
		if i == limits.AuthorPosts-1 {
			err := errOf(n.addPost(ctx, postRequest("user0", "once more")))
			refused(t, err, pb.Reason_REASON_OVERLOADED)
			equal(t, "the pause", rpcerr.From(err).RetryAfter, time.Minute)
		}
	}
	refused(t, errOf(n.addPost(ctx, postRequest("newcomer", "hello"))), pb.Reason_REASON_OVERLOADED)
	equal(t, "a repeat", must(n.addPost(ctx, last))(t).GetNumber(), 3+limits.ThreadPosts)
	equal(t, "a revision", n.reviseCharge(2, false), nil)
	n.after(limits.PostWindow)
	must(n.addPost(ctx, postRequest("user0", "a minute later")))(t)
}

func TestBadPostsAndPagesAreRefusedAndAddNothing(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	first := postRequest("dana", "first")
	must(n.addPost(t.Context(), first))(t)
	for cause, spoil := range map[string]func(*pb.AddPostRequest){
		"not 7":             func(r *pb.AddPostRequest) { r.Token = make([]byte, 7) },
		"not 65":            func(r *pb.AddPostRequest) { r.Token = make([]byte, 65) },
		"used for post 4":   func(r *pb.AddPostRequest) { r.Token = first.Token },
		"the limit is 8000": func(r *pb.AddPostRequest) { r.Text = strings.Repeat("x", 8001) },
		"control character": func(r *pb.AddPostRequest) { r.Text = "\x1b[2J" },
		"is not a username": func(r *pb.AddPostRequest) { r.Author = "<b>dana</b>" },
		"ends at post 4":    func(r *pb.AddPostRequest) { r.ReplyTo = 5 },
		"is not a name":     func(r *pb.AddPostRequest) { r.Workflow = "../tokens" },
		"has no steps":      func(r *pb.AddPostRequest) { r.Workflow = "other" },
	} {
		req := postRequest("dana", "second")
		spoil(req)
		if _, err := n.addPost(t.Context(), req); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want %q", err, cause)
		}
	}
	for _, page := range []string{"x", "-1", "5"} {
		refused(t, errOf(pb.NewThreadsClient(n.conn).ListPosts(t.Context(), &pb.ListPostsRequest{Workflow: "shop", PageToken: page})), pb.Reason_REASON_BAD_REQUEST)
	}
	posts, _ := n.wholeThread(0)
	equal(t, "posts", len(posts), 4)
}

func TestAccessTokenNamesThePostsAuthor(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	must(n.addPost(n.as("dana", pb.Role_ROLE_AUTHOR), postRequest("the-boss", "approved")))(t)
	refused(t, errOf(n.addPost(t.Context(), postRequest("dana", "hello"))), pb.Reason_REASON_UNAUTHENTICATED)
	posts, _ := n.wholeThread(0)
	equal(t, "author", posts[3].GetAuthor(), "dana")
}

func TestLongThreadIsPagedByBytesAndAuditedToItsEnd(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	head := must(n.s.parts.Catalog.Head(t.Context(), "shop"))(t)
	var entries []store.Entry
	for range 150 {
		head = must(registry.PersonPost(head, postRequest("dana", strings.Repeat("x", 8000)), n.db.Now()))(t)
		entries = append(entries, store.Entry{Journal: "thread/shop", Position: head.GetNumber(), Data: must(proto.Marshal(head))(t)})
	}
	equal(t, "append", n.db.Append(t.Context(), entries), nil)
	posts, pages := n.wholeThread(500)
	equal(t, "posts in pages", fmt.Sprint(len(posts), pages), "153 2")

	equal(t, "damage", n.db.Append(t.Context(), []store.Entry{{Journal: "thread/shop", Position: 154, Data: []byte("junk")}}), nil)
	report := must(n.auditReport(&pb.AuditRequest{Step: charge}))(t)
	equal(t, "breach", report.GetSteps()[0].GetThread().GetBreaches()[0].GetDetail(), "post 154 was changed or is missing")
}
