package protocol

import (
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

const (
	completed  = pb.Outcome_OUTCOME_COMPLETED
	failed     = pb.Outcome_OUTCOME_FAILED
	notApplied = pb.Outcome_OUTCOME_NOT_APPLIED
	uncertain  = pb.Outcome_OUTCOME_UNCERTAIN
)

func statuses(names ...string) *pb.Statuses { return &pb.Statuses{Names: names} }

func TestFirstRowThatFitsDecides(t *testing.T) {
	a := &pb.Agreement{NotAppliedOn: statuses("429", "302", "ABORTED"), UncertainOn: statuses("400", "303", "NOT_FOUND")}
	for _, row := range []struct {
		Evidence
		want pb.Outcome
	}{
		{Evidence{Status: "402", Transaction: MayHaveCommitted}, uncertain},
		{Evidence{Status: "200", Declared: notApplied, Transaction: MayHaveCommitted}, uncertain},
		{Evidence{Status: "500", Declared: completed, Transaction: MayHaveCommitted}, completed},
		{Evidence{Status: "400", Declared: failed, Child: true}, failed},
		{Evidence{Status: "200", Silent: true}, uncertain},
		{Evidence{Status: "400", Transaction: RolledBack}, uncertain},
		{Evidence{Status: "303"}, uncertain},
		{Evidence{Status: "NOT_FOUND"}, uncertain},
		{Evidence{Status: "429", Child: true}, uncertain},
		{Evidence{Status: "302", Child: true}, uncertain},
		{Evidence{Status: "402", Child: true}, uncertain},
		{Evidence{Status: "308", SlashRedirect: true, Child: true}, uncertain},
		{Evidence{Status: "201", Child: true}, completed},
		{Evidence{Status: "429"}, notApplied},
		{Evidence{Status: "302"}, notApplied},
		{Evidence{Status: "ABORTED"}, notApplied},
		{Evidence{Status: "308", SlashRedirect: true}, notApplied},
		{Evidence{Status: Timeout, Unsent: true}, notApplied},
		{Evidence{Status: "INTERNAL", Transaction: RolledBack}, notApplied},
		{Evidence{Status: "408", Transaction: RolledBack}, uncertain},
		{Evidence{Status: "402", Transaction: RolledBack}, failed},
		{Evidence{Status: "FAILED_PRECONDITION", Reason: pb.Reason_REASON_UNCERTAIN}, uncertain},
		{Evidence{Status: Disconnected}, uncertain},
	} {
		if got := row.Proves(a); got != row.want {
			t.Errorf("%+v proves %v, want %v", row.Evidence, got, row.want)
		}
	}
}

func TestStatusProvesMoreFromOnesOwnHandler(t *testing.T) {
	a := &pb.Agreement{NotAppliedOn: statuses(DefaultNotAppliedOn()...)}
	for status, want := range map[string][3]pb.Outcome{ // Handler, ThirdParty, Path
		"204": {completed, completed, completed},
		"OK":  {completed, completed, completed},
		"301": {uncertain, uncertain, uncertain},
		"302": {completed, uncertain, uncertain},
		"303": {completed, completed, uncertain},
		"304": {uncertain, uncertain, uncertain},
		"308": {uncertain, uncertain, uncertain},
		"401": {notApplied, notApplied, uncertain},
		"402": {failed, failed, uncertain},
		"408": {uncertain, uncertain, uncertain},
		"409": {failed, uncertain, uncertain},
		"418": {uncertain, uncertain, uncertain},
		"444": {uncertain, uncertain, uncertain},
		"499": {uncertain, uncertain, uncertain},
		"503": {uncertain, uncertain, uncertain},

		"ALREADY_EXISTS": {failed, failed, uncertain},
		"CANCELLED":      {uncertain, uncertain, uncertain},
	} {
		for source, outcome := range want {
			if got := (Evidence{Source: Source(source), Status: status}).Proves(a); got != outcome {
				t.Errorf("%s from source %d proves %v, want %v", status, source, got, outcome)
			}
		}
	}
}

func TestOnlyTheOldDefaultLosesIts408(t *testing.T) {
	for want, listed := range map[pb.Outcome]*pb.Statuses{
		uncertain:  statuses("401", "403", "408", "425", "429"),
		notApplied: statuses("401", "408"),
	} {
		if got := (Evidence{Status: "408"}).Proves(&pb.Agreement{NotAppliedOn: listed}); got != want {
			t.Errorf("with %v a 408 proves %v, want %v", listed, got, want)
		}
	}
}
