package telemetry

import (
	"testing"
)

func TestStatusLabelsAreAClosedSet(t *testing.T) {
	t.Parallel()
	for status, want := range map[string]string{
		"OK": "OK", "CANCELLED": "CANCELLED", "TIMEOUT": "TIMEOUT", "DISCONNECTED": "DISCONNECTED", "503": "503", "": "none",
		"ok": "other", "600": "other", "099": "other", "+200": "other", "0200": "other",
	} {
		if got := statusLabel(status); got != want {
			t.Errorf("%q: got %q, want %q", status, got, want)
		}
	}
}
