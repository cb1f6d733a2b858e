package registry

import (
	"fmt"
	"strings"

	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/duration"
)

// clash reports fields that cannot work together, unless one of them has been
// reported for its own value. They are separated by spaces, the one to blame first.
func (d *draft) clash(wrong bool, fields, format string, args ...any) {
	if names := strings.Fields(fields); wrong && d.sound(names...) {
		d.report(names, format, args...)
	}
}

// show returns a field with its value for a message, and says if it is a default.
func (d *draft) show(name string) string {
	f, _ := fieldNamed(name)
	if d.defaulted[name] {
		return fmt.Sprintf("%s (%s, the default)", name, f.show(d.a))
	}
	return fmt.Sprintf("%s (%s)", name, f.show(d.a))
}

func (d *draft) checkRoles() {
	a := d.a
	anyone, receiverOwns := protocol.Open(a), protocol.ReceiverOwns(a)

	d.clash(a.GetSender() == a.GetReceiver(), "receiver sender",
		"sender and receiver are both %s, so the ledger could not tell the owner from the passive side", a.GetSender())
	d.clash(protocol.Hop(a, a.GetSender()), "passive sender",
		"passive names the sender, %s; it lists only the layers between the two sides", a.GetSender())
	d.clash(protocol.Hop(a, a.GetReceiver()), "passive receiver",
		"passive names the receiver, %s; it lists only the layers between the two sides", a.GetReceiver())
	d.clash(a.GetParent() != "" && a.GetParent() == a.GetStep(), "parent", "parent names the step itself")

	d.clash(receiverOwns && a.GetExternal(), "owner external",
		"owner cannot be the receiver of an external step, which never calls the ledger")
	d.clash(receiverOwns && anyone, "owner sender",
		`owner cannot be the receiver when the sender is "*": nothing would keep such callers from retrying too`)
	d.clash(receiverOwns && a.GetMaxRounds() != 1, "max_rounds owner",
		"%s must be 1 when the owner is the receiver, which holds the request only in memory", d.show("max_rounds"))

	d.clash(anyone && a.GetExternal(), "external sender",
		`external cannot go with sender "*": neither side would call the ledger`)
	d.clash(!anyone && a.GetFunction(), "function sender",
		`function needs sender "*": no permit travels with a call to a plain function`)

	attempts := uint64(a.GetMaxAttempts()) * uint64(a.GetMaxRounds())
	d.clash(attempts > maxLoggedAttempts, "max_attempts max_rounds owner",
		"%s times %s is %d, and an operation's log holds at most %d attempts",
		d.show("max_attempts"), d.show("max_rounds"), attempts, maxLoggedAttempts)
}

func (d *draft) checkTimes() {
	a := d.a
	budget, lease := a.GetBudget().AsDuration(), a.GetLease().AsDuration()
	runTimeout, keepResult := a.GetRunTimeout().AsDuration(), a.GetKeepResult().AsDuration()
	keepLog, window := a.GetKeepLog().GetDuration(), a.GetRepeatable().GetDuration()

	d.clash(budget < a.GetAttemptTimeout().AsDuration(), "budget attempt_timeout",
		"%s must cover %s, or not even one attempt would fit", d.show("budget"), d.show("attempt_timeout"))
	d.clash(a.GetBackoff().GetMax().AsDuration() < a.GetBackoff().GetInitial().AsDuration(), "backoff.max backoff.initial",
		"%s must be at least %s", d.show("backoff.max"), d.show("backoff.initial"))
	d.clash(lease > runTimeout, "lease run_timeout",
		"%s must fit within %s, or a claim would stand after its work had to end", d.show("lease"), d.show("run_timeout"))
	d.clash(window != nil && window.AsDuration() < runTimeout, "repeatable run_timeout",
		"%s must cover %s, or no repeat could ever start", d.show("repeatable"), d.show("run_timeout"))

	sum := "budget + lease (" + duration.Format(budget+lease) + ")"
	if d.defaulted["budget"] || d.defaulted["lease"] {
		sum = d.show("budget") + " + " + d.show("lease")
	}
	d.clash(keepResult < budget+lease, "keep_result budget lease",
		"%s must cover %s, or a late retry would find no result", d.show("keep_result"), sum)
	d.clash(keepLog != nil && keepLog.AsDuration() < keepResult, "keep_log keep_result",
		"%s must cover %s, because the result goes with its record", d.show("keep_log"), d.show("keep_result"))
}
