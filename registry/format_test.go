package registry_test

import (
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
)

func TestFormatKeepsTheOrderOfInterleavedWorkflows(t *testing.T) {
	steps := parse(t, readFile(t, "travel.yaml"))
	steps[1], steps[3] = steps[3], steps[1]
	wantEqual(t, parse(t, string(registry.Format(steps...))), steps)
}

func TestDiffSpeaksTheFilesLanguage(t *testing.T) {
	previous := parse(t, stepFile(grpcStep+"passive: [mesh]"))[0]
	next := parse(t, stepFile(grpcStep+"external: true; backoff: {max: 90s}; keep_log: forever; retry_on: []"))[0]
	next.Revision, next.Author, next.Retired = 2, "ops", true
	wantEqual(t, registry.Diff(previous, next), []registry.Change{
		{Field: "external", From: "false", To: "true"},
		{Field: "passive", From: "[mesh]"},
		{Field: "retry_on", From: "[UNAVAILABLE, DEADLINE_EXCEEDED, RESOURCE_EXHAUSTED, ABORTED]", To: "[]"},
		{Field: "backoff.max", From: "1s", To: "1m30s"},
		{Field: "keep_log", From: "35d", To: "forever"},
		{Field: "retired", From: "false", To: "true"},
	})
	wantEqual(t, registry.Diff(next, next), nil)
	wantEqual(t, registry.Diff(nil, previous)[:4], []registry.Change{
		{Field: "sender", To: "orders"},
		{Field: "receiver", To: "payments"},
		{Field: "grpc", To: "/shop.Payments/Pay"},
		{Field: "passive", To: "[mesh]"},
	})
}

// A field added to the API and forgotten in the table would change unseen.
func TestDiffSeesEveryRuleInTheAPI(t *testing.T) {
	steps := parse(t, readFile(t, "travel.yaml"))
	all := (&pb.Agreement{}).ProtoReflect().Descriptor().Fields()
	for i := range all.Len() {
		field := all.Get(i)
		if slices.Contains([]protoreflect.Name{"step", "revision", "author", "created_at", "retired", "unguarded", "paused"}, field.Name()) {
			continue
		}
		seen := slices.ContainsFunc(steps, func(a *pb.Agreement) bool {
			without := proto.CloneOf(a)
			without.ProtoReflect().Clear(field)
			return len(registry.Diff(a, without)) > 0
		})
		if !seen {
			t.Errorf("Diff does not see %s", field.Name())
		}
	}
}
