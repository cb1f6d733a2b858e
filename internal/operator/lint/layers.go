package lint

import (
	"fmt"
	"math"
	"math/bits"
	"strings"

	"github.com/retryledger/retryledger/internal/protocol"
)

// layer is the configuration of something on a call's path.
type layer interface {
	// resends lists its settings that could send a call of the step again.
	resends(*step) []resend
}

// place is where on the path a layer sits. Layers in one place are
// alternatives, and layers in different places multiply.
type place int

const (
	client place = iota
	gateway
	sidecar
	places
)

// uncounted stands for a number of sends that has no limit, or none that lint knows.
const uncounted = 0

// resend is one setting that makes several sends of one.
type resend struct {
	place place
	// by names the layer in the sums.
	by string
	// sends is what this setting makes of one, and together what its route does,
	// which is more if the route both retries and mirrors.
	sends, together uint64
	// Finding's message ends with the cause; the step and the sums are not filled in.
	Finding
}

func checkLayers(s *step, layers []layer) []Finding {
	var resends []resend
	var most [places]resend
	var more string
	for _, l := range layers {
		for _, r := range l.resends(s) {
			resends = append(resends, r)
			if r.together > most[r.place].together {
				most[r.place] = r
			}
			if r.sends == uncounted {
				more = ", and more by a setting with no known count"
			}
		}
	}

	worst, per := uint64(1), "for each call"
	if !s.open() && !protocol.ReceiverOwns(s.Agreement) {
		worst, per = uint64(s.GetMaxAttempts()), "in a round"
	}
	owner, first := protocol.Owner(s.Agreement), s.GetSender()
	if s.open() {
		owner, first = "the caller", "caller"
	}
	factors := []string{fmt.Sprintf("%d (%s)", worst, first)}
	for _, r := range most {
		if r.together > 0 {
			factors = append(factors, fmt.Sprintf("%d (%s)", r.together, r.by))
			worst = saturatingMul(worst, r.together)
		}
	}

	findings := make([]Finding, len(resends))
	for i, r := range resends {
		f := r.Finding
		f.Step = s.GetStep()
		f.Message += fmt.Sprintf(", though only %s may retry", owner)
		if r.sends != uncounted {
			f.Multiplication, f.WorstCase = r.sends, worst
			f.Message += fmt.Sprintf("; at worst %s = %d sends %s%s", strings.Join(factors, " x "), worst, per, more)
		}
		findings[i] = f
	}
	return findings
}

func saturatingMul(a, b uint64) uint64 {
	if high, low := bits.Mul64(a, b); high == 0 {
		return low
	}
	return math.MaxUint64
}
