package httpwire

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"io"
	"net/http"
	"net/textproto"
	"strconv"
	"strings"

	rpccode "google.golang.org/genproto/googleapis/rpc/code"
	rpcstatus "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// The flags of a message's envelope.
const (
	compressed = 0x01
	connectEnd = 0x02
	grpcWebEnd = 0x80
)

// maxEndMessage bounds the message that holds a status.
const maxEndMessage = 64 << 10

// Enveloped reports a reply in gRPC, gRPC-Web or Connect's streaming protocol.
// Those answer 200 to everything, and give their real status at the end.
func Enveloped(h http.Header) bool {
	kind := mediaType(h)
	return strings.HasPrefix(kind, "application/grpc") || strings.HasPrefix(kind, "application/connect+")
}

func mediaType(h http.Header) string { return strings.ToLower(h.Get("Content-Type")) }

// rpcStatus is the gRPC code's name in an enveloped reply, and its reason if it
// is a guard's refusal. A reply with no status has broken off.
func (x Exchange) rpcStatus() (string, pb.Reason) {
	for _, h := range []http.Header{x.Trailer, x.Header} {
		if len(Values(h, "Grpc-Status")) > 0 {
			return grpcStatus(h)
		}
	}
	flags, end := x.endMessage()
	switch {
	case flags&grpcWebEnd != 0:
		// The blank line that would end the block is missing, so only what was read counts.
		h, _ := textproto.NewReader(bufio.NewReader(bytes.NewReader(end))).ReadMIMEHeader()
		return grpcStatus(http.Header(h))
	case flags&connectEnd != 0:
		return connectStatus(end), pb.Reason_REASON_UNSPECIFIED
	}
	return protocol.Disconnected, pb.Reason_REASON_UNSPECIFIED
}

func grpcStatus(h http.Header) (string, pb.Reason) {
	code, err := strconv.ParseInt(cmp.Or(Values(h, "Grpc-Status")...), 10, 32)
	if err != nil {
		return rpccode.Code_UNKNOWN.String(), pb.Reason_REASON_UNSPECIFIED
	}
	name := cmp.Or(rpccode.Code_name[int32(code)], rpccode.Code_UNKNOWN.String())
	details, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(cmp.Or(Values(h, "Grpc-Status-Details-Bin")...), "="))
	if s := new(rpcstatus.Status); err == nil && proto.Unmarshal(details, s) == nil {
		return name, rpcerr.Reason(status.ErrorProto(s))
	}
	return name, pb.Reason_REASON_UNSPECIFIED
}

func connectStatus(end []byte) string {
	var message struct{ Error *struct{ Code string } }
	if json.Unmarshal(end, &message) != nil {
		return protocol.Disconnected
	}
	if message.Error == nil {
		return rpccode.Code_OK.String()
	}
	if name := strings.ToUpper(message.Error.Code); rpccode.Code_value[name] > 0 {
		return name
	}
	return rpccode.Code_UNKNOWN.String()
}

// endMessage finds the message that ends the body. Its flags are 0 if there is none.
func (x Exchange) endMessage() (flags byte, message []byte) {
	body := x.Body.Reader()
	if strings.HasPrefix(mediaType(x.Header), "application/grpc-web-text") {
		body = &base64Quanta{text: bufio.NewReader(body)}
	}
	for {
		var envelope [5]byte
		if _, err := io.ReadFull(body, envelope[:]); err != nil {
			return 0, nil
		}
		flags, size := envelope[0], int64(binary.BigEndian.Uint32(envelope[1:]))
		if flags&(connectEnd|grpcWebEnd) == 0 {
			// If the message is cut short, the next read says so.
			_, _ = io.CopyN(io.Discard, body, size)
			continue
		}
		message, err := io.ReadAll(io.LimitReader(body, min(size, maxEndMessage)))
		if err != nil || int64(len(message)) != size {
			return 0, nil
		}
		if flags&compressed != 0 {
			// Any other compression leaves a message that cannot be read, which is no success.
			if plain, err := gzip.NewReader(bytes.NewReader(message)); err == nil {
				message, _ = io.ReadAll(io.LimitReader(plain, ident.MaxResult))
			}
		}
		return flags, message
	}
}

// base64Quanta decodes gRPC-Web's text form, in which every flush ends with padding of its own.
type base64Quanta struct {
	text    io.Reader
	decoded []byte
}

func (b *base64Quanta) Read(p []byte) (int, error) {
	if len(b.decoded) == 0 {
		var quantum [4]byte
		_, err := io.ReadFull(b.text, quantum[:])
		if err == nil {
			b.decoded, err = base64.StdEncoding.AppendDecode(nil, quantum[:])
		}
		if err != nil {
			return 0, err
		}
	}
	n := copy(p, b.decoded)
	b.decoded = b.decoded[n:]
	return n, nil
}
