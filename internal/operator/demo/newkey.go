package demo

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"sync/atomic"

	"github.com/retryledger/retryledger/sdk/httpguard"
)

// retryUnderNewKey plays a customer whose app makes up a key for every tap.
func (s stage) retryUnderNewKey(ctx context.Context, r *Report) error {
	rl, err := dial(ctx, s.addr(), "wallet", "wallet-1")
	if err != nil {
		return err
	}
	s.onClose(rl.Close)
	impatient, hangUp := context.WithCancel(ctx)
	defer hangUp()
	var charges atomic.Int32
	finished := make(chan struct{})
	url, err := s.serveHTTP(http.HandlerFunc(func(w http.ResponseWriter, outer *http.Request) {
		if outer.Header.Get("Idempotency-Key") == "tap-1" && impatient.Err() == nil {
			defer close(finished)
		}
		httpguard.Middleware(rl)(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
			if charges.Add(1) == 1 {
				hangUp()
				<-outer.Context().Done()
			}
		})).ServeHTTP(w, outer)
	}))
	if err != nil {
		return err
	}

	if _, err := topUp(impatient, url, "tap-1"); impatient.Err() == nil {
		return cmp.Or(err, errors.New("the first top-up never ran"))
	}
	select {
	case <-finished:
	case <-ctx.Done():
		return ctx.Err()
	}
	second, err := topUp(ctx, url, "tap-2")
	if err != nil {
		return err
	}
	replayed, err := topUp(ctx, url, cmp.Or(second.DuplicateOf, "tap-1"))
	r.NewKey = NewKey{Answer: second.outcome, DuplicateOf: second.DuplicateOf, Replayed: replayed.outcome, Charges: int(charges.Load())}
	return err
}

type topUpReply struct {
	outcome     string
	DuplicateOf string `json:"duplicate_of"`
}

// topUp is a plain HTTP call, with no SDK.
func topUp(ctx context.Context, url, key string) (reply topUpReply, _ error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url+"/top-ups", strings.NewReader("amount=4200"))
	if err != nil {
		return reply, err
	}
	req.Header.Set("Idempotency-Key", key)
	resp, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(req)
	if err != nil {
		return reply, err
	}
	defer resp.Body.Close()
	if reply.outcome = resp.Header.Get("Retryledger-Outcome"); resp.StatusCode != http.StatusOK {
		err = json.NewDecoder(resp.Body).Decode(&reply)
	}
	return reply, err
}
