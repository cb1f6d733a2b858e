package api

import (
	"cmp"
	"context"
	"net/http"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"google.golang.org/grpc"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/auth"
	"github.com/retryledger/retryledger/internal/server/fault"
)

// Gate authorizes a call on its way in, and makes its error public on its way out.
type Gate struct {
	auth   *auth.Authorizer
	faults *fault.Reporter
}

type callerKey struct{}

// callerOf is the identity that the gate admitted.
func callerOf(ctx context.Context) auth.Identity {
	id, _ := ctx.Value(callerKey{}).(auth.Identity)
	return id
}

// Admit applies the rule of an RPC or a route to the values of an authorization header.
func (g Gate) Admit(ctx context.Context, target string, authorization []string) (_ auth.Identity, err error) {
	defer g.faults.Catch(ctx, &err)
	return g.auth.Admit(ctx, target, authorization)
}

func (g Gate) admitCall(ctx context.Context, method string) (auth.Identity, error) {
	return g.auth.Admit(ctx, method, metadata.ValueFromIncomingContext(ctx, "authorization"))
}

// Unary is the gate as an interceptor.
func (g Gate) Unary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (resp any, err error) {
	defer g.faults.Catch(ctx, &err)
	id, err := g.admitCall(ctx, info.FullMethod)
	if err == nil {
		err = id.AdmitRequest(req.(proto.Message))
	}
	if err != nil {
		return nil, err
	}
	ctx = context.WithValue(ctx, callerKey{}, id)
	// Only a long call, which is a wait or the audit of a page, ends with its token.
	r, waits := req.(interface{ GetWait() *durationpb.Duration })
	if _, audit := req.(*pb.AuditRequest); !audit && (!waits || r.GetWait() == nil) {
		return handler(ctx, req)
	}
	err = fault.While(ctx, cmp.Or(id.Valid, ctx), func(ctx context.Context) (err error) {
		resp, err = handler(ctx, req)
		return err
	})
	if err == nil {
		// During a long call, this server's copy of the tokens may have grown too old to trust.
		_, err = g.admitCall(ctx, info.FullMethod)
	}
	return resp, err
}

// Stream is the gate as an interceptor. A stream ends when its token is revoked or expires.
func (g Gate) Stream(srv any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) (err error) {
	ctx := stream.Context()
	defer g.faults.Catch(ctx, &err)
	id, err := g.admitCall(ctx, info.FullMethod)
	if err != nil {
		return err
	}
	return fault.While(ctx, cmp.Or(id.Valid, ctx), func(ctx context.Context) error { return handler(srv, admittedStream{stream, ctx, id}) })
}

type admittedStream struct {
	grpc.ServerStream
	ctx context.Context
	id  auth.Identity
}

func (s admittedStream) Context() context.Context { return s.ctx }

func (s admittedStream) RecvMsg(req any) error {
	if err := s.ServerStream.RecvMsg(req); err != nil {
		return err
	}
	return s.id.AdmitRequest(req.(proto.Message))
}

// Route is the gate before an HTTP handler.
func (g Gate) Route(pattern string, handler http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, err := g.Admit(r.Context(), pattern, r.Header.Values("Authorization"))
		switch st := status.Convert(err); st.Code() {
		case codes.OK:
			handler.ServeHTTP(w, r)
		case codes.Unauthenticated:
			w.Header().Set("WWW-Authenticate", "Bearer")
			http.Error(w, st.Message(), http.StatusUnauthorized)
		case codes.PermissionDenied:
			http.Error(w, st.Message(), http.StatusForbidden)
		default:
			http.Error(w, st.Message(), http.StatusServiceUnavailable)
		}
	})
}
