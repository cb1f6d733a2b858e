package api

import (
	"context"
	"encoding/base64"
	"log/slog"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/catalog"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/registry"
)

// registryService serves the agreements. Every read refreshes them first.
type registryService struct {
	pb.UnimplementedRegistryServer
	running   context.Context
	catalog   *catalog.Catalog
	log       *slog.Logger
	overloads prometheus.Counter
	followers *semaphore.Weighted
	lost      lostFollowers
}

func (s *registryService) RegisterSteps(ctx context.Context, req *pb.RegisterStepsRequest) (*pb.RegisterStepsResponse, error) {
	proposals := req.GetProposals()
	switch {
	case len(proposals) == 0:
		return nil, fault.BadRequest("proposals is empty")
	case len(proposals) > limits.Proposals:
		return nil, rpcerr.New(pb.Reason_REASON_TOO_LARGE, "%d proposals are over the limit of %d", len(proposals), limits.Proposals)
	}
	given := make([]*pb.Agreement, len(proposals))
	for i, p := range proposals {
		given[i] = p.GetAgreement()
	}
	given, err := catalog.Normalize(given)
	if err != nil {
		return nil, err
	}
	opts := catalog.Options{Author: req.GetAuthor(), DryRun: req.GetDryRun(), AllowRerun: req.GetAllowRerun()}
	registrations, err := s.catalog.Publish(ctx, opts, func(c *catalog.Snapshot) ([]*pb.Agreement, error) {
		for i, p := range proposals {
			if err := checkExpected(c, given[i].GetStep(), p.ExpectedRevision); err != nil {
				return nil, err
			}
		}
		return given, nil
	})
	return &pb.RegisterStepsResponse{Registrations: registrations}, err
}

func (s *registryService) RetireStep(ctx context.Context, req *pb.RetireStepRequest) (*pb.RetireStepResponse, error) {
	if _, err := s.catalog.Revisions(ctx, req.GetStep()); err != nil {
		return nil, err
	}
	registrations, err := s.catalog.Publish(ctx, catalog.Options{Author: req.GetAuthor()}, func(c *catalog.Snapshot) ([]*pb.Agreement, error) {
		retired := proto.CloneOf(c.Current(req.GetStep()))
		retired.Retired, retired.Unguarded = true, retired.GetUnguarded() || req.GetUnguard()
		return []*pb.Agreement{retired}, checkExpected(c, req.GetStep(), req.ExpectedRevision)
	})
	if err != nil {
		return nil, err
	}
	return &pb.RetireStepResponse{Agreement: registrations[0].GetAgreement()}, nil
}

func (s *registryService) PauseStep(ctx context.Context, req *pb.PauseStepRequest) (*pb.PauseStepResponse, error) {
	r, err := s.catalog.SetPaused(ctx, req.GetStep(), req.GetAuthor(), true)
	return &pb.PauseStepResponse{Agreement: r.GetAgreement(), Changed: r.GetChanged()}, err
}

func (s *registryService) ResumeStep(ctx context.Context, req *pb.ResumeStepRequest) (*pb.ResumeStepResponse, error) {
	r, err := s.catalog.SetPaused(ctx, req.GetStep(), req.GetAuthor(), false)
	return &pb.ResumeStepResponse{Agreement: r.GetAgreement(), Changed: r.GetChanged()}, err
}

func checkExpected(c *catalog.Snapshot, step string, expected *uint32) error {
	if current := c.Current(step).GetRevision(); expected != nil && *expected != current {
		return rpcerr.New(pb.Reason_REASON_OUTDATED, "step %s is at revision %d, not %d: somebody changed it meanwhile", step, current, *expected)
	}
	return nil
}

func (s *registryService) GetStep(ctx context.Context, req *pb.GetStepRequest) (*pb.GetStepResponse, error) {
	revisions, err := s.catalog.Revisions(ctx, req.GetStep())
	if err != nil {
		return nil, err
	}
	n := req.GetRevision()
	if n > uint32(len(revisions)) {
		return nil, rpcerr.New(pb.Reason_REASON_UNKNOWN_STEP, "step %s has no revision %d: its latest is %d", req.GetStep(), n, len(revisions))
	}
	if n == 0 {
		n = uint32(len(revisions))
	}
	return &pb.GetStepResponse{Agreement: revisions[n-1]}, nil
}

func (s *registryService) ListSteps(ctx context.Context, req *pb.ListStepsRequest) (*pb.ListStepsResponse, error) {
	after, err := base64.RawURLEncoding.DecodeString(req.GetPageToken())
	if err != nil || len(after) > 0 && registry.CheckStep(string(after)) != nil {
		return nil, errBadPageToken
	}
	c, err := s.catalog.Fresh(ctx)
	if err != nil {
		return nil, err
	}
	rest := slices.DeleteFunc(c.All(), func(a *pb.Agreement) bool {
		return a.GetStep() <= string(after) || req.GetWorkflow() != "" && registry.Workflow(a.GetStep()) != req.GetWorkflow()
	})
	page := limits.FitPage(rest, pageSize(req.GetPageSize(), limits.AgreementsPage))
	resp := &pb.ListStepsResponse{Agreements: page}
	if len(page) < len(rest) {
		resp.NextPageToken = base64.RawURLEncoding.EncodeToString([]byte(page[len(page)-1].GetStep()))
	}
	return resp, nil
}

func (s *registryService) ListRevisions(ctx context.Context, req *pb.ListRevisionsRequest) (*pb.ListRevisionsResponse, error) {
	revisions, err := s.catalog.Revisions(ctx, req.GetStep())
	if err != nil {
		return nil, err
	}
	resp := &pb.ListRevisionsResponse{}
	resp.Agreements, resp.NextPageToken, err = pageOf(revisions, req.GetPageToken(), pageSize(req.GetPageSize(), limits.AgreementsPage))
	return resp, err
}
