package change

import (
	"testing"

	"github.com/retryledger/retryledger/internal/protocol"
)

func TestPatternsOverlapInEverySpellingThatIsGuarded(t *testing.T) {
	for _, c := range []struct {
		x, y              string
		overlap, narrower bool
	}{
		{"POST /a", "POST /a", true, false},
		{"POST /a", "POST /b", false, false},
		{"POST /a", "PUT /a", false, false},
		{"POST /a", "POST /A", true, false},
		{"POST /a", "POST /a/{$}", true, false},
		{"POST /a.json", "POST /a", true, false},
		{"POST /a.d/x", "POST /a/x", false, false},
		{"POST /a/b", "POST /a", false, false},
		{"POST /a/b", "POST /a/{id}", true, true},
		{"POST /a/{name}", "POST /a/{id}", true, false},
		{"POST /a/{id}/c", "POST /a/", true, true},
		{"POST /a/b/", "POST /a/{rest...}", true, true},
		{"POST /b/c", "POST /a/", false, false},
		{"POST x.example/a", "POST /a", true, true},
		{"POST x.example/a", "POST y.example/a", false, false},
		{"HEAD /a", "GET /a", true, false},
	} {
		x, y := protocol.Binding{HTTP: c.x}, protocol.Binding{HTTP: c.y}
		if overlap(x, y) != c.overlap || overlap(y, x) != c.overlap {
			t.Errorf("%s and %s: want overlap %v", c.x, c.y, c.overlap)
		}
		if c.overlap && (narrower(x, y) != c.narrower || narrower(y, x)) {
			t.Errorf("%s is narrower than %s: want %v, and never the reverse", c.x, c.y, c.narrower)
		}
	}
}
