package web

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/operator/threadexport"
	"github.com/retryledger/retryledger/internal/protocol/ident"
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

func threadURL(workflow string, page uint64, pairs ...string) string {
	if page > 1 {
		pairs = append(pairs, "page", fmt.Sprint(page))
	}
	return address("/workflows/"+workflow, pairs...)
}

func postURL(workflow string, number uint64, pairs ...string) string {
	return fmt.Sprintf("%s#post-%d", threadURL(workflow, pageOf(number), pairs...), number)
}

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

func (s *site) addPost(v *visit) error {
	form := replyForm{Nonce: cmp.Or(v.field("nonce"), rand.Text()), Author: strings.TrimSpace(v.field("author")), Text: v.field("text"), ReplyTo: v.field("reply_to")}
	if to := v.field("answer"); to != "" {
		// A post's Reply button sends the form only so that the draft stays.
		form.ReplyTo, form.Focused = to, true
		return s.renderThread(v, form, nil)
	}
	replyTo, err := strconv.ParseUint(cmp.Or(strings.Trim(form.ReplyTo, " #"), "0"), 10, 64)
	if err != nil {
		return s.renderThread(v, form, refuse(http.StatusBadRequest, "Give the number of the post that you answer, or leave that empty."))
	}
	// The token is the same for a form that is sent twice, and another once the form is edited.
	token := ident.Sum(form.Nonce, form.Text, form.ReplyTo)
	req := &pb.AddPostRequest{Workflow: v.r.PathValue("workflow"), Author: cmp.Or(v.Name, form.Author), Text: form.Text, ReplyTo: replyTo, Token: token[:]}
	if v.field("nonce") != "" {
		if n, err := s.recentlyPosted(v.r.Context(), req); err != nil {
			return s.renderThread(v, form, problemOf(err))
		} else if n > 0 {
			return v.redirect(postURL(req.Workflow, n, "repeated", fmt.Sprint(n)))
		}
	}
	resp, err := s.AddPost(v.r.Context(), req)
	if err != nil {
		return s.renderThread(v, form, problemOf(err))
	}
	return v.redirect(postURL(req.Workflow, resp.GetPost().GetNumber()))
}

// recentlyPosted is the number of the same post among the thread's latest, or 0.
// After Back, a browser puts the old text into a form with a new nonce.
func (s *site) recentlyPosted(ctx context.Context, req *pb.AddPostRequest) (uint64, error) {
	_, head, err := s.posts(ctx, req.GetWorkflow(), 0, 1)
	if err != nil {
		return 0, err
	}
	latest, _, err := s.posts(ctx, req.GetWorkflow(), max(head.GetNumber(), postsPerPage)-postsPerPage, postsPerPage)
	for _, p := range slices.Backward(latest) {
		if p.GetAuthor() == req.GetAuthor() && p.GetReplyTo() == req.GetReplyTo() && strings.TrimSpace(p.GetText()) == strings.TrimSpace(req.GetText()) {
			return p.GetNumber(), nil
		}
	}
	return 0, err
}

func (s *site) exportThread(v *visit) error {
	format, err := threadexport.ParseFormat(cmp.Or(v.query("format"), string(threadexport.Markdown)))
	if err != nil {
		return refuse(http.StatusBadRequest, "%s", sentence(err.Error()))
	}
	if !s.exports.TryAcquire(1) {
		return refuse(http.StatusTooManyRequests, "The server is busy with other exports. Try again shortly.")
	}
	defer s.exports.Release(1)
	name := v.r.PathValue("workflow")
	posts, _, err := s.posts(v.r.Context(), name, 0, math.MaxInt)
	if err != nil {
		return err
	}
	export, err := threadexport.Marshal(format, posts)
	if err != nil {
		return err
	}
	v.w.Header().Set("Content-Type", format.ContentType())
	v.w.Header().Set("Content-Disposition", fmt.Sprintf(`attachment; filename="%s.%s"`, name, format))
	_, _ = v.w.Write(export) // a visitor who has left needs no word
	return nil
}
