package server

import (
	"context"
	"slices"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
)

// beginWait takes a waiter's place. The context that it returns ends when the
// wait is over, or the server stops.
func (s *Server) beginWait(wait time.Duration) (enough context.Context, end func(), err error) {
	if s.unfit.Load() {
		return nil, nil, errUnavailable
	}
	select {
	case s.waiters <- struct{}{}:
	default:
		s.metrics.overloads.Inc()
		return nil, nil, errWaitersFull
	}
	enough, cancel := context.WithTimeout(s.running, min(wait, maxWait))
	return enough, func() {
		cancel()
		<-s.waiters
	}, nil
}

func (s *Server) awaitStatus(ctx context.Context, item *pb.BatchItem) (*pb.StatusResponse, error) {
	j := &s.prepare(ctx, nil, item)[0]
	if j.err != nil {
		return nil, j.err
	}
	req := item.GetStatus()
	enough, end, err := s.beginWait(req.GetWait().AsDuration())
	if err != nil {
		return nil, err
	}
	defer end()
	var resp *pb.StatusResponse
	err = s.operations.await(ctx, enough, j.key, func(r ledger.Record) (_ bool, err error) {
		agreement := s.agreements.now().current(req.GetKey().GetStep())
		if r.Operation != nil {
			if !ident.SameKey(r.Operation.GetKey(), req.GetKey()) {
				return false, errCollision
			}
			if agreement, err = s.agreements.of(ctx, r.Operation); err != nil {
				return false, err
			}
		}
		unchanged := r.Operation != nil && r.Version() == req.GetKnownVersion()
		if unchanged && enough.Err() == nil && s.mayRead(agreement, req.GetService()) {
			return false, nil
		}
		command := j.command.WithCurrent(s.agreements.now().current(req.GetKey().GetStep()))
		_, result, err := ledger.Decide(r, agreement, command, ledger.Moment{Now: s.store.Now()})
		resp = result.GetStatus()
		return true, err
	})
	if err != nil {
		return nil, s.failed(ctx, err)
	}
	return resp, nil
}

func (s *Server) readOperations(ctx context.Context, keys []store.Key) []sighting[ledger.Record] {
	rows, err := s.load(ctx, keys)
	if err != nil {
		return slices.Repeat([]sighting[ledger.Record]{{err: err}}, len(keys))
	}
	sightings := make([]sighting[ledger.Record], len(rows))
	for i, row := range rows {
		record, err := decode(row)
		sightings[i] = sighting[ledger.Record]{value: record, version: row.Version, err: err}
	}
	return sightings
}

// mayRead takes the empty service for an operator.
func (s *Server) mayRead(a *pb.Agreement, service string) bool {
	return service == "" || ledger.Party(a, service) || ledger.Party(s.agreements.now().current(a.GetStep()), service)
}

// checkReader refuses a service that may read under none of the step's chosen revisions.
func (s *Server) checkReader(ctx context.Context, step, service string, choose func([]*pb.Agreement) []*pb.Agreement) error {
	allowed := func(revisions []*pb.Agreement) bool {
		return len(revisions) > 0 && slices.ContainsFunc(choose(revisions), func(a *pb.Agreement) bool { return s.mayRead(a, service) })
	}
	if allowed(s.agreements.now().steps[step]) {
		return nil
	}
	revisions, err := s.revisions(ctx, step)
	if err == nil && !allowed(revisions) {
		return rpcerr.New(pb.Reason_REASON_NOT_A_PARTY, "service %.64q has no part in step %s", service, step)
	}
	return err
}
