package httpguard

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/http"
	"reflect"
	"strings"
	"unicode"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/client/spool"
)

// What is left of a consumed body has the same fingerprint whatever was sent,
// so a changed request would get a replay.
var errConsumed = errors.New("something before the guard has consumed it")

// admitOutgoing reads the body of a request that is to be sent.
func (p *preview) admitOutgoing() error {
	err := p.admit()
	if err == nil && p.req.Body != nil && p.body.Len() < p.req.ContentLength {
		return errConsumed
	}
	return err
}

// consumed reports a request, as it reached the guard, of whose body only rest was left.
func consumed(r *http.Request, rest *spool.Spool) error {
	if _, untouched := r.Body.(httpwire.Untouched); untouched {
		return nil
	}
	if rest.Len() > 0 && rest.Len() == r.ContentLength {
		return nil
	}
	// A decoder leaves the last line's end behind.
	empty := blank(rest.Reader())
	// A body that middleware has put back, inflated or decrypted may have any length.
	original := r.Body != nil && r.Header.Get("Content-Encoding") == "" &&
		strings.HasPrefix(reflect.Indirect(reflect.ValueOf(r.Body)).Type().PkgPath(), "net/http")
	switch {
	case (empty || original) && (len(r.PostForm) > 0 || r.MultipartForm != nil):
		return fmt.Errorf("%w, with ParseForm, FormValue or the like", errConsumed)
	case (empty || original) && rest.Len() < r.ContentLength:
		return errConsumed
	case empty && r.ContentLength < 0 && r.Header.Get("Content-Type") != "":
		return fmt.Errorf("%w, or it is empty and needs Content-Length: 0 to say so", errConsumed)
	}
	return nil
}

// blank reports a text of nothing but white space.
func blank(r io.Reader) bool {
	for text := bufio.NewReaderSize(r, 64); ; {
		if char, _, err := text.ReadRune(); err != nil || !unicode.IsSpace(char) {
			return err != nil
		}
	}
}

// unreadable is the refusal of a request whose body could not be read.
func unreadable(err error) guard.Conclusion {
	if errors.Is(err, spool.ErrFull) {
		return guard.Overloaded(err)
	}
	c := guard.Refusal(pb.Reason_REASON_BAD_REQUEST, "the request's body cannot be read: %v", err)
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		c = guard.Refusal(pb.Reason_REASON_TOO_LARGE, "the request's body is over the limit of %d bytes", tooLarge.Limit)
	}
	c.Cause = err
	return c
}
