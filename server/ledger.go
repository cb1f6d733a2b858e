package server

import (
	"context"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/ledger"
)

// ledgerService turns each request about an operation into a job.
type ledgerService struct {
	pb.UnimplementedLedgerServer
	*Server
}

func (s ledgerService) RecordAttempt(ctx context.Context, req *pb.RecordAttemptRequest) (*pb.RecordAttemptResponse, error) {
	result, err := s.one(ctx, &pb.BatchItem{Request: &pb.BatchItem_RecordAttempt{RecordAttempt: req}})
	return result.GetRecordAttempt(), err
}

func (s ledgerService) Claim(ctx context.Context, req *pb.ClaimRequest) (*pb.ClaimResponse, error) {
	result, err := s.one(ctx, &pb.BatchItem{Request: &pb.BatchItem_Claim{Claim: req}})
	return result.GetClaim(), err
}

func (s ledgerService) Renew(ctx context.Context, req *pb.RenewRequest) (*pb.RenewResponse, error) {
	result, err := s.one(ctx, &pb.BatchItem{Request: &pb.BatchItem_Renew{Renew: req}})
	return result.GetRenew(), err
}

func (s ledgerService) Complete(ctx context.Context, req *pb.CompleteRequest) (*pb.CompleteResponse, error) {
	result, err := s.one(ctx, &pb.BatchItem{Request: &pb.BatchItem_Complete{Complete: req}})
	return result.GetComplete(), err
}

func (s ledgerService) Resolve(ctx context.Context, req *pb.ResolveRequest) (*pb.ResolveResponse, error) {
	result, err := s.one(ctx, &pb.BatchItem{Request: &pb.BatchItem_Resolve{Resolve: req}})
	return result.GetResolve(), err
}

func (s ledgerService) Inspect(ctx context.Context, req *pb.InspectRequest) (*pb.InspectResponse, error) {
	result, err := s.one(ctx, &pb.BatchItem{Request: &pb.BatchItem_Inspect{Inspect: req}})
	return result.GetInspect(), err
}

func (s ledgerService) Attach(ctx context.Context, req *pb.AttachRequest) (*pb.AttachResponse, error) {
	result, err := s.one(ctx, &pb.BatchItem{Request: &pb.BatchItem_Attach{Attach: req}})
	return result.GetAttach(), err
}

func (s ledgerService) Erase(ctx context.Context, req *pb.EraseRequest) (*pb.EraseResponse, error) {
	result, err := s.one(ctx, &pb.BatchItem{Request: &pb.BatchItem_Erase{Erase: req}})
	return result.GetErase(), err
}

func (s ledgerService) Status(ctx context.Context, req *pb.StatusRequest) (*pb.StatusResponse, error) {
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

func (s ledgerService) Batch(ctx context.Context, req *pb.BatchRequest) (*pb.BatchResponse, error) {
	items := req.GetItems()
	if len(items) > maxBatchItems {
		return nil, rpcerr.New(pb.Reason_REASON_TOO_LARGE, "the batch has %d items, over the limit of %d", len(items), maxBatchItems)
	}
	caller := callerOf(ctx)
	jobs := s.prepare(ctx, func(item *pb.BatchItem) error {
		if item.GetStatus().GetWait().AsDuration() > 0 {
			return badRequest("a Status in a batch must not wait, as it would hold up the others")
		}
		return caller.admitItem(item)
	}, items...)
	if err := s.runWithFamily(ctx, jobs); err != nil {
		return nil, err
	}
	results := make([]*pb.BatchResult, len(jobs))
	room := maxMessageBytes - len(jobs)*askAloneBytes
	for i := range jobs {
		if results[i] = jobs[i].result; jobs[i].err != nil {
			results[i] = errorResult(jobs[i].err)
		}
		if size := proto.Size(results[i]); size <= room {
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

func (s *Server) one(ctx context.Context, item *pb.BatchItem) (*pb.BatchResult, error) {
	jobs := s.prepare(ctx, nil, item)
	if err := s.runWithFamily(ctx, jobs); err != nil {
		return nil, err
	}
	return jobs[0].result, jobs[0].err
}

// prepare makes a job of each item, and fails those that need no record to be refused.
// vet, unless nil, sees each item first.
func (s *Server) prepare(ctx context.Context, vet func(*pb.BatchItem) error, items ...*pb.BatchItem) []job {
	var (
		refreshed  bool
		refreshErr error
	)
	expired := time.Since(s.agreements.asOf()) >= s.limits.agreementsFor
	jobs := make([]job, len(items))
	for i, item := range items {
		j := &jobs[i]
		if vet != nil {
			if j.err = vet(item); j.err != nil {
				continue
			}
		}
		command, err := ledger.NewCommand(item)
		if err != nil {
			j.err = s.public(err)
			continue
		}
		step := command.Key().GetStep()
		if current := s.agreements.now().current(step); current == nil || current.GetRevision() < command.Revision() || expired {
			// Another server may have registered it a moment ago.
			if !refreshed {
				refreshed, refreshErr = true, s.refreshAgreements(ctx)
			}
			if j.err = refreshErr; j.err == nil && s.agreements.now().current(step) == nil {
				j.err = unknownStep(step)
			}
		}
		j.key, j.item, j.command, j.size = ident.Hash(command.Key()), item, command, proto.Size(item)
		j.lasting = item.GetComplete() != nil
		switch {
		case j.lasting || item.GetRenew() != nil:
			j.rank = rankRunning
		case command.Opens():
			j.rank = rankOpening
		default:
			j.rank = rankBegun
		}
	}
	return jobs
}
