package proxy

import (
	"cmp"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	rpcstatus "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/retryledger/retryledger/internal/client/grpcwire"
	"github.com/retryledger/retryledger/internal/client/httpwire"
)

// This file is gRPC as HTTP/2 carries it. The proxy works at that level so that what it forwards keeps its
// bytes: a gRPC library would hold each message whole, recompress it, and put in headers of its own.

const (
	grpcType       = "application/grpc"
	statusHeader   = "Grpc-Status"
	messageHeader  = "Grpc-Message"
	detailsHeader  = "Grpc-Status-Details-Bin"
	timeoutHeader  = "Grpc-Timeout"
	encodingHeader = "Grpc-Encoding"
	acceptHeader   = "Grpc-Accept-Encoding"
)

// grpcFormat is the format of the messages under these headers, such as "proto". It is empty if they are not gRPC's.
func grpcFormat(h http.Header) string {
	kind, _, _ := strings.Cut(strings.ToLower(h.Get("Content-Type")), ";")
	if base, format, _ := strings.Cut(kind, "+"); base == grpcType {
		return cmp.Or(format, "proto")
	}
	return ""
}

// askReadable makes a request accept only a compression that the proxy can undo.
func askReadable(h http.Header) {
	accepted := httpwire.Elements(h, acceptHeader)
	readable := slices.DeleteFunc(slices.Clone(accepted), func(name string) bool { return name != "identity" && decompressors[name] == nil })
	if len(readable) < len(accepted) {
		h.Set(acceptHeader, cmp.Or(strings.Join(readable, ","), "identity"))
	}
}

var timeoutUnits = map[string]string{"H": "h", "M": "m", "S": "s", "m": "ms", "u": "us", "n": "ns"}

// timeoutOf is the time that a client gives its call, if it sets one.
func timeoutOf(h http.Header) (_ time.Duration, set bool) {
	text := h.Get(timeoutHeader)
	digits := strings.TrimRight(text, "HMSmun")
	d, err := time.ParseDuration(digits + timeoutUnits[text[len(digits):]])
	return d, err == nil
}

// setTimeout writes a time of at most the eight digits that gRPC allows.
func setTimeout(h http.Header, d time.Duration) {
	if ms := max(d.Milliseconds(), 0) + 1; ms < 1e8 {
		h.Set(timeoutHeader, fmt.Sprint(ms, "m"))
	} else {
		h.Set(timeoutHeader, fmt.Sprint(int64(d.Minutes())/60+1, "H"))
	}
}

// metadataOf is headers as grpc-go would show them, without those of the status.
func metadataOf(h http.Header) metadata.MD {
	md := grpcwire.MetadataOf(h)
	for _, name := range []string{statusHeader, messageHeader, detailsHeader} {
		md.Delete(name)
	}
	return md
}

// setMetadata replaces in h each name that md has.
func setMetadata(h http.Header, md metadata.MD) {
	for name := range md {
		h.Del(name)
	}
	grpcwire.AddMetadata(h, md)
}

// statusOf reads the status in a reply's trailers.
func statusOf(trailer http.Header) *status.Status {
	code, err := strconv.ParseUint(trailer.Get(statusHeader), 10, 31)
	if err != nil {
		return status.New(codes.Internal, "retryledger: the upstream's reply has no gRPC status")
	}
	s := new(rpcstatus.Status)
	if proto.Unmarshal([]byte(cmp.Or(grpcwire.MetadataOf(trailer).Get(detailsHeader)...)), s) != nil {
		s.Reset()
	}
	s.Code, s.Message = int32(code), trailer.Get(messageHeader)
	if plain, err := url.PathUnescape(s.GetMessage()); err == nil {
		s.Message = plain
	}
	return status.FromProto(s)
}

func setStatus(trailer http.Header, s *status.Status) {
	trailer.Set(statusHeader, strconv.Itoa(int(s.Code())))
	trailer.Set(messageHeader, strings.ReplaceAll(url.PathEscape(s.Message()), "%20", " "))
	trailer.Del(detailsHeader)
	if details, err := proto.Marshal(s.Proto()); err == nil && len(s.Proto().GetDetails()) > 0 {
		trailer.Set(detailsHeader, grpcwire.HeaderValue(detailsHeader, string(details)))
	}
}

// httpCodes is how gRPC's clients read the status of a reply that is not gRPC, such as a load balancer's.
var httpCodes = map[int]codes.Code{
	http.StatusBadRequest: codes.Internal, http.StatusUnauthorized: codes.Unauthenticated, http.StatusForbidden: codes.PermissionDenied,
	http.StatusNotFound: codes.Unimplemented, http.StatusTooManyRequests: codes.Unavailable, http.StatusBadGateway: codes.Unavailable,
	http.StatusServiceUnavailable: codes.Unavailable, http.StatusGatewayTimeout: codes.Unavailable,
}
