package server

import (
	"context"
	"sync"
	"time"

	"github.com/retryledger/retryledger/internal/server/fault"
)

// startBackground starts all that runs beside the calls. It needs no listener. To stop,
// call release, let the calls end, and call the function that it returns.
func (s *Server) startBackground() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var chores sync.WaitGroup
	every := func(interval time.Duration, name string, chore func(context.Context) error) {
		chores.Go(func() { s.repeat(ctx, interval, name, chore) })
	}
	every(s.limits.RefreshEvery, "ping the database", func(ctx context.Context) error {
		err := s.parts.DB.Ping(ctx)
		s.health.SetAnswers(err == nil)
		return err
	})
	every(s.limits.RefreshEvery, "write to the database", s.checkWritable)
	every(s.limits.AgreementsEvery, "refresh the agreements", s.parts.Catalog.Refresh)
	every(s.limits.RefreshEvery, "refresh the access tokens", s.parts.Auth.Refresh)
	every(s.limits.RefreshEvery, "end the access tokens that have expired", func(context.Context) error {
		s.parts.Auth.Expire()
		return nil
	})
	every(s.limits.RefreshEvery, "share the count of first attempts", s.parts.Committer.Ratios.Share)
	if s.certificates != nil {
		every(s.limits.RefreshEvery, "reload the certificates", s.certificates.reload)
	}
	every(s.limits.SweepEvery, "sweep", s.Sweep)
	every(s.limits.RefreshEvery, "index the operations that release 1 wrote", s.sweeper.Reindex)
	every(s.limits.CacheFor, "age the cache", func(context.Context) error {
		s.parts.Committer.AgeCache()
		return nil
	})
	chores.Go(func() { s.parts.Watches.Run(ctx) })
	return func() {
		cancel()
		chores.Wait()
		s.parts.Committer.Wait()
	}
}

func (s *Server) checkWritable(ctx context.Context) error {
	err := s.parts.DB.Writable(ctx, s.limits.WritableFor)
	s.health.SetWritable(err == nil)
	return err
}

// release begins a graceful stop: health checks fail, and waits and streams end.
func (s *Server) release() {
	s.health.Drain()
	s.health.Shutdown()
	s.stop(fault.ErrStopping)
}

// repeat runs a chore until ctx ends. It logs when the chore starts and stops failing.
func (s *Server) repeat(ctx context.Context, interval time.Duration, name string, chore func(context.Context) error) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for failing := false; ; {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		err := chore(ctx)
		if err != nil {
			s.parts.DB.Interrupted.Store(true)
		}
		switch {
		case ctx.Err() != nil:
		case err != nil && !failing:
			s.log.Error("cannot "+name, "error", err)
		case err == nil && failing:
			s.log.Info("can " + name + " again")
		}
		failing = err != nil
	}
}
