package registry_test

import (
	"strings"
	"testing"

	"github.com/retryledger/retryledger/registry"
)

func TestRetryRatioIsAPercentageOnAStepWithPermits(t *testing.T) {
	for fields, want := range map[string]string{
		"sender: a, retry_ratio: 20%":     "retry_ratio: 20%",
		"sender: a, retry_ratio: 2.50 %":  "retry_ratio: 2.5%",
		"sender: a, retry_ratio: 0%":      "retry_ratio: 0%",
		"sender: a, retry_ratio: 20":      "such as 20%",
		"sender: a, retry_ratio: 0.2":     "such as 20%",
		"sender: a, retry_ratio: -5%":     "such as 20%",
		"sender: a, retry_ratio: 1001%":   "from 0% to 1000%",
		`sender: "*", retry_ratio: "20%"`: `cannot go with sender "*"`,
	} {
		steps, err := registry.Parse("shop.yaml", []byte("workflow: shop\nsteps:\n  pay: {receiver: b, http: POST /pay, "+fields+"}"))
		got := string(registry.Format(steps...))
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, want) || (err == nil) != strings.HasPrefix(want, "retry_ratio: ") {
			t.Errorf("%s: got %q, want %q", fields, got, want)
		}
	}
}
