package server

import (
	"context"
	"encoding/base64"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/registry"
)

// registryService serves the agreements. Every read refreshes them first.
type registryService struct {
	pb.UnimplementedRegistryServer
	*Server
}

func (s registryService) RegisterSteps(ctx context.Context, req *pb.RegisterStepsRequest) (*pb.RegisterStepsResponse, error) {
	proposals := req.GetProposals()
	switch {
	case len(proposals) == 0:
		return nil, badRequest("proposals is empty")
	case len(proposals) > maxProposals:
		return nil, rpcerr.New(pb.Reason_REASON_TOO_LARGE, "%d proposals are over the limit of %d", len(proposals), maxProposals)
	}
	given := make([]*pb.Agreement, len(proposals))
	for i, p := range proposals {
		given[i] = p.GetAgreement()
	}
	given, err := normalize(given)
	if err != nil {
		return nil, s.public(err)
	}
	opts := registerOptions{author: req.GetAuthor(), dryRun: req.GetDryRun(), allowRerun: req.GetAllowRerun()}
	registrations, err := s.publish(ctx, opts, func(c *catalog) ([]*pb.Agreement, error) {
		for i, p := range proposals {
			if err := checkExpected(c, given[i].GetStep(), p.ExpectedRevision); err != nil {
				return nil, err
			}
		}
		return given, nil
	})
	if err != nil {
		return nil, err
	}
	return &pb.RegisterStepsResponse{Registrations: registrations}, nil
}

func (s registryService) RetireStep(ctx context.Context, req *pb.RetireStepRequest) (*pb.RetireStepResponse, error) {
	if _, err := s.revisions(ctx, req.GetStep()); err != nil {
		return nil, err
	}
	registrations, err := s.publish(ctx, registerOptions{author: req.GetAuthor()}, func(c *catalog) ([]*pb.Agreement, error) {
		retired := proto.CloneOf(c.current(req.GetStep()))
		retired.Retired, retired.Unguarded = true, retired.GetUnguarded() || req.GetUnguard()
		return []*pb.Agreement{retired}, checkExpected(c, req.GetStep(), req.ExpectedRevision)
	})
	if err != nil {
		return nil, err
	}
	return &pb.RetireStepResponse{Agreement: registrations[0].GetAgreement()}, nil
}

func checkExpected(c *catalog, step string, expected *uint32) error {
	if current := c.current(step).GetRevision(); expected != nil && *expected != current {
		return rpcerr.New(pb.Reason_REASON_OUTDATED, "step %s is at revision %d, not %d: somebody changed it meanwhile", step, current, *expected)
	}
	return nil
}

func (s registryService) GetStep(ctx context.Context, req *pb.GetStepRequest) (*pb.GetStepResponse, error) {
	revisions, err := s.revisions(ctx, req.GetStep())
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

func (s registryService) ListSteps(ctx context.Context, req *pb.ListStepsRequest) (*pb.ListStepsResponse, error) {
	after, err := base64.RawURLEncoding.DecodeString(req.GetPageToken())
	if err != nil || len(after) > 0 && registry.CheckStep(string(after)) != nil {
		return nil, errBadPageToken
	}
	if err := s.refreshAgreements(ctx); err != nil {
		return nil, err
	}
	rest := slices.DeleteFunc(s.agreements.now().all(), func(a *pb.Agreement) bool {
		return a.GetStep() <= string(after) || req.GetWorkflow() != "" && registry.Workflow(a.GetStep()) != req.GetWorkflow()
	})
	page := fitPage(rest, pageSize(req.GetPageSize(), maxAgreementsPage))
	resp := &pb.ListStepsResponse{Agreements: page}
	if len(page) < len(rest) {
		resp.NextPageToken = base64.RawURLEncoding.EncodeToString([]byte(page[len(page)-1].GetStep()))
	}
	return resp, nil
}

func (s registryService) ListRevisions(ctx context.Context, req *pb.ListRevisionsRequest) (*pb.ListRevisionsResponse, error) {
	revisions, err := s.revisions(ctx, req.GetStep())
	if err != nil {
		return nil, err
	}
	resp := &pb.ListRevisionsResponse{}
	resp.Agreements, resp.NextPageToken, err = pageOf(revisions, req.GetPageToken(), pageSize(req.GetPageSize(), maxAgreementsPage))
	return resp, err
}
