package web

import (
	"fmt"
	"image"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func TestGraphDrawsEveryStepOnceWithNoBoxOnAnother(t *testing.T) {
	t.Parallel()
	w := &workflow{Name: "w"}
	// A chain with a fork, a circle of parents, and a parent in another workflow.
	for _, row := range []string{"a x y -", "b y z w/a", "c y v w/a", "d z u w/b", "e p q w/f", "f q p w/e", "g x t other/a"} {
		f := strings.Fields(row)
		w.Steps = append(w.Steps, &pb.Agreement{Step: "w/" + f[0], Sender: f[1], Receiver: f[2], Parent: strings.Trim(f[3], "-")})
	}
	w.Steps[1].Owner, w.Steps[1].Passive = pb.Owner_OWNER_RECEIVER, []string{"edge"}
	for _, g := range w.Graphs() {
		var arrows []string
		for _, a := range g.Arrows {
			text := a.Name.Text
			for _, note := range a.Notes {
				text += "; " + note.Text
			}
			arrows = append(arrows, text)
			if atReceiver := a.Tip.X-a.Owner.X < indent; atReceiver != (a.Name.Text == "b") {
				t.Errorf("%s: the owner of %s is marked at the wrong end", g.Class, a.Name.Text)
			}
		}
		want := []string{
			"a; x retries", "b; z retries; passive: edge; parent: a", "d; z retries; parent: b", "c; y retries; parent: a",
			"g; x retries; parent: other/a", "e; p retries; parent: f", "f; q retries; parent: e",
		}
		if !slices.Equal(arrows, want) {
			t.Errorf("%s: the arrows are %q", g.Class, arrows)
		}
		var taken []image.Rectangle
		for _, b := range g.Boxes {
			r := image.Rect(b.X, b.Y, b.X+boxWidth, b.Y+boxHeight)
			if slices.ContainsFunc(taken, r.Overlaps) || !r.In(image.Rect(0, 0, g.Width, g.Height)) {
				t.Errorf("%s: %s lies on another box, or outside", g.Class, b.Name)
			}
			taken = append(taken, r)
		}
	}
}

func TestEachRoundIsDrawnToItsOwnScale(t *testing.T) {
	t.Parallel()
	at := func(ms int64) *timestamppb.Timestamp { return timestamppb.New(time.UnixMilli(ms)) }
	const hour = 3_600_000
	op := &pb.Operation{
		Attempts: []*pb.Attempt{
			{Number: 1, Round: 1, StartedAt: at(0), End: &pb.AttemptEnd{Time: at(2000), Status: "TIMEOUT"}},
			{Number: 2, Round: 1, StartedAt: at(3000), End: &pb.AttemptEnd{Time: at(4000), Status: "UNAVAILABLE"}},
			{Number: 3, Round: 2, StartedAt: at(hour), Claim: &pb.Claim{GrantedAt: at(hour + 10)}},
		},
		Findings: []*pb.Finding{{Kind: pb.FindingKind_FINDING_KIND_PASSIVE_RETRY, FirstAt: at(1000)}},
	}
	var got []string
	for _, chart := range timelines(op, time.UnixMilli(hour+50)) {
		for _, l := range chart.Lanes {
			got = append(got, fmt.Sprintf("%s %s: %.2f+%.2f of %s", l.Name, l.Detail, l.X, l.Width, chart.Ticks[len(chart.Ticks)-1].Text))
		}
	}
	want := []string{
		"Attempt 1 TIMEOUT · 2s: 0.00+0.50 of 4s", "Attempt 2 UNAVAILABLE · 1s: 0.75+0.25 of 4s", "Finding passive_retry: 0.25+0.00 of 4s",
		"Attempt 3 still open · 50ms: 0.00+1.00 of 50ms", "Claim running · 40ms: 0.20+0.80 of 50ms",
	}
	if !slices.Equal(got, want) {
		t.Errorf("the lanes are %q", got)
	}
}
