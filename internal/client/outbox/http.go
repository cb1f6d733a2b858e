package outbox

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

// HTTP is the route that POSTs each payload to url. It makes its own client, so that the guard cannot be left out.
func HTTP(rl *sdk.Client, base http.RoundTripper, url, contentType string, opts ...httpguard.Option) Route {
	g := (*guard.Guard)(rl)
	routes := httpwire.Sending(g)
	client := &http.Client{
		Transport: httpguard.Transport(rl, base, opts...),
		// A redirect is the reply that the guard has judged.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	return func(ctx context.Context, m Message) error {
		ctx = httpguard.NewContext(ctx, sdk.OperationID(m.ID), sdk.Scope(m.Scope))
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(m.Payload))
		if err != nil {
			return err
		}
		req.Header.Set("Content-Type", contentType)
		// Such a step may have only the path in common with a provider, which would then get every repeat.
		bound, _ := routes.Match(req, nil)
		if a := g.SenderStep(bound, ""); protocol.FromAnyone(a) {
			return guard.Refusal(pb.Reason_REASON_UNKNOWN_STEP,
				`only step %s fits the request, and its sender is "*": register one whose sender is %s`, a.GetStep(), g.Service()).Err()
		}
		resp, err := client.Do(req)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		// Where the step is observed, the guard has yet to see the reply's end.
		if _, err := io.Copy(io.Discard, resp.Body); err != nil {
			return err
		}
		answered := fmt.Errorf("the receiver answered %s", resp.Status)
		switch httpguard.OutcomeOf(resp, nil) {
		case sdk.Completed:
			return nil
		case sdk.Failed:
			return sdk.WithOutcome(answered, sdk.Failed)
		}
		return answered
	}
}
