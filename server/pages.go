package server

import (
	"context"
	"net/http"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/web"
)

// pages gives the pages the services, behind the guard that gRPC callers meet.
func (s *Server) pages() map[string]http.Handler {
	ledger, registry, threads := ledgerService{Server: s}, registryService{Server: s}, threadService{Server: s}
	audit := func(ctx context.Context, req *pb.AuditRequest) (*pb.AuditReport, error) {
		ctx, release := callerOf(ctx).bind(ctx)
		defer release()
		return s.audit(ctx, req, func(*pb.AuditProgress) error { return nil })
	}
	return web.Routes(web.Server{
		Admit:          s.admitVisitor,
		Trusting:       func() bool { return !s.tokens.required() },
		ListSteps:      guarded(s, pb.Registry_ListSteps_FullMethodName, registry.ListSteps),
		GetStep:        guarded(s, pb.Registry_GetStep_FullMethodName, registry.GetStep),
		ListPosts:      guarded(s, pb.Threads_ListPosts_FullMethodName, threads.ListPosts),
		AddPost:        guarded(s, pb.Threads_AddPost_FullMethodName, threads.AddPost),
		ListOperations: guarded(s, pb.Ledger_ListOperations_FullMethodName, ledger.ListOperations),
		Status:         guarded(s, pb.Ledger_Status_FullMethodName, ledger.Status),
		Resolve:        guarded(s, pb.Ledger_Resolve_FullMethodName, ledger.Resolve),
		Audit:          guarded(s, pb.Auditor_Audit_FullMethodName, audit),
	})
}

// admitVisitor applies a route's rule, and returns a context whose calls bear the same token.
func (s *Server) admitVisitor(ctx context.Context, pattern string, authorization []string) (context.Context, web.Visitor, error) {
	id, err := s.admit(ctx, pattern, authorization)
	if code := status.Code(err); len(authorization) > 0 && (code == codes.Unauthenticated || code == codes.PermissionDenied) {
		s.log.Warn("refused a page", "route", pattern, "error", err)
	}
	id.trusted = !s.tokens.required()
	visitor := web.Visitor{
		Name:       id.name,
		MayPost:    id.may(pb.Threads_AddPost_FullMethodName) == nil,
		MayOperate: id.may("GET /operations") == nil,
	}
	return metadata.NewIncomingContext(ctx, metadata.MD{"authorization": authorization}), visitor, err
}

// guarded calls a handler as if the request had come over gRPC.
func guarded[Req, Resp any](s *Server, method string, handler func(context.Context, *Req) (*Resp, error)) web.Call[Req, Resp] {
	return func(ctx context.Context, req *Req) (resp *Resp, _ error) {
		// The wire refuses such text, so no handler expects it.
		if _, err := proto.Marshal(any(req).(proto.Message)); err != nil {
			return nil, badRequest("the request holds text that is not UTF-8")
		}
		err := s.contain(func() error {
			_, err := s.guardUnary(ctx, req, &grpc.UnaryServerInfo{FullMethod: method}, func(ctx context.Context, _ any) (_ any, err error) {
				resp, err = handler(ctx, req)
				return resp, err
			})
			return err
		})
		return resp, err
	}
}
