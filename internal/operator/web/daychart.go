package web

import (
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/duration"
)

const (
	// The bars stand on the line at chartBase, and the tallest is chartSpan high.
	chartBase = 190.0
	chartSpan = 150.0
	// The chart has room for minDays at least, and shows the empty start of a period up to maxIdleDays.
	minDays     = 7
	maxIdleDays = 92
)

// dayChart has a bar for each day. Across, positions are shares of the width.
type dayChart struct {
	Bars  []dayBar
	Width float64
	// Most is the height of the tallest bar, in operations.
	Most        uint64
	First, Last time.Time
}

type dayBar struct {
	*pb.AuditDay
	X, Middle float64
	Parts     []barPart
	// Top is where the bar ends. Its marks go above, as a few in a million have no height.
	Top float64
}

type barPart struct {
	Class     string
	Y, Height float64
}

// newDayChart returns nil for a report with no operations.
func newDayChart(report *pb.AuditReport) *dayChart {
	days := report.GetDays()
	if len(days) == 0 {
		return nil
	}
	c := &dayChart{First: report.GetFrom().AsTime().Truncate(duration.Day), Last: report.GetTo().AsTime().Add(-1).Truncate(duration.Day)}
	if first := days[0].GetStart().AsTime(); first.Sub(c.First) > maxIdleDays*duration.Day {
		c.First = first
	}
	slots := float64(c.Last.Sub(c.First)/duration.Day + 1)
	c.Width = 0.72 / max(slots, minDays)
	for _, day := range days {
		c.Most = max(c.Most, day.GetCounts().GetOperations())
	}
	for _, day := range days {
		middle := (float64(day.GetStart().AsTime().Sub(c.First)/duration.Day) + 0.5) / slots
		bar, counts := dayBar{AuditDay: day, X: middle - c.Width/2, Middle: middle, Top: chartBase}, day.GetCounts()
		stack := func(class string, operations uint64) {
			if operations > 0 {
				height := chartSpan * float64(operations) / float64(c.Most)
				bar.Top -= height
				bar.Parts = append(bar.Parts, barPart{class, bar.Top, height})
			}
		}
		stack("plain", counts.GetOperations()-counts.GetRecovered()-counts.GetUnresolved())
		stack("recovered", counts.GetRecovered())
		stack("uncertain", counts.GetUnresolved())
		c.Bars = append(c.Bars, bar)
	}
	return c
}
