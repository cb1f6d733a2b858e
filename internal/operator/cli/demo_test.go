package cli

import (
	"strings"
	"testing"
)

// The demo itself needs the real binary, so its tests are in integration.
func TestDemoRefusesAWrongCallBeforeItStarts(t *testing.T) {
	t.Parallel()
	for line, want := range map[string]string{
		"demo --http 127.0.0.1:0":    "need --serve",
		"demo --serve --listen 7411": "--listen must be HOST:PORT",
		"demo --serve --http pages":  "--http must be HOST:PORT",
		"demo twice":                 `unexpected argument "twice"`,
	} {
		var stdout, stderr strings.Builder
		status := Run(t.Context(), strings.Fields(line), nil, &stdout, &stderr)
		if status != exitWrongCall || !strings.Contains(stderr.String(), want) || stdout.Len() > 0 {
			t.Errorf("%s: status %d, output %q and %q; want a wrong call with %q", line, status, &stdout, &stderr, want)
		}
	}
}
