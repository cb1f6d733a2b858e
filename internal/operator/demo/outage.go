package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

const (
	payStep     = "checkout/pay"
	captureStep = "checkout/capture"

	outageOrders = 30
	outageLength = 2 * time.Second
	// patience is how long the shop goes on calling for an order.
	patience = time.Minute
)

// provider takes money whenever it is asked to, and notes each request's key.
// During its outage it answers 503, and for every third request only after it has taken the money.
type provider struct {
	mu      sync.Mutex
	back    time.Time
	refused int
	// captures maps each key to the orders that were charged under it.
	captures map[string][]string
}

func (p *provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	order, _ := io.ReadAll(r.Body) // A request that broke off names no order.
	key := r.Header.Get("Idempotency-Key")
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.back.IsZero() {
		p.back = time.Now().Add(outageLength)
	}
	down := time.Now().Before(p.back)
	if down {
		p.refused++
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	if !down || p.refused%3 == 0 {
		p.captures[key] = append(p.captures[key], string(order))
	}
}

// verify looks a key up in the provider's books.
func (p *provider) verify(_ context.Context, op sdk.Operation) (sdk.Verdict, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.captures[op.DerivedKey()]) == 0 {
		return sdk.Verdict{Outcome: sdk.NotApplied, Why: "the provider does not know the key"}, nil
	}
	return sdk.Verdict{Outcome: sdk.Completed, Reply: httpguard.Reply(http.StatusOK, nil, nil), Why: "the provider knows the key"}, nil
}

// post makes one guarded call for an order.
func post(ctx context.Context, client *http.Client, url, order string) sdk.Outcome {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader(order))
	if err != nil {
		return sdk.Uncertain
	}
	if _, inHandler := sdk.OperationFrom(ctx); !inHandler {
		req.Header.Set("Idempotency-Key", order)
	}
	resp, err := client.Do(req)
	if err == nil {
		defer resp.Body.Close()
	}
	return httpguard.OutcomeOf(resp, err)
}

// startBilling starts the service between the shop and the provider. Its handler knows nothing of outcomes.
func (d *Demo) startBilling(ctx context.Context, p *provider) (string, error) {
	rl, err := dial(ctx, d.addr(), "billing", "billing-1")
	if err != nil {
		return "", err
	}
	d.onClose(rl.Close)
	providerURL, err := d.serveHTTP(p)
	if err := errors.Join(err, rl.Verify(captureStep, p.verify)); err != nil {
		return "", err
	}
	client := &http.Client{Transport: httpguard.Transport(rl, &http.Transport{})}
	return d.serveHTTP(httpguard.Middleware(rl)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		order, _ := io.ReadAll(r.Body) // The guard has read it whole.
		if post(r.Context(), client, providerURL+"/captures", string(order)) != sdk.Completed {
			w.WriteHeader(http.StatusBadGateway)
		}
	})))
}

func (s stage) outlastOutage(ctx context.Context, r *Report) error {
	p := &provider{captures: map[string][]string{}}
	billing, err := s.startBilling(ctx, p)
	if err != nil {
		return err
	}
	client := &http.Client{Transport: httpguard.Transport(s.orders, &http.Transport{})}
	waiting, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	paid := make([]bool, outageOrders)
	var orders sync.WaitGroup
	for i := range paid {
		// The outbox does this for an application that has PostgreSQL.
		orders.Go(func() {
			for again := true; again; again = !paid[i] && link.Sleep(waiting, 250*time.Millisecond) {
				paid[i] = post(waiting, client, billing+"/payments", fmt.Sprint("outage-", i+1)) == sdk.Completed
			}
		})
	}
	orders.Wait()

	p.mu.Lock()
	defer p.mu.Unlock()
	r.Outage = Outage{Orders: outageOrders, Errors: p.refused}
	charges := map[string]int{}
	for _, orders := range p.captures {
		for _, order := range orders {
			charges[order]++
			r.Outage.Charges++
		}
	}
	for i := range paid {
		if paid[i] && charges[fmt.Sprint("outage-", i+1)] == 1 {
			r.Outage.PaidOnce++
		}
	}
	r.Outage.Uncertain, err = s.countUncertain(ctx, payStep, captureStep)
	return err
}

func (d *Demo) countUncertain(ctx context.Context, steps ...string) (n int, _ error) {
	conn, err := d.connect(d.addr())
	if err != nil {
		return 0, err
	}
	for _, step := range steps {
		page, err := pb.NewLedgerClient(conn).ListOperations(ctx, &pb.ListOperationsRequest{Step: step, States: []pb.State{pb.State_STATE_UNCERTAIN}})
		if err != nil {
			return 0, err
		}
		n += len(page.GetOperations())
	}
	return n, nil
}
