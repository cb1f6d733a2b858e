package demo

import (
	"fmt"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/sdk"
)

const introduction = `A real ledger, and real gRPC services on real sockets.
Every count below comes from the receiver's own books, not from the ledger.
`

// Report is what the demo saw.
type Report struct {
	LostReplies    LostReplies    `json:"lostReplies"`
	PassiveRetry   PassiveRetry   `json:"passiveRetry"`
	ChangedPayload ChangedPayload `json:"changedPayload"`
	Outage         Outage         `json:"outage"`
	NewKey         NewKey         `json:"newKey"`
	Crash          Crash          `json:"crash"`
	// Held means that every guarantee held. Broken lists those that did not.
	Held   bool     `json:"held"`
	Broken []string `json:"broken,omitempty"`
}

// result is what one scene saw.
type result interface {
	story() string
	broken() []string
}

// expectation is something that a scene must show.
type expectation struct {
	holds     bool
	otherwise string
}

func failing(expectations ...expectation) (broken []string) {
	for _, c := range expectations {
		if !c.holds {
			broken = append(broken, c.otherwise)
		}
	}
	return broken
}

// row is a line of a scene's table.
func row(label string, cells ...any) string {
	line := fmt.Sprintf("     %-26s", label)
	for _, cell := range cells {
		line += fmt.Sprintf("%-20v", cell)
	}
	return strings.TrimRight(line, " ") + "\n"
}

func dollars(cents int64) string { return fmt.Sprintf("$%d.%02d", cents/100, cents%100) }

// LostReplies compares the same orders without the guard and with it.
type LostReplies struct {
	Orders    int   `json:"orders"`
	Unguarded Tally `json:"unguarded"`
	Guarded   Tally `json:"guarded"`
}

// Tally counts what payments did for a run of orders.
type Tally struct {
	RepliesLost  int `json:"repliesLost"`
	Charges      int `json:"charges"`
	ChargedTwice int `json:"chargedTwice"`
	// OriginalReplies counts the callers who were told of their first charge.
	OriginalReplies int `json:"originalReplies"`
}

func (r *LostReplies) story() string {
	return fmt.Sprintf("Replies get lost. The shop places %d orders, and retries on any error.\n", r.Orders) +
		row("", "without the guard", "with the guard") +
		row("replies lost", r.Unguarded.RepliesLost, r.Guarded.RepliesLost) +
		row("charges made", r.Unguarded.Charges, r.Guarded.Charges) +
		row("customers charged twice", r.Unguarded.ChargedTwice, r.Guarded.ChargedTwice)
}

func (r *LostReplies) broken() []string {
	return failing(
		expectation{r.Guarded.RepliesLost > 0 && r.Unguarded.ChargedTwice > 0, "no lost reply did any harm, so the comparison shows nothing"},
		expectation{r.Guarded.Charges == r.Orders && r.Guarded.ChargedTwice == 0, "an order was not charged exactly once"},
		expectation{r.Guarded.OriginalReplies == r.Orders, "a caller did not get the original reply"},
	)
}

// PassiveRetry is what came of retrying on a step that the receiver owns.
type PassiveRetry struct {
	Answer string `json:"answer"`
	// Blamed is the layer that the ledger's finding names.
	Blamed   string `json:"blamed"`
	Arrivals int    `json:"arrivals"`
	Receipts int    `json:"receipts"`
}

func (r *PassiveRetry) story() string {
	return "The wrong side retries. Receipts owns its retries, but it is slow, so orders\n   gives up and calls again.\n" +
		row("orders is told", r.Answer) +
		row("the log blames", r.Blamed) +
		row("requests delivered", r.Arrivals) +
		row("receipts sent", r.Receipts)
}

func (r *PassiveRetry) broken() []string {
	return failing(
		expectation{r.Answer == enum.Name(pb.Reason_REASON_PASSIVE_RETRY) && r.Arrivals == 1, "a passive party's retry was not refused"},
		expectation{r.Blamed == "orders", "the log does not name the party that retried"},
		expectation{r.Receipts == 1, "the receipt was not sent exactly once"},
	)
}

// ChangedPayload is what came of using an ID again for another amount.
type ChangedPayload struct {
	ID      string `json:"id"`
	Answer  string `json:"answer"`
	Charges int    `json:"charges"`
	Cents   int64  `json:"cents"`
}

func (r *ChangedPayload) story() string {
	return fmt.Sprintf("A request changes. The ID %s comes again, for ten times the amount.\n", r.ID) +
		row("orders is told", r.Answer) +
		row("charges made", fmt.Sprintf("%d, for %s", r.Charges, dollars(r.Cents)))
}

func (r *ChangedPayload) broken() []string {
	return failing(
		expectation{r.Answer == enum.Name(pb.Reason_REASON_PAYLOAD_CHANGED), "a changed payload was not rejected"},
		expectation{r.Charges == 1 && r.Cents == price, "a changed payload altered what was charged"},
	)
}

// Outage is what came of orders that were placed while the card provider was down.
type Outage struct {
	Orders int `json:"orders"`
	// Errors counts the provider's answers of 503.
	Errors  int `json:"errors"`
	Charges int `json:"charges"`
	// PaidOnce counts the orders that were charged once, and whose caller was told so.
	PaidOnce  int `json:"paidOnce"`
	Uncertain int `json:"uncertain"`
}

func (r *Outage) story() string {
	return fmt.Sprintf("The provider is down. It answers 503 to %d orders, and takes the money of some\n   all the same. Orders keeps calling, and a verifier asks the provider.\n", r.Orders) +
		row("answers of 503", r.Errors) +
		row("charges made", r.Charges) +
		row("orders paid once", r.PaidOnce) +
		row("left for a person", r.Uncertain)
}

func (r *Outage) broken() []string {
	return failing(
		expectation{r.Errors > 0, "no order met the outage, so the scene shows nothing"},
		expectation{r.PaidOnce == r.Orders && r.Charges == r.Orders, "after the outage an order was not paid exactly once"},
		expectation{r.Uncertain == 0, "the outage left work for a person"},
	)
}

// NewKey is what came of a retry under another ID.
type NewKey struct {
	Answer      string `json:"answer"`
	DuplicateOf string `json:"duplicateOf"`
	// Replayed is the outcome of a call under that ID.
	Replayed string `json:"replayed"`
	Charges  int    `json:"charges"`
}

func (r *NewKey) story() string {
	return "A retry hides behind a new key. A customer's app hangs up on a top-up, and\n   sends it again as tap-2. The step has refuse_duplicates.\n" +
		row("the app is told", fmt.Sprintf("%s: a duplicate of %s", r.Answer, r.DuplicateOf)) +
		row("asking under that key", r.Replayed) +
		row("charges made", r.Charges)
}

func (r *NewKey) broken() []string {
	return failing(
		expectation{r.Answer == sdk.Uncertain.String() && r.DuplicateOf == "tap-1", "a retry under a new key was not caught"},
		expectation{r.Replayed == sdk.Completed.String(), "the first key did not get its outcome"},
		expectation{r.Charges == 1, "the top-up was not charged exactly once"},
	)
}

// Crash is what came of killing payments between its effect and its reply.
type Crash struct {
	Step    string `json:"step"`
	ID      string `json:"id"`
	Answer  string `json:"answer"`
	State   string `json:"state"`
	Charges int    `json:"charges"`
}

func (r *Crash) story() string {
	return "A process dies. Payments takes the money, and gets kill -9 before it can say\n   so. It starts again, and orders keeps calling.\n" +
		row("orders is told", r.Answer) +
		row("charges made", r.Charges)
}

func (r *Crash) broken() []string {
	return failing(
		expectation{r.Charges == 1, "the charge before the crash was not the only one"},
		expectation{r.Answer == sdk.Uncertain.String() && r.State == enum.Name(pb.State_STATE_UNCERTAIN), "the crash was not escalated as uncertain"},
	)
}
