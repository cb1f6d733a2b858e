package registry

import (
	"fmt"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/duration"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

// clash reports fields that cannot work together, unless one of them has been
// reported for its own value. They are separated by spaces, the one to blame first.
func (c *candidate) clash(wrong bool, fields, format string, args ...any) {
	if names := strings.Fields(fields); wrong && c.valid(names...) {
		c.report(names, format, args...)
	}
}

// show returns a field with its value for a message, and says if it is a default.
func (c *candidate) show(name string) string {
	value := fieldNamed(name).show(c.a)
	if c.defaulted[name] {
		return fmt.Sprintf("%s (%s, the default)", name, value)
	}
	return fmt.Sprintf("%s (%s)", name, value)
}

func (c *candidate) checkRoles() {
	a := c.a
	anyone, receiverOwns := protocol.FromAnyone(a), protocol.ReceiverOwns(a)

	c.clash(a.GetSender() == a.GetReceiver(), "receiver sender",
		"sender and receiver are both %s, so the ledger could not tell the owner from the passive side", a.GetSender())
	c.clash(protocol.Hop(a, a.GetSender()), "passive sender",
		"passive names the sender, %s; it lists only the layers between the two sides", a.GetSender())
	c.clash(protocol.Hop(a, a.GetReceiver()), "passive receiver",
		"passive names the receiver, %s; it lists only the layers between the two sides", a.GetReceiver())
	c.clash(a.GetParent() != "" && a.GetParent() == a.GetStep(), "parent", "parent names the step itself")

	c.clash(receiverOwns && a.GetExternal(), "owner external",
		"owner cannot be the receiver of an external step, which never calls the ledger")
	c.clash(receiverOwns && anyone, "owner sender",
		`owner cannot be the receiver when the sender is "*": nothing would keep such callers from retrying too`)
	c.clash(receiverOwns && a.GetMaxRounds() != 1, "max_rounds owner",
		"%s must be 1 when the owner is the receiver, which holds the request only in memory", c.show("max_rounds"))

	c.clash(anyone && a.GetExternal(), "external sender",
		`external cannot go with sender "*": neither side would call the ledger`)
	c.clash(anyone && a.RetryRatioPercent != nil, "retry_ratio sender",
		`retry_ratio cannot go with sender "*": such callers ask for no permit, so the ledger cannot hold their retries back`)
	c.clash(!anyone && a.GetFunction(), "function sender",
		`function needs sender "*": no permit travels with a call to a plain function`)

	c.clash(a.GetEffects() != pb.Effects_EFFECTS_UNSPECIFIED && !enum.Known(a.GetEffects()), "effects",
		"effects: %d is not known; it must be any or guarded", a.GetEffects())
	c.clash(a.GetEffects() == pb.Effects_EFFECTS_GUARDED && a.GetExternal(), "effects external",
		"effects cannot be guarded on an external step: what a third party does is not known to the ledger")

	attempts := uint64(a.GetMaxAttempts()) * uint64(a.GetMaxRounds())
	c.clash(attempts > maxLoggedAttempts, "max_attempts max_rounds owner",
		"%s times %s is %d, and an operation's log holds at most %d attempts",
		c.show("max_attempts"), c.show("max_rounds"), attempts, maxLoggedAttempts)
}

func (c *candidate) checkTimes() {
	a := c.a
	budget, lease := a.GetBudget().AsDuration(), a.GetLease().AsDuration()
	runTimeout, keepResult := a.GetRunTimeout().AsDuration(), a.GetKeepResult().AsDuration()
	keepLog, window := a.GetKeepLog().GetDuration(), a.GetRepeatable().GetDuration()

	c.clash(budget < a.GetAttemptTimeout().AsDuration(), "budget attempt_timeout",
		"%s must cover %s, or not even one attempt would fit", c.show("budget"), c.show("attempt_timeout"))
	c.clash(a.GetBackoff().GetMax().AsDuration() < a.GetBackoff().GetInitial().AsDuration(), "backoff.max backoff.initial",
		"%s must be at least %s", c.show("backoff.max"), c.show("backoff.initial"))
	c.clash(lease > runTimeout, "lease run_timeout",
		"%s must fit within %s, or a claim would stand after its work had to end", c.show("lease"), c.show("run_timeout"))
	c.clash(window != nil && window.AsDuration() < runTimeout, "repeatable run_timeout",
		"%s must cover %s, or no repeat could ever start", c.show("repeatable"), c.show("run_timeout"))

	sum := "budget + lease (" + duration.Format(budget+lease) + ")"
	if c.defaulted["budget"] || c.defaulted["lease"] {
		sum = c.show("budget") + " + " + c.show("lease")
	}
	c.clash(keepResult < budget+lease, "keep_result budget lease",
		"%s must cover %s, or a late retry would find no result", c.show("keep_result"), sum)
	c.clash(keepLog != nil && keepLog.AsDuration() < keepResult, "keep_log keep_result",
		"%s must cover %s, because the result goes with its record", c.show("keep_log"), c.show("keep_result"))
}
