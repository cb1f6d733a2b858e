package web

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net/http"
	"strconv"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/threadexport"
)

const postsPerPage = 50

type threadPage struct {
	Workflow    *workflow
	Posts       []post
	Head        *pb.ThreadHead
	Page, Pages uint64
	// Earlier and Later are the URLs of the pages beside this one, if there are any.
	Earlier, Later, Latest string

	Form    replyForm
	Problem *problem
}

type replyForm struct{ Nonce, Author, Text, ReplyTo string }

type post struct {
	*pb.Post
	// AnswersURL leads to the post that it answers, and ReplyURL to the form for answering it.
	AnswersURL, ReplyURL string
	// Headline and Topics are the lines of a revision's post.
	Headline string
	Topics   []topic
}

type topic struct{ Name, Text string }

func newPost(p *pb.Post) post {
	shown := post{Post: p, ReplyURL: threadURL(p.GetWorkflow(), pageOf(p.GetNumber()), "reply_to", fmt.Sprint(p.GetNumber())) + "#reply"}
	if p.GetReplyTo() > 0 {
		shown.AnswersURL = postURL(p.GetWorkflow(), p.GetReplyTo())
	}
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

func postURL(workflow string, number uint64) string {
	return fmt.Sprintf("%s#post-%d", threadURL(workflow, pageOf(number)), number)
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
	return s.renderThread(v, replyForm{Nonce: v.nonce(), ReplyTo: v.query("reply_to")}, nil)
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

func (s *site) addPost(v *visit) error {
	form := replyForm{Nonce: v.nonce(), Author: strings.TrimSpace(v.field("author")), Text: v.field("text"), ReplyTo: v.field("reply_to")}
	replyTo, err := strconv.ParseUint(cmp.Or(strings.Trim(form.ReplyTo, " #"), "0"), 10, 64)
	if err != nil {
		return s.renderThread(v, form, refuse(http.StatusBadRequest, "Give the number of the post that you answer, or leave that empty."))
	}
	resp, err := s.AddPost(v.r.Context(), &pb.AddPostRequest{
		Workflow: v.r.PathValue("workflow"), Author: form.Author, Text: form.Text, ReplyTo: replyTo,
		Token: writeToken(form.Nonce, form.Text, form.ReplyTo),
	})
	if err != nil {
		return s.renderThread(v, form, problemOf(err))
	}
	return v.redirect(postURL(resp.GetPost().GetWorkflow(), resp.GetPost().GetNumber()))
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
