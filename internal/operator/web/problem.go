package web

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"unicode"
	"unicode/utf8"

	"google.golang.org/grpc/codes"

	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// problem is an error as a visitor sees it.
type problem struct {
	Status int
	Text   string
}

func (p *problem) Error() string { return p.Text }

func refuse(status int, format string, args ...any) *problem {
	return &problem{status, fmt.Sprintf(format, args...)}
}

var errNoPage = refuse(http.StatusNotFound, "There is no page at this address.")

var statusOf = map[codes.Code]int{
	codes.InvalidArgument:    http.StatusBadRequest,
	codes.Unauthenticated:    http.StatusUnauthorized,
	codes.PermissionDenied:   http.StatusForbidden,
	codes.NotFound:           http.StatusNotFound,
	codes.Aborted:            http.StatusConflict,
	codes.FailedPrecondition: http.StatusConflict,
	codes.ResourceExhausted:  http.StatusTooManyRequests,
	codes.Unavailable:        http.StatusServiceUnavailable,
	codes.Canceled:           http.StatusServiceUnavailable,
	codes.DeadlineExceeded:   http.StatusGatewayTimeout,
}

// fieldNames puts the field with which an error starts into the words of the forms.
var fieldNames = map[string]string{
	"author": "the username", "text": "the post", "reply_to": "your reply", "by": "your name", "why": "the evidence", "page_token": "the page's token",
}

func problemOf(err error) *problem {
	if p, ok := errors.AsType[*problem](err); ok {
		return p
	}
	e := rpcerr.From(err)
	text := e.Message
	if i := strings.IndexAny(text, " :"); i > 0 && fieldNames[text[:i]] != "" {
		text = fieldNames[text[:i]] + text[i:]
	}
	return &problem{cmp.Or(statusOf[e.Code], http.StatusInternalServerError), sentence(text)}
}

// status is that of a page which may show a problem.
func (p *problem) status() int {
	if p == nil {
		return http.StatusOK
	}
	return p.Status
}

// fail shows an error in place of the page, and hands back what was typed.
func (v *visit) fail(err error) {
	p, typed := problemOf(err), v.field("text")+v.field("why")
	if p.Status == http.StatusUnauthorized {
		err = v.render(p.Status, "signin", signInPage{Next: localURL(v.r.URL.RequestURI()), Problem: p, Typed: typed})
	} else {
		err = v.render(p.Status, "problem", struct {
			Title, Typed string
			Problem      *problem
		}{http.StatusText(p.Status), typed, p})
	}
	if err != nil {
		http.Error(v.w, p.Text, p.Status)
	}
}

func badAddress(err error) *problem {
	return refuse(http.StatusBadRequest, "%s", sentence(err.Error()))
}

// sentence makes a sentence of an error's text.
func sentence(text string) string {
	first, size := utf8.DecodeRuneInString(text)
	return string(unicode.ToUpper(first)) + strings.TrimSuffix(text[size:], ".") + "."
}
