package registry

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

const (
	maxFieldPath  = 255
	maxHeaderName = 128
	// wholeBody is the entry of ignore_fields that leaves an HTTP body out.
	wholeBody = "*"
)

var (
	protoPath = regexp.MustCompile(`^[A-Za-z_]\w*(\.[A-Za-z_]\w*)*$`)
	// Members and form fields have names such as "@id", "event-id" and "meta[order]".
	bodyPath = regexp.MustCompile(`^[^\pC\pZ.,*]+(\.[^\pC\pZ.,*]+)*$`)
	// gRPC allows no more than this in a name, and HTTP seldom uses more.
	headerName = regexp.MustCompile(`^[a-z0-9_.-]+$`)
)

// normalizeIdentity checks the fields that say which operation a request is.
func (c *candidate) normalizeIdentity() {
	a := c.a
	syntax := protoPath
	if a.GetHttp() != "" {
		syntax = bodyPath
	}
	fieldPath := func(path string) (string, error) {
		if len(path) > maxFieldPath || !syntax.MatchString(path) {
			return "", fmt.Errorf("%s is not a field path of up to %d characters, such as request_id or meta.sent_at", ident.Quote(path), maxFieldPath)
		}
		return path, nil
	}
	a.IdField = c.canonicalText("id_field", a.GetIdField(), fieldPath)
	a.IgnoreFields = c.canonicalList("ignore_fields", a.GetIgnoreFields(), func(path string) (string, error) {
		if path == wholeBody && a.GetHttp() != "" {
			return path, nil
		}
		return fieldPath(path)
	})
	// The default is stored unset, so that the step does not shut out clients that lack the field.
	if a.IdHeader = c.canonicalText("id_header", a.GetIdHeader(), canonicalHeader); a.GetIdHeader() == protocol.DefaultIDHeader {
		a.IdHeader = ""
	}
	a.MatchHeaders = c.canonicalList("match_headers", a.GetMatchHeaders(), canonicalHeader)
	if key := a.GetSendKey(); key != pb.SendKey_SEND_KEY_UNSPECIFIED && !enum.Known(key) {
		c.refuse("send_key", "send_key: %d is not known; it must be derived or as_is", a.GetSendKey())
	}

	for _, field := range []string{"id_field", "id_header", "ignore_fields", "match_headers"} {
		c.clash(a.GetFunction() && fieldNamed(field).show(a) != "", field+" binding", "%s names a part of a request, and a function has none", field)
	}
	c.clash(a.GetFunction() && a.GetGenerateId(), "generate_id binding", "generate_id cannot go with function, which is always given its ID")
	c.clash(!a.GetExternal() && a.GetSendKey() != pb.SendKey_SEND_KEY_UNSPECIFIED, "send_key external",
		"send_key says which key a third party gets, and this step is not external")
	c.clash(slices.Contains([]string{"host", "authorization", "cookie"}, a.GetIdHeader()), "id_header",
		"id_header cannot be %s, which does not name one request", a.GetIdHeader())
	c.clash(slices.Contains(a.GetMatchHeaders(), protocol.IDHeader(a)), "match_headers id_header",
		"match_headers has %s, which holds the key and is no part of the request", protocol.IDHeader(a))
}

func canonicalHeader(text string) (string, error) {
	name := strings.ToLower(text)
	switch {
	case len(name) > maxHeaderName || !headerName.MatchString(name):
		return "", fmt.Errorf("%s is not a header's name, such as Webhook-Id", ident.Quote(text))
	case strings.HasPrefix(name, "retryledger-"), strings.HasPrefix(name, "grpc-"),
		slices.Contains([]string{"connection", "content-length", "te", "transfer-encoding", "upgrade", "accept-encoding"}, name):
		return "", fmt.Errorf("%s belongs to the guard or the transport, which may change it between attempts", ident.Quote(text))
	}
	return name, nil
}
