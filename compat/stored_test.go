package compat

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

// eachRecording runs a test on a copy of every recorded ledger.
func eachRecording(t *testing.T, test func(t *testing.T, folder string, db engine, h *handles)) {
	releases := must(os.ReadDir("testdata"))(t)
	if len(releases) == 0 {
		t.Fatal("there are no recordings")
	}
	for _, release := range releases {
		t.Run(release.Name(), func(t *testing.T) {
			t.Parallel()
			eachEngine(t, func(t *testing.T, name string, db engine) {
				folder, h := filepath.Join("testdata", release.Name(), name), new(handles)
				check(t, json.Unmarshal([]byte(read(t, filepath.Join(folder, "handles.json"))), h))
				db.load(folder)
				test(t, folder, db, h)
			})
		})
	}
}

func TestRecordedLedgerOpensWholeAndGoesOn(t *testing.T) {
	t.Parallel()
	eachRecording(t, func(t *testing.T, folder string, db engine, h *handles) {
		config := db.at(openedAt)
		s := serve(t, config, h)
		if now := s.status(chargeKey("uncertain")).GetNow().AsTime(); now.Year() != openedAt.Year() {
			t.Fatalf("the store's clock says %s: the engine's `at` no longer sets it", now)
		}
		s.wantSnapshot(read(t, filepath.Join(folder, "expected.json")))
		for _, file := range exportFiles {
			s.command("oncall", "", "thread", "verify", "--online", filepath.Join(folder, file))
		}
		if applied := s.command("oncall", "", "apply", filepath.Join(folder, "agreements.yaml")); !strings.Contains(applied, "unchanged") {
			t.Errorf("the recorded agreement file means something else now:\n%s", applied)
		}
		if _, err := s.ledger.ListOperations(s.as("revoked"), &pb.ListOperationsRequest{}); status.Code(err) != codes.Unauthenticated {
			t.Errorf("the revoked token got %v", err)
		}
		s.wantReplays()
		if h.Release >= 2 {
			s.wantRelease2()
			wantRatioCounted(t, config.DB)
		}

		if answer := s.claim(chargeKey("pending"), s.Permit, newToken()); answer.GetDecision() != pb.Decision_DECISION_GRANTED {
			t.Errorf("the recorded permit was answered %v", answer)
		}
		if answer := s.report(&pb.CompleteRequest{Key: chargeKey("processing"), Outcome: pb.Outcome_OUTCOME_COMPLETED}); answer.GetState() != pb.State_STATE_COMPLETED {
			t.Errorf("the report of the recorded claim was answered %v", answer)
		}
		s.wantResolved("uncertain", "lapsed")
		s.command("reviewer", "", "thread", "post", workflow, "The thread goes on.")
		s.command("oncall", s.command("oncall", "", "thread", "export", workflow), "thread", "verify", "-")
	})
}

func TestRecordedDoubtOutlastsEveryRetention(t *testing.T) {
	t.Parallel()
	eachRecording(t, func(t *testing.T, _ string, db engine, h *handles) {
		s := serve(t, db.at(openedAt.AddDate(50, 0, 0)), h)
		if _, err := s.ledger.Status(s.as("oncall"), &pb.StatusRequest{Key: chargeKey("reply")}); status.Code(err) != codes.NotFound {
			t.Errorf("an operation past its keep_log was not purged: %v", err)
		}
		s.wantResolved("uncertain", "processing", "lapsed")
	})
}

var oldDefault = regexp.MustCompile(`("401",\s*"403",)\s*"408",`)

func (s *session) wantSnapshot(expected string) {
	var recorded map[string]json.RawMessage
	check(s.t, json.Unmarshal([]byte(expected), &recorded))
	current, _ := s.snapshot()
	if len(current) != len(recorded) {
		s.t.Errorf("the ledger shows %d subjects, and %d were recorded", len(current), len(recorded))
	}
	for subject, text := range recorded {
		// Release 1's default released a claim on a 408, and is read without it.
		text = oldDefault.ReplaceAll(text, []byte("$1"))
		var got, want any
		if err := errors.Join(json.Unmarshal(current[subject], &got), json.Unmarshal(text, &want)); err != nil || !reflect.DeepEqual(got, want) {
			var line bytes.Buffer
			check(s.t, json.Compact(&line, text))
			s.t.Errorf("%s:\n got %s\nwant %s", subject, current[subject], &line)
		}
	}
}

// wantReplays repeats the recorded calls, which also shows that fingerprints have not changed.
func (s *session) wantReplays() {
	neverRuns := func(id string) (*shopv1.ChargeResponse, error) {
		s.t.Errorf("%s ran again", id)
		return &shopv1.ChargeResponse{}, nil
	}
	for _, id := range []string{"reply", "encrypted", "by-operator"} {
		if reply, err := s.charge(id, neverRuns); err != nil || reply.GetChargeId() != "ch_"+id {
			s.t.Errorf("%s was replayed as %v and %v", id, reply, err)
		}
	}
	if result := s.status(chargeKey("encrypted")).GetResult(); result.GetKeyId() != "k1" {
		s.t.Errorf("the encrypted result is %v", result)
	}
	if _, err := s.charge("rejected", neverRuns); sdk.OutcomeOf(err) != sdk.Failed || status.Convert(err).Message() != "card declined" {
		s.t.Errorf("the rejection was replayed as %v", err)
	}
	for id, want := range map[string]pb.Reason{"erased": pb.Reason_REASON_NO_RESULT, "uncertain": pb.Reason_REASON_UNCERTAIN} {
		if _, err := s.charge(id, neverRuns); sdk.Reason(err) != want {
			s.t.Errorf("%s was answered %v, want %v", id, err, want)
		}
	}
}

// wantResolved settles the uncertain operations of charge and brief, and checks that their feeds go on where they ended.
func (s *session) wantResolved(ids ...string) {
	uncertain := s.list(&pb.ListOperationsRequest{States: []pb.State{pb.State_STATE_UNCERTAIN}})
	uncertain = slices.DeleteFunc(uncertain, func(op *pb.Operation) bool {
		return op.GetKey().GetStep() != chargeStep && op.GetKey().GetStep() != briefStep
	})
	if len(uncertain) != len(ids) {
		s.t.Fatalf("the uncertain operations are %v, want %q", uncertain, ids)
	}
	for i, op := range uncertain {
		key := op.GetKey()
		s.rule(key, pb.VerdictKind_VERDICT_KIND_FAILED)
		feed := must(s.ledger.ListSettlements(s.as("oncall"), &pb.ListSettlementsRequest{Step: key.GetStep()}))(s.t).GetSettlements()
		if len(feed) == 0 || feed[len(feed)-1].GetKey().GetId() != ids[i] || s.status(key).GetOperation().GetState() != pb.State_STATE_FAILED {
			s.t.Errorf("after the verdict on %s, the feed is %v", ids[i], feed)
		}
	}
}
