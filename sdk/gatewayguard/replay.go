package gatewayguard

import (
	"bytes"
	"cmp"
	"net/http"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	rpcstatus "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/grpcwire"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

// Replays is for the [httpguard.Transport] of a sender that calls through a gateway. When a
// reply is lost, the ledger has the gRPC server's, and this renders it as a gateway with opts
// would. The program must link the reply's message type. A route's response_body is not applied.
func Replays(opts ...runtime.ServeMuxOption) httpguard.Option {
	mux := runtime.NewServeMux(opts...)
	return httpguard.WithStoredReplies(func(r *http.Request, stored *pb.Reply) *pb.Reply {
		w := &rendering{header: http.Header{}}
		md := runtime.ServerMetadata{HeaderMD: grpcwire.LoadMetadata(stored.GetHeaders()), TrailerMD: grpcwire.LoadMetadata(stored.GetTrailers())}
		ctx := runtime.NewServerMetadataContext(r.Context(), md)
		_, marshaler := runtime.MarshalerForRequest(mux, r)
		if message, err := stored.GetMessage().UnmarshalNew(); err == nil {
			runtime.ForwardResponseMessage(ctx, mux, marshaler, w, r, message, mux.GetForwardResponseOptions()...)
		} else if s := new(rpcstatus.Status); proto.Unmarshal(stored.GetStatus(), s) == nil && s.GetCode() != 0 {
			runtime.HTTPError(ctx, mux, marshaler, w, r, status.ErrorProto(s))
		} else {
			return stored
		}
		return httpguard.Reply(cmp.Or(w.status, http.StatusOK), w.header, w.Bytes())
	})
}

// rendering collects what a gateway writes.
type rendering struct {
	status int
	header http.Header
	bytes.Buffer
}

func (r *rendering) Header() http.Header { return r.header }

func (r *rendering) WriteHeader(status int) { r.status = cmp.Or(r.status, status) }
