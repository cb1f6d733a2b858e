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

var placeNames = [places]string{"gRPC client", "Istio gateway", "Istio sidecar"}

// resend is one setting that makes several sends of one.
type resend struct {
	place place
	sends uint64
	// Finding's message ends with the cause; the step and the sums are not filled in.
	Finding
}

func checkLayers(s *step, layers []layer) []Finding {
	var resends []resend
	var most [places]uint64
	for _, l := range layers {
		for _, r := range l.resends(s) {
			resends = append(resends, r)
			most[r.place] = max(most[r.place], r.sends)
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
	for at, sends := range most {
		if sends > 0 {
			factors = append(factors, fmt.Sprintf("%d (%s)", sends, placeNames[at]))
			worst = product(worst, sends)
		}
	}

	findings := make([]Finding, len(resends))
	for i, r := range resends {
		f := r.Finding
		f.Step, f.Multiplication, f.WorstCase = s.GetStep(), r.sends, worst
		f.Message += fmt.Sprintf(", though only %s may retry; at worst %s = %d sends %s", owner, strings.Join(factors, " x "), worst, per)
		findings[i] = f
	}
	return findings
}

func product(a, b uint64) uint64 {
	if high, low := bits.Mul64(a, b); high == 0 {
		return low
	}
	return math.MaxUint64
}
