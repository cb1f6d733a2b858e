package cli

import (
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func (f *fixture) wantErased(want bool, keys ...*pb.OperationKey) {
	f.t.Helper()
	for _, key := range keys {
		resp := f.read(key)
		if gone, logged := resp.GetResult() == nil, resp.GetOperation().GetErasure() != nil; gone != want || logged != want {
			f.t.Errorf("%v: result gone %v, erasure logged %v; want %v", key, gone, logged, want)
		}
	}
}

func TestEraseTakesAScopeAndNothingElse(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	orders := numberedOrders("acme", batchItems+1)
	others := []*pb.OperationKey{orderKey("", "order-0"), orderKey("acme2", "order-0")}
	f.orders(pb.Outcome_OUTCOME_COMPLETED, append(others, orders...)...)
	charge := &pb.OperationKey{Step: "shop/charge", Scope: "acme", Id: "1"}
	f.report(charge, f.begin(charge, &pb.Reference{Name: "email", Value: "marker"}), pb.Outcome_OUTCOME_COMPLETED)
	erase := func(flags ...string) printed {
		return f.run(append([]string{"ops", "erase", "--scope", "acme", "--why", "request 118", "--by", "privacy"}, flags...)...)
	}

	erase("--dry-run").want(exitOK, "would erase the results and references of 252 operations.")
	f.wantErased(false, charge, orders[0])
	erase("--step", "shop/charge").want(exitOK, "of 1 operation.")
	f.wantErased(true, charge)
	f.wantErased(false, orders[0])
	erase("--json").want(exitOK, `"erased": 251`, `"alreadyErased": 1`)
	f.wantErased(true, orders[0], orders[batchItems])
	f.wantErased(false, others...)
	erase().want(exitOK, "of 0 operations; 252 already erased.")
	f.run("ops", "show", "shop/charge", "1", "--scope", "acme").want(exitOK, "COMPLETED", "erased by privacy why: request 118").without("marker")
}

func TestEraseNeverWidensByAccident(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	keys := []*pb.OperationKey{orderKey("", "1"), orderKey("acme", "1"), orderKey("acme", "2")}
	f.orders(pb.Outcome_OUTCOME_COMPLETED, keys...)
	for _, flags := range []string{"", "--scope=", "--step shop/order", "--scope acme --step=", "--scope acme shop/order"} {
		f.run(append([]string{"ops", "erase", "--why", "x"}, strings.Fields(flags)...)...).want(exitWrongCall)
	}
	f.run("ops", "erase", "--why", "x", "--scope", "acme", "shop/order", "").want(exitWrongCall, "ID is missing")
	f.run("ops", "erase", "--why", "x", "--scope", "acem").want(exitOK, "No operation has this scope")
	f.wantErased(false, keys...)

	f.run("ops", "erase", "--why", "x", "--scope", "acme", "shop/order", "2").want(exitOK, "of 1 operation.")
	f.wantErased(false, keys[:2]...)
	f.wantErased(true, keys[2])
}
