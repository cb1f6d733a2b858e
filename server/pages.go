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
	"github.com/retryledger/retryledger/internal/server/api"
	"github.com/retryledger/retryledger/internal/server/fault"
)

// pages gives the pages the services, behind the gate that gRPC callers meet.
func (s *Server) pages() map[string]http.Handler {
	ledger, registry, threads := s.api.Ledger, s.api.Registry, s.api.Threads
	audit := func(ctx context.Context, req *pb.AuditRequest) (*pb.AuditReport, error) {
		return s.api.Auditor.Report(ctx, req, func(*pb.AuditProgress) error { return nil })
	}
	backlog := &api.Backlog{DB: s.parts.DB}
	waiting := func(ctx context.Context) (waiting []web.Waiting, err error) {
		steps, err := backlog.Count(ctx)
		for _, step := range steps {
			waiting = append(waiting, web.Waiting(step))
		}
		return waiting, err
	}
	return web.Routes(web.Server{
		Admit:          s.admitVisitor,
		Trusting:       func() bool { return !s.parts.Auth.Required() },
		Backlog:        waiting,
		ListSteps:      gated(s.api.Gate, pb.Registry_ListSteps_FullMethodName, registry.ListSteps),
		GetStep:        gated(s.api.Gate, pb.Registry_GetStep_FullMethodName, registry.GetStep),
		PauseStep:      gated(s.api.Gate, pb.Registry_PauseStep_FullMethodName, registry.PauseStep),
		ResumeStep:     gated(s.api.Gate, pb.Registry_ResumeStep_FullMethodName, registry.ResumeStep),
		ListPosts:      gated(s.api.Gate, pb.Threads_ListPosts_FullMethodName, threads.ListPosts),
		AddPost:        gated(s.api.Gate, pb.Threads_AddPost_FullMethodName, threads.AddPost),
		ListOperations: gated(s.api.Gate, pb.Ledger_ListOperations_FullMethodName, ledger.ListOperations),
		FindOperations: gated(s.api.Gate, pb.Ledger_FindOperations_FullMethodName, ledger.FindOperations),
		Status:         gated(s.api.Gate, pb.Ledger_Status_FullMethodName, ledger.Status),
		Resolve:        gated(s.api.Gate, pb.Ledger_Resolve_FullMethodName, ledger.Resolve),
		Audit:          gated(s.api.Gate, pb.Auditor_Audit_FullMethodName, audit),
	})
}

// admitVisitor applies a route's rule, and returns a context whose calls bear the same token.
func (s *Server) admitVisitor(ctx context.Context, pattern string, authorization []string) (context.Context, web.Visitor, error) {
	id, err := s.api.Admit(ctx, pattern, authorization)
	if code := status.Code(err); len(authorization) > 0 && (code == codes.Unauthenticated || code == codes.PermissionDenied) {
		s.log.Warn("refused a page", "route", pattern, "error", err)
	}
	id.Trusted = !s.parts.Auth.Required()
	visitor := web.Visitor{
		Name:       id.Name,
		MaySearch:  id.May("GET /find") == nil,
		MayPost:    id.May(pb.Threads_AddPost_FullMethodName) == nil,
		MayRead:    id.May("GET /operations") == nil,
		MayAudit:   id.May("GET /audit") == nil,
		MayResolve: id.May("POST /operation") == nil,
		MayPause:   id.May("POST /steps/pause") == nil,
	}
	return metadata.NewIncomingContext(ctx, metadata.MD{"authorization": authorization}), visitor, err
}

// gated calls a handler as if the request had come over gRPC.
func gated[Req, Resp any](gate api.Gate, method string, handler func(context.Context, *Req) (*Resp, error)) web.Call[Req, Resp] {
	return func(ctx context.Context, req *Req) (*Resp, error) {
		// The wire refuses such text, so no handler expects it.
		if _, err := proto.Marshal(any(req).(proto.Message)); err != nil {
			return nil, fault.BadRequest("the request holds text that is not UTF-8")
		}
		resp, err := gate.Unary(ctx, req, &grpc.UnaryServerInfo{FullMethod: method}, func(ctx context.Context, _ any) (any, error) { return handler(ctx, req) })
		if err != nil {
			return nil, err
		}
		return resp.(*Resp), nil
	}
}
