package web

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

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
