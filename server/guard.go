package server

import (
	"context"
	"net/http"

	middleware "github.com/grpc-ecosystem/go-grpc-middleware/v2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
)

func (s *Server) admitCall(ctx context.Context, method string) (identity, error) {
	return s.admit(ctx, method, metadata.ValueFromIncomingContext(ctx, "authorization"))
}

// guardUnary applies the access rules before a call reads or writes anything.
func (s *Server) guardUnary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	id, err := s.admitCall(ctx, info.FullMethod)
	if err != nil {
		return nil, err
	}
	if err := id.sign(req.(proto.Message)); err != nil {
		return nil, err
	}
	ctx = context.WithValue(ctx, identityKey{}, id)
	if r, ok := req.(interface{ GetWait() *durationpb.Duration }); !ok || r.GetWait() == nil {
		return handler(ctx, req)
	}
	ctx, release := id.bind(ctx)
	defer release()
	resp, err := handler(ctx, req)
	if err != nil {
		return nil, err
	}
	// A wait may outlast this server's word on its token.
	if _, err := s.admitCall(ctx, info.FullMethod); err != nil {
		return nil, err
	}
	return resp, nil
}

func (s *Server) guardStream(srv any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	id, err := s.admitCall(stream.Context(), info.FullMethod)
	if err != nil {
		return err
	}
	ctx, release := id.bind(context.WithValue(stream.Context(), identityKey{}, id))
	defer release()
	return handler(srv, signedStream{&middleware.WrappedServerStream{ServerStream: stream, WrappedContext: ctx}, id})
}

type signedStream struct {
	grpc.ServerStream
	id identity
}

func (s signedStream) RecvMsg(req any) error {
	if err := s.ServerStream.RecvMsg(req); err != nil {
		return err
	}
	return s.id.sign(req.(proto.Message))
}

// bind ends a long call when the identity ends.
func (id identity) bind(ctx context.Context) (_ context.Context, release func()) {
	if id.valid == nil {
		return ctx, func() {}
	}
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(id.valid, func() { cancel(context.Cause(id.valid)) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// guardRoute applies the rule of a route's pattern.
func (s *Server) guardRoute(pattern string, handler http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		id, err := s.admit(r.Context(), pattern, r.Header.Values("Authorization"))
		switch st := status.Convert(err); st.Code() {
		case codes.OK:
			handler.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), identityKey{}, id)))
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
