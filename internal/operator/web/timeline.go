package web

import (
	"cmp"
	"fmt"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol/duration"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

const (
	laneHeight = 40
	axisHeight = 24
	// minBar keeps the briefest span visible.
	minBar   = 0.004
	maxTicks = 5
)

// timeline is one round drawn to scale. A cooldown can be a thousand times as
// long as an attempt, so each round has a scale of its own. Across, every
// position is a share of the width, so that text keeps its size on any screen.
type timeline struct {
	Round  uint32
	Start  time.Time
	Lanes  []lane
	Ticks  []tick
	Height int
}

// lane is an attempt or a claim as a bar, or a finding as a point.
type lane struct {
	Y            int
	Name, Detail string
	// Class is the kind of lane, with how it ended.
	Class    string
	Point    bool
	X, Width float64

	from, to time.Time
}

type tick struct {
	X           float64
	Text, Align string
}

func timelines(op *pb.Operation, now time.Time) []timeline {
	var charts []timeline
	for _, attempt := range op.GetAttempts() {
		// An arrival without a permit has no round, and is drawn where it fell.
		if len(charts) == 0 || attempt.GetRound() > charts[len(charts)-1].Round {
			charts = append(charts, timeline{Round: attempt.GetRound(), Start: attempt.GetStartedAt().AsTime()})
		}
		chart := &charts[len(charts)-1]
		chart.Lanes = append(chart.Lanes, attemptLane(attempt, now))
		if claim := attempt.GetClaim(); claim != nil {
			chart.Lanes = append(chart.Lanes, claimLane(claim, now))
		}
	}
	for i := range charts {
		charts[i].scale(op.GetFindings())
	}
	return charts
}

func attemptLane(attempt *pb.Attempt, now time.Time) lane {
	l := lane{Name: fmt.Sprintf("Attempt %d", attempt.GetNumber()), Class: "attempt", Detail: "still open", from: attempt.GetStartedAt().AsTime(), to: now}
	if end := attempt.GetEnd(); end != nil {
		l.to, l.Detail = end.GetTime().AsTime(), cmp.Or(end.GetStatus(), "ended")
		if end.GetWitness() == pb.Witness_WITNESS_NOBODY {
			l.Detail = "no word from its sender"
		}
	}
	return l
}

func claimLane(claim *pb.Claim, now time.Time) lane {
	l := lane{Name: "Claim", Class: "processing", Detail: "running", from: claim.GetGrantedAt().AsTime(), to: now}
	switch reports := claim.GetReports(); {
	case claim.GetLapsed():
		l.to, l.Class, l.Detail = claim.GetLeaseUntil().AsTime(), "uncertain", "lease lapsed"
		if len(reports) > 0 {
			l.Detail += ", reported late"
		}
	case len(reports) > 0:
		outcome := reports[0].GetOutcome()
		l.to, l.Class, l.Detail = reports[0].GetTime().AsTime(), enum.Word(outcome), "reported "+enum.Name(outcome)
	}
	return l
}

// scale fits the axis to the lanes, adds the findings that fall on it, and places them all.
func (t *timeline) scale(findings []*pb.Finding) {
	var length time.Duration
	for _, l := range t.Lanes {
		length = max(length, l.to.Sub(t.Start))
	}
	step := tickStep(length)
	steps := max(int((length+step-1)/step), 1)
	share := func(at time.Time) float64 { return float64(at.Sub(t.Start)) / float64(step) / float64(steps) }
	for _, f := range findings {
		if at := f.GetFirstAt().AsTime(); share(at) >= 0 && share(at) <= 1 {
			t.Lanes = append(t.Lanes, lane{Name: "Finding", Detail: enum.Word(f.GetKind()), Class: "breached", Point: true, from: at, to: at})
		}
	}
	for i := range t.Lanes {
		l := &t.Lanes[i]
		l.Y, l.Width = axisHeight+i*laneHeight, max(share(l.to)-share(l.from), minBar)
		l.X = max(min(share(l.from), 1-l.Width), 0)
		if !l.Point {
			l.Detail += " · " + explain.Span(l.to.Sub(l.from))
		}
	}
	t.Ticks = []tick{{Text: "0", Align: "start"}}
	for n := 1; n <= steps; n++ {
		t.Ticks = append(t.Ticks, tick{float64(n) / float64(steps), duration.Format(time.Duration(n) * step), "middle"})
	}
	t.Ticks[steps].Align = "end"
	t.Height = axisHeight + len(t.Lanes)*laneHeight + 4
}

// tickStep is the smallest round duration of which maxTicks cover length.
func tickStep(length time.Duration) time.Duration {
	for _, unit := range []struct {
		size      time.Duration
		multiples []int
	}{
		{time.Millisecond, []int{1, 2, 5, 10, 20, 50, 100, 200, 500}},
		{time.Second, []int{1, 2, 5, 10, 15, 30}},
		{time.Minute, []int{1, 2, 5, 10, 15, 30}},
		{time.Hour, []int{1, 2, 3, 6, 12}},
	} {
		for _, n := range unit.multiples {
			if step := time.Duration(n) * unit.size; length <= maxTicks*step {
				return step
			}
		}
	}
	return (length / maxTicks).Truncate(duration.Day) + duration.Day
}
