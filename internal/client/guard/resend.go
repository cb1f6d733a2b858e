package guard

import (
	"context"
	"time"

	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol/backoff"
)

// maxResends is enough to outlast a change of connection. The ledger's backoff deals with anything longer.
const maxResends = 6

// Resend calls send until it returns false, which it must unless the receiver provably did not
// process the request. It gives up after a few sends. They are all one attempt: nobody
// acted on the earlier ones, so the last is the first that uses the permit or the claim.
func Resend(ctx context.Context, send func() (unprocessed bool)) {
	for resends := uint32(0); send(); resends++ {
		if resends == maxResends || !link.Sleep(ctx, backoff.Jitter(2*time.Millisecond<<resends)) {
			return
		}
	}
}
