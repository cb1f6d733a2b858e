package demo

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
)

const paymentsArgument = "serve-payments"

// TestMain lets the test binary stand in for the retryledger binary.
func TestMain(m *testing.M) {
	if len(os.Args) == 4 && os.Args[1] == paymentsArgument {
		if err := ServePayments(context.Background(), os.Args[2], os.Args[3], os.Stdin, os.Stdout); err != nil {
			fmt.Fprintln(os.Stderr, err)
		}
		return
	}
	m.Run()
}

func play(t *testing.T, agreements []byte, payments ...string) (Report, string, error) {
	t.Helper()
	listener, err := net.Listen("tcp", AnyPort)
	if err != nil {
		t.Fatal(err)
	}
	d, err := start(t.Context(), Config{GRPC: listener, Payments: payments}, agreements)
	if err != nil {
		t.Fatal(err)
	}
	var text strings.Builder
	report, err := d.Play(t.Context(), &text)
	if err := d.Close(); err != nil {
		t.Error(err)
	}
	return report, text.String(), err
}

func TestDemoNoticesASecondCharge(t *testing.T) {
	t.Parallel()
	// Calling a charge repeatable is the false promise that lets the ledger run it again.
	careless := bytes.Replace(checkout, []byte("lease: 2s"), []byte("lease: 2s\n    repeatable: forever\n    cooldown: 0s"), 1)
	careless = bytes.Replace(careless, []byte("refuse_duplicates: true"), nil, 1)
	report, text, err := play(t, careless, os.Args[0], paymentsArgument)
	if err != nil {
		t.Fatal(err)
	}
	const want = "the charge before the crash was not the only one"
	if report.Held || report.Crash.Charges != 2 || report.NewKey.Charges != 2 || !slices.Contains(report.Broken, want) || !strings.Contains(text, "BROKEN: "+want) {
		t.Errorf("the report is %+v, and the text:\n%s", report, text)
	}
}

func TestDemoSaysWhyPaymentsDidNotStart(t *testing.T) {
	t.Parallel()
	_, _, err := play(t, checkout, "sh", "-c", "echo no sockets left >&2")
	if err == nil || !strings.Contains(err.Error(), "no sockets left") {
		t.Errorf("the error is %v", err)
	}
}

func TestEveryWrongResultBreaksTheReport(t *testing.T) {
	t.Parallel()
	broken := func(spoil func(*Report)) []string {
		r := Report{
			LostReplies:    LostReplies{3, Tally{1, 4, 1, 2}, Tally{1, 3, 0, 3}},
			PassiveRetry:   PassiveRetry{"PASSIVE_RETRY", "orders", 1, 1},
			ChangedPayload: ChangedPayload{"order-1", "PAYLOAD_CHANGED", 1, price},
			Outage:         Outage{3, 3, 3, 3, 0},
			NewKey:         NewKey{"uncertain", "tap-1", "completed", 1},
			Crash:          Crash{chargeStep, "order-4", "uncertain", "UNCERTAIN", 1},
		}
		spoil(&r)
		return slices.Concat(r.LostReplies.broken(), r.PassiveRetry.broken(), r.ChangedPayload.broken(), r.Outage.broken(), r.NewKey.broken(), r.Crash.broken())
	}
	if got := broken(func(*Report) {}); got != nil {
		t.Fatalf("a right report breaks %q", got)
	}
	for name, spoil := range map[string]func(*Report){
		"no reply lost":        func(r *Report) { r.LostReplies.Guarded.RepliesLost = 0 },
		"an order not charged": func(r *Report) { r.LostReplies.Guarded.Charges-- },
		"a double charge":      func(r *Report) { r.LostReplies.Guarded.ChargedTwice++ },
		"another reply":        func(r *Report) { r.LostReplies.Guarded.OriginalReplies-- },
		"a retry delivered":    func(r *Report) { r.PassiveRetry.Arrivals++ },
		"nobody blamed":        func(r *Report) { r.PassiveRetry.Blamed = "" },
		"no receipt":           func(r *Report) { r.PassiveRetry.Receipts = 0 },
		"a change replayed":    func(r *Report) { r.ChangedPayload.Answer = "completed" },
		"a change charged":     func(r *Report) { r.ChangedPayload.Cents *= 10 },
		"no outage":            func(r *Report) { r.Outage.Errors = 0 },
		"an order left unpaid": func(r *Report) { r.Outage.PaidOnce-- },
		"a second capture":     func(r *Report) { r.Outage.Charges++ },
		"work for a person":    func(r *Report) { r.Outage.Uncertain++ },
		"a new key not caught": func(r *Report) { r.NewKey.DuplicateOf = "" },
		"a lost top-up":        func(r *Report) { r.NewKey.Replayed = "uncertain" },
		"a second top-up":      func(r *Report) { r.NewKey.Charges++ },
		"a false not applied":  func(r *Report) { r.Crash.Answer = "not applied" },
		"no escalation":        func(r *Report) { r.Crash.State = "PROCESSING" },
	} {
		if got := broken(spoil); len(got) != 1 {
			t.Errorf("%s breaks %q, want one guarantee", name, got)
		}
	}
}
