package web

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"math"
	"net/http"
	"strconv"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
)

const (
	postsPerPage = 50
	// maxReplyLinks is how many of a post's latest replies it links to.
	maxReplyLinks = 10
)

type threadPage struct {
	Workflow *workflow
	Posts    []post
	// InForce holds the post of each step's current revision, on whatever page it is.
	InForce []post
	// Unmarked is why the thread could not be read to its end.
	Unmarked *problem
	// Repeated is the post that the visitor has just sent a second time.
	Repeated    uint64
	Head        *pb.ThreadHead
	Page, Pages uint64
	// Earlier and Later are the URLs of the pages beside this one, if there are any.
	Earlier, Later, Latest string

	Form    replyForm
	Problem *problem
}

type replyForm struct {
	Nonce, Author, Text, ReplyTo string
	// Focused means that the visitor has just chosen a post to answer.
	Focused bool
}

type post struct {
	*pb.Post
	explain.Sequel
	// Headline and Topics are the lines of a revision's post.
	Headline string
	Topics   []topic
}

type topic struct{ Name, Text string }

func newPost(p *pb.Post) post {
	shown := post{Post: p}
	if p.GetKind() == pb.PostKind_POST_KIND_REVISION {
		lines := strings.Split(p.GetText(), "\n")
		shown.Headline = lines[0]
		for _, line := range lines[1:] {
			name, text, _ := strings.Cut(line, ": ")
			shown.Topics = append(shown.Topics, topic{name, text})
		}
	}
	return shown
}

func pageOf(number uint64) uint64 { return (number + postsPerPage - 1) / postsPerPage }

// posts reads up to limit posts after a number.
func (s *site) posts(ctx context.Context, workflow string, after uint64, limit int) ([]*pb.Post, *pb.ThreadHead, error) {
	var posts []*pb.Post
	// A thread's page token is the number of the post before the page.
	for token := fmt.Sprint(after); ; {
		size := uint32(min(limit-len(posts), math.MaxInt32))
		resp, err := s.ListPosts(ctx, &pb.ListPostsRequest{Workflow: workflow, PageToken: token, PageSize: size})
		if err != nil {
			return nil, nil, err
		}
		posts = append(posts, resp.GetPosts()...)
		if token = resp.GetNextPageToken(); token == "" || len(posts) >= limit {
			return posts, resp.GetHead(), nil
		}
	}
}

func (s *site) showThread(v *visit) error {
	return s.renderThread(v, replyForm{Nonce: rand.Text(), ReplyTo: v.query("reply_to")}, nil)
}

func (s *site) renderThread(v *visit, form replyForm, refusal *problem) error {
	ctx, name := v.r.Context(), v.r.PathValue("workflow")
	number, err := strconv.ParseUint(cmp.Or(v.query("page"), "1"), 10, 32)
	if err != nil || number == 0 {
		return refuse(http.StatusBadRequest, "The page must be a number, from 1.")
	}
	posts, head, err := s.posts(ctx, name, (number-1)*postsPerPage, postsPerPage)
	switch {
	case err == nil && len(posts) == 0, err != nil && number > 1 && problemOf(err).Status == http.StatusBadRequest:
		return refuse(http.StatusNotFound, "This thread has no page %d.", number)
	case err != nil:
		return err
	}
	page := threadPage{Workflow: &workflow{Name: name}, Head: head, Page: number, Pages: pageOf(head.GetNumber()), Form: form, Problem: refusal}
	if page.Workflow.Steps, err = s.steps(ctx, name); err != nil {
		return err
	}
	for _, p := range posts {
		page.Posts = append(page.Posts, newPost(p))
		if fmt.Sprint(p.GetNumber()) == v.query("repeated") {
			page.Repeated = p.GetNumber()
		}
	}
	// A damaged post further on must not take away this page, or its pause buttons.
	if err := s.withThread(ctx, name, page.mark); err != nil {
		page.Unmarked = problemOf(err)
	}
	if number > 1 {
		page.Earlier = threadURL(name, number-1) + "#thread"
	}
	if number < page.Pages {
		page.Later = threadURL(name, number+1) + "#thread"
	}
	page.Latest = postURL(name, head.GetNumber())
	return v.render(refusal.status(), "thread", page)
}

func (p *threadPage) mark(t *explain.Thread) {
	latest := func(numbers []uint64) []uint64 { return numbers[max(len(numbers)-maxReplyLinks, 0):] }
	for i := range p.Posts {
		shown := &p.Posts[i]
		shown.Sequel = t.Sequel(shown.Post)
		shown.Corrections, shown.Answers = latest(shown.Corrections), latest(shown.Answers)
	}
	for _, current := range t.InForce() {
		p.InForce = append(p.InForce, newPost(current))
	}
}
