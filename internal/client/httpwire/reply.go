package httpwire

import (
	"errors"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	rpcstatus "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/spool"
)

// unstored are the headers that no replay repeats.
var unstored = []string{
	// One connection's.
	"Alt-Svc", "Connection", "Keep-Alive", "Proxy-Connection", "Te", "Trailer", "Transfer-Encoding", "Upgrade",
	// One login's.
	"Authentication-Info", "Authorization", "Clear-Site-Data", "Cookie", "Dpop-Nonce", "Proxy-Authenticate",
	"Proxy-Authentication-Info", "Proxy-Authorization", "Set-Cookie", "Set-Cookie2", "Www-Authenticate",
	"X-Csrf-Token", "X-Xsrf-Token",
	// One reply's.
	"Content-Length", "Date", OutcomeHeader, GuardHeader, PermitHeader, ReplayedHeader,
}

// Store is the form in which the ledger keeps a reply.
func Store(status int, h http.Header, body []byte) *pb.Reply {
	return &pb.Reply{Kind: &pb.Reply_Http{Http: &pb.HttpReply{Status: uint32(status), Headers: StoreHeader(h), Body: body}}}
}

// StoreHeader is the stored form of the headers that a replay repeats.
func StoreHeader(h http.Header) []*pb.HttpHeader {
	if len(h) == 0 {
		return nil // as for most gRPC replies
	}
	var stored []*pb.HttpHeader
	h = endToEnd(h)
	for _, name := range slices.Sorted(maps.Keys(h)) {
		header := &pb.HttpHeader{Name: name}
		for _, value := range h[name] {
			header.Values = append(header.Values, []byte(value))
		}
		stored = append(stored, header)
	}
	return stored
}

// LoadHeader reads what [StoreHeader] wrote.
func LoadHeader(stored []*pb.HttpHeader) http.Header {
	h := http.Header{}
	for _, header := range stored {
		// A name with no value keeps net/http from guessing one.
		h[header.GetName()] = nil
		for _, value := range header.GetValues() {
			h[header.GetName()] = append(h[header.GetName()], string(value))
		}
	}
	return endToEnd(h)
}

func endToEnd(h http.Header) http.Header {
	kept := make(http.Header, len(h))
	for name, values := range h {
		if !strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' || r > '~' || r == ':' }) {
			name = http.CanonicalHeaderKey(name)
			kept[name] = append(kept[name], values...)
		}
	}
	for _, name := range slices.Concat(unstored, Elements(h, "Connection")) {
		kept.Del(name)
	}
	return kept
}

// Replay is a conclusion's stored reply, in a form that the sender of request
// can read. If there is none to give, it returns nil and makes c say why.
// It takes the reply from c, so that a slow reader holds no more than a [spool.Spool].
func Replay(c *guard.Conclusion, request http.Header) *http.Response {
	if c.Reply == nil {
		return nil
	}
	stored, err := storedReply(c.Reply, c.Outcome)
	body := new(spool.Spool)
	if err == nil {
		_, err = body.Write(stored.GetBody())
	}
	if err != nil {
		body.Close()
		c.Reason, c.Message = pb.Reason_REASON_NO_RESULT, err.Error()
		return nil
	}
	c.Reply = nil
	status := int(stored.GetStatus())
	resp := &http.Response{
		Status: strconv.Itoa(status) + " " + http.StatusText(status), StatusCode: status,
		Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1,
		Header: LoadHeader(stored.GetHeaders()),
		Body:   body.Body(), ContentLength: body.Len(),
	}
	resp.Header.Set(ReplayedHeader, "true")
	if trailers := stored.GetTrailers(); len(trailers) > 0 {
		resp.Trailer, resp.ContentLength = LoadHeader(trailers), -1
	}
	if plain := gunzip(resp.Header, body.Reader()); plain != nil && !acceptsGzip(request) {
		resp.Body, resp.ContentLength, resp.Uncompressed = spool.ReadCloser{Reader: plain, Closer: body}, -1, true
		for _, name := range []string{"Content-Encoding", "Content-Digest", "Repr-Digest"} {
			resp.Header.Del(name)
		}
	}
	return resp
}

func storedReply(reply *pb.Reply, outcome pb.Outcome) (*pb.HttpReply, error) {
	switch kind := reply.GetKind().(type) {
	case *pb.Reply_Http:
		if status := kind.Http.GetStatus(); status >= 200 && status <= 999 {
			return kind.Http, nil
		}
	case *pb.Reply_Json:
		if outcome == pb.Outcome_OUTCOME_COMPLETED {
			return Store(http.StatusOK, http.Header{"Content-Type": {"application/json"}}, []byte(kind.Json)).GetHttp(), nil
		}
	case *pb.Reply_Message:
		return nil, errors.New("its stored result is not an HTTP reply, but a gRPC one: a sender that calls through grpc-gateway needs gatewayguard.Replays")
	case *pb.Reply_Status:
		// A verifier or an operator gave an error in place of a reply.
		if s := new(rpcstatus.Status); proto.Unmarshal(kind.Status, s) == nil && s.GetMessage() != "" {
			return nil, errors.New(s.GetMessage())
		}
	}
	return nil, errors.New("its stored result is not an HTTP reply")
}
