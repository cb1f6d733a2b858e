package api

import (
	"context"
	"slices"

	"golang.org/x/sync/semaphore"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/catalog"
	"github.com/retryledger/retryledger/internal/server/commit"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/memory"
	"github.com/retryledger/retryledger/internal/server/watch"
	"github.com/retryledger/retryledger/ledger"
)

// ledgerService turns each request about an operation into a job.
type ledgerService struct {
	pb.UnimplementedLedgerServer
	db        *database.DB
	catalog   *catalog.Catalog
	committer *commit.Committer
	watches   *watch.Watches
	listings  *semaphore.Weighted
	memory    *memory.Memory
}

func (s *ledgerService) RecordAttempt(ctx context.Context, req *pb.RecordAttemptRequest) (*pb.RecordAttemptResponse, error) {
	result, err := s.one(ctx, &pb.BatchItem{Request: &pb.BatchItem_RecordAttempt{RecordAttempt: req}})
	return result.GetRecordAttempt(), err
}

func (s *ledgerService) Claim(ctx context.Context, req *pb.ClaimRequest) (*pb.ClaimResponse, error) {
	result, err := s.one(ctx, &pb.BatchItem{Request: &pb.BatchItem_Claim{Claim: req}})
	return result.GetClaim(), err
}

func (s *ledgerService) Renew(ctx context.Context, req *pb.RenewRequest) (*pb.RenewResponse, error) {
	result, err := s.one(ctx, &pb.BatchItem{Request: &pb.BatchItem_Renew{Renew: req}})
	return result.GetRenew(), err
}

func (s *ledgerService) Complete(ctx context.Context, req *pb.CompleteRequest) (*pb.CompleteResponse, error) {
	result, err := s.one(ctx, &pb.BatchItem{Request: &pb.BatchItem_Complete{Complete: req}})
	return result.GetComplete(), err
}

func (s *ledgerService) Resolve(ctx context.Context, req *pb.ResolveRequest) (*pb.ResolveResponse, error) {
	result, err := s.one(ctx, &pb.BatchItem{Request: &pb.BatchItem_Resolve{Resolve: req}})
	return result.GetResolve(), err
}

func (s *ledgerService) Inspect(ctx context.Context, req *pb.InspectRequest) (*pb.InspectResponse, error) {
	result, err := s.one(ctx, &pb.BatchItem{Request: &pb.BatchItem_Inspect{Inspect: req}})
	return result.GetInspect(), err
}

func (s *ledgerService) Attach(ctx context.Context, req *pb.AttachRequest) (*pb.AttachResponse, error) {
	result, err := s.one(ctx, &pb.BatchItem{Request: &pb.BatchItem_Attach{Attach: req}})
	return result.GetAttach(), err
}

func (s *ledgerService) Erase(ctx context.Context, req *pb.EraseRequest) (*pb.EraseResponse, error) {
	result, err := s.one(ctx, &pb.BatchItem{Request: &pb.BatchItem_Erase{Erase: req}})
	return result.GetErase(), err
}

func (s *ledgerService) Status(ctx context.Context, req *pb.StatusRequest) (*pb.StatusResponse, error) {
	item := &pb.BatchItem{Request: &pb.BatchItem_Status{Status: req}}
	if req.GetWait().AsDuration() > 0 {
		return s.awaitStatus(ctx, item)
	}
	result, err := s.one(ctx, item)
	return result.GetStatus(), err
}

// askAloneBytes is the room kept in a batch's reply for each item's refusal.
const askAloneBytes = 128

var errAskAlone = rpcerr.New(pb.Reason_REASON_ASK_ALONE, "the batch's reply is full; repeat this request alone")

func (s *ledgerService) Batch(ctx context.Context, req *pb.BatchRequest) (*pb.BatchResponse, error) {
	return s.batch(ctx, req, len(req.GetItems()) == 1)
}

// batch waits for the first item's large result if that is alone.
func (s *ledgerService) batch(ctx context.Context, req *pb.BatchRequest, alone bool) (*pb.BatchResponse, error) {
	items := req.GetItems()
	if len(items) > limits.BatchItems {
		return nil, rpcerr.New(pb.Reason_REASON_TOO_LARGE, "the batch has %d items, over the limit of %d", len(items), limits.BatchItems)
	}
	caller := callerOf(ctx)
	jobs := s.committer.Prepare(ctx, func(item *pb.BatchItem) error {
		if item.GetStatus().GetWait().AsDuration() > 0 {
			return fault.BadRequest("a Status in a batch must not wait, as it would hold up the others")
		}
		return caller.AdmitItem(item)
	}, items...)
	if err := s.committer.Run(ctx, jobs); err != nil {
		return nil, err
	}
	results := make([]*pb.BatchResult, len(jobs))
	room := limits.MessageBytes - len(jobs)*askAloneBytes
	if !alone {
		s.offerResults(ctx, jobs, room)
	} else if err := s.awaitResult(ctx, &jobs[0], items[0]); err != nil {
		return nil, err
	}
	for i := range jobs {
		if results[i] = jobs[i].Result; jobs[i].Err != nil {
			results[i] = errorResult(s.db.Faults.Public(ctx, jobs[i].Err))
		}
		if size := proto.Size(results[i]); size <= room && jobs[i].Unread() == 0 {
			room -= size
		} else {
			results[i] = errorResult(errAskAlone)
		}
	}
	return &pb.BatchResponse{Results: results}, nil
}

func errorResult(err error) *pb.BatchResult {
	return &pb.BatchResult{Response: &pb.BatchResult_Error{Error: rpcerr.ToBatch(err)}}
}

func (s *ledgerService) one(ctx context.Context, item *pb.BatchItem) (*pb.BatchResult, error) {
	jobs := s.committer.Prepare(ctx, nil, item)
	if err := s.committer.Run(ctx, jobs); err != nil {
		return nil, err
	}
	return s.answer(ctx, &jobs[0], item)
}

func (s *ledgerService) answer(ctx context.Context, j *commit.Job, item *pb.BatchItem) (*pb.BatchResult, error) {
	if err := s.awaitResult(ctx, j, item); err != nil {
		return nil, err
	}
	return j.Result, j.Err
}

// mayRead takes the empty service for an operator.
func (s *ledgerService) mayRead(a *pb.Agreement, service string) bool {
	return service == "" || ledger.Party(a, service) || ledger.Party(s.catalog.Latest().Current(a.GetStep()), service)
}

// checkReader refuses a service that may read under none of the step's latest n revisions.
func (s *ledgerService) checkReader(ctx context.Context, step, service string, n int) error {
	allowed := func(revisions []*pb.Agreement) bool {
		return slices.ContainsFunc(revisions[max(len(revisions)-n, 0):], func(a *pb.Agreement) bool { return s.mayRead(a, service) })
	}
	if allowed(s.catalog.Latest().Steps[step]) {
		return nil
	}
	revisions, err := s.catalog.Revisions(ctx, step)
	if err == nil && !allowed(revisions) {
		return rpcerr.New(pb.Reason_REASON_NOT_A_PARTY, "service %.64q has no part in step %s", service, step)
	}
	return err
}
