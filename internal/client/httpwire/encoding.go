package httpwire

import (
	"cmp"
	"compress/gzip"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/retryledger/retryledger/internal/client/spool"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// AskStorable makes a request ask only for a reply that can be replayed to any
// caller: no other protocol, and no compression but gzip, which can be undone here.
func AskStorable(h http.Header) {
	Delete(h, "Upgrade")
	if len(Values(h, "Accept-Encoding")) == 0 {
		return
	}
	accepted := "identity"
	if acceptsGzip(h) {
		accepted = "gzip"
	}
	Delete(h, "Accept-Encoding")
	h.Set("Accept-Encoding", accepted)
}

func acceptsGzip(request http.Header) bool {
	accepts := false
	for _, element := range Elements(request, "Accept-Encoding") {
		coding, parameter, _ := strings.Cut(strings.ToLower(element), ";")
		weight, err := strconv.ParseFloat(strings.TrimPrefix(strings.TrimSpace(parameter), "q="), 64)
		wanted := err != nil || weight > 0
		switch strings.TrimSpace(coding) {
		case "gzip", "x-gzip":
			return wanted
		case "*":
			accepts = wanted
		}
	}
	return accepts
}

// gunzip reads a reply's body decompressed. It returns nil if the body is not gzip.
func gunzip(reply http.Header, body io.Reader) io.Reader {
	codings := Elements(reply, "Content-Encoding")
	if len(codings) != 1 || strings.TrimPrefix(strings.ToLower(codings[0]), "x-") != "gzip" {
		return nil
	}
	r, err := gzip.NewReader(body)
	if err != nil {
		return nil
	}
	return r
}

// PlainBody is a reply's body without gzip, cut off at the size of the largest stored result.
func PlainBody(reply http.Header, body *spool.Spool) []byte {
	return plainStart(reply, body, ident.MaxResult)
}

// EmptyBody reports a reply's body that has nothing in it, once it is without gzip.
func EmptyBody(reply http.Header, body *spool.Spool) bool {
	return len(plainStart(reply, body, 1)) == 0
}

func plainStart(reply http.Header, body *spool.Spool, size int64) []byte {
	r := cmp.Or(gunzip(reply, body.Reader()), body.Reader())
	// What can be read of a damaged body is all that there is to judge.
	plain, _ := io.ReadAll(io.LimitReader(r, size))
	return plain
}
