package server

import (
	"regexp"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func TestQueueCountsByStepWhatWaitsForAVerdict(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db, searchSteps)
		counts := func(want string) {
			t.Helper()
			_, page := n.fetch("GET", "/operations", "")
			var got []string
			for _, chip := range regexp.MustCompile(`>([^<>]+)<strong>(\d+)</strong></a>`).FindAllStringSubmatch(page, -1) {
				got = append(got, chip[1]+chip[2])
			}
			equal(t, "the counts", strings.Join(got, ", "), want)
		}
		n.ran(keyOf(hook, "first"), doubtful)
		n.ran(scoped("acme", "second"), doubtful)
		n.ran(keyOf(hook, "running"), 0)
		n.ran(keyOf(watched, "observed"), doubtful)
		n.authorized("lost", doubtful, nil, nil)
		counts("All uncertain 3, shop/authorize 1, shop/hook 2")
		n.rule(keyOf(hook, "first"), pb.VerdictKind_VERDICT_KIND_NOT_APPLIED)
		counts("All uncertain 2, shop/authorize 1, shop/hook 1")
		n.rule(keyOf(authorize, "lost"), pb.VerdictKind_VERDICT_KIND_COMPLETED)
		counts("All uncertain 1, shop/hook 1")
	})
}
