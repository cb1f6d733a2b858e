package httpguard

import (
	"cmp"
	"net/http"
	"net/textproto"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/client/spool"
	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
)

// content is a request as it is hashed, and as its fields are read.
type content struct {
	req  *http.Request
	body *spool.Spool
}

// digest is empty if the body cannot be read back, which the guard then refuses.
func (c content) digest(a *pb.Agreement) (digest fingerprint.Digest) {
	_ = c.body.Parse(func(body string) { digest = c.with(body).Digest(a) })
	return digest
}

func (c content) field(path string) (text string, err error) {
	lost := c.body.Parse(func(body string) {
		text, err = c.with(body).Field(path)
		// A part of the body would keep all of it in memory.
		text = strings.Clone(text)
	})
	return text, cmp.Or(lost, err)
}

func (c content) with(body string) fingerprint.HTTP {
	req := c.req
	header := func(name string) []string {
		if name == "host" {
			return []string{strings.ToLower(cmp.Or(req.Host, req.URL.Host))}
		}
		values := httpwire.Values(req.Header, name)
		for i, value := range values {
			values[i] = textproto.TrimString(value)
		}
		return values
	}
	return fingerprint.HTTP{Method: cmp.Or(req.Method, http.MethodGet), Target: httpwire.KeepSlashes(req.URL).RequestURI(), Header: header, Body: body}
}
