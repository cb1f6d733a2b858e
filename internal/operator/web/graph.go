package web

import (
	"fmt"
	"slices"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/registry"
)

// Sizes in pixels. Only the browser knows how wide a text is, so it cuts those that do not fit.
const (
	margin     = 12
	gap        = 20
	boxWidth   = 148
	boxHeight  = 40
	lineHeight = 17
	labelWidth = 216
	indent     = 48
	// maxWide is the widest drawing that a desktop shows at a legible scale.
	maxWide = 1400
)

// graph is a workflow drawn as a forest: services are boxes, steps are arrows,
// and a step starts from the receiver of its parent.
type graph struct {
	// Class says on which screens it is shown.
	Class         string
	Width, Height int
	Boxes         []box
	Arrows        []arrow
}

type point struct{ X, Y int }

type label struct {
	point
	Text string
}

// Top is where the label's line begins, as Y is its baseline.
func (l label) Top() int { return l.Y - lineHeight + 4 }

type box struct {
	point
	Name     string
	External bool
}

type arrow struct {
	Path    string
	Retired bool
	// Tip is where it ends, Owner marks the end that retries, and Hops are the passive parties.
	Tip, Owner point
	Hops       []point
	Name       label
	Notes      []label
}

// branch is a service, with the step that leads to it and those that it starts.
type branch struct {
	service  string
	step     *pb.Agreement
	branches []*branch
}

func forest(steps []*pb.Agreement) []*branch {
	var (
		roots  []*branch
		placed = map[string]bool{}
		grow   func(*pb.Agreement) *branch
	)
	grow = func(a *pb.Agreement) *branch {
		placed[a.GetStep()] = true
		b := &branch{service: a.GetReceiver(), step: a}
		for _, child := range steps {
			if calledBy(child, a) && !placed[child.GetStep()] {
				b.branches = append(b.branches, grow(child))
			}
		}
		return b
	}
	// The second pass takes steps whose parents form a circle.
	for _, all := range []bool{false, true} {
		for _, a := range steps {
			if placed[a.GetStep()] || !all && slices.ContainsFunc(steps, func(parent *pb.Agreement) bool { return calledBy(a, parent) }) {
				continue
			}
			i := slices.IndexFunc(roots, func(b *branch) bool { return b.service == a.GetSender() })
			if i < 0 {
				i, roots = len(roots), append(roots, &branch{service: a.GetSender()})
			}
			roots[i].branches = append(roots[i].branches, grow(a))
		}
	}
	return roots
}

func calledBy(child, parent *pb.Agreement) bool {
	return child.GetParent() == parent.GetStep() && child.GetSender() == parent.GetReceiver()
}

// Graphs draws the workflow across the page and down it, for the style sheet to choose from.
func (w *workflow) Graphs() []*graph {
	wide, narrow := &graph{Class: "wide"}, &graph{Class: "narrow", Height: margin}
	for _, root := range forest(w.Steps) {
		wide.across(root, point{margin, wide.Height + gap})
		narrow.down(root, point{margin, narrow.Height})
		narrow.Height += margin
	}
	if wide.Width > maxWide {
		narrow.Class = "only"
		return []*graph{narrow}
	}
	return []*graph{wide, narrow}
}

func (g *graph) across(b *branch, at point) {
	g.box(b, at)
	start, y := point{at.X + boxWidth, at.Y + boxHeight/2}, at.Y
	for _, next := range b.branches {
		text := point{start.X + indent, y + boxHeight/2}
		tip := point{text.X + labelWidth, text.Y}
		a := newArrow(next.step, point{text.X, text.Y - 10}, point{text.X, text.Y + 21})
		a.Path = fmt.Sprintf("M%d %dh16V%dH%d", start.X, start.Y, tip.Y, tip.X-2)
		a.mark(next.step, point{start.X + 32, tip.Y}, point{tip.X - 22, tip.Y}, tip)
		g.Arrows = append(g.Arrows, a)
		g.Height = max(g.Height, text.Y+len(a.Notes)*lineHeight+margin)
		g.across(next, point{tip.X, y})
		y = g.Height + gap
	}
}

func (g *graph) down(b *branch, at point) {
	g.box(b, at)
	trunk := at.X + 16
	for _, next := range b.branches {
		text := point{at.X + indent, g.Height + lineHeight}
		a := newArrow(next.step, text, point{text.X, text.Y + lineHeight})
		tip := point{text.X + indent, text.Y + len(a.Notes)*lineHeight + margin + boxHeight/2}
		a.Path = fmt.Sprintf("M%d %dV%dH%d", trunk, at.Y+boxHeight, tip.Y, tip.X-2)
		a.mark(next.step, point{trunk, tip.Y}, point{tip.X - 22, tip.Y}, tip)
		g.Arrows = append(g.Arrows, a)
		g.Width = max(g.Width, text.X+labelWidth)
		g.down(next, point{tip.X, tip.Y - boxHeight/2})
	}
}

func (g *graph) box(b *branch, at point) {
	g.Boxes = append(g.Boxes, box{at, serviceName(b.service), b.step.GetExternal() || b.service == registry.Anyone})
	g.Width, g.Height = max(g.Width, at.X+boxWidth+margin), max(g.Height, at.Y+boxHeight+margin)
}

// newArrow sets a step's name at one point, and its notes from another downwards.
func newArrow(step *pb.Agreement, name, notes point) arrow {
	a := arrow{Retired: step.GetRetired(), Name: label{name, stepName(step.GetStep())}}
	note := func(applies bool, text string) {
		if applies {
			a.Notes = append(a.Notes, label{point{notes.X, notes.Y + len(a.Notes)*lineHeight}, text})
		}
	}
	note(true, explain.Owner(step)+" retries")
	note(len(step.GetPassive()) > 0, "passive: "+strings.Join(step.GetPassive(), ", "))
	note(step.GetParent() != "", "parent: "+strings.TrimPrefix(step.GetParent(), registry.Workflow(step.GetStep())+"/"))
	note(protocol.Observed(step), "only observed")
	note(step.GetRetired(), "retired")
	note(step.GetPaused(), "paused")
	return a
}

// mark puts the owner at one end of a level stretch, and as many hops as fit along the rest.
func (a *arrow) mark(step *pb.Agreement, sender, receiver, tip point) {
	const spacing = 17
	a.Tip, a.Owner = tip, sender
	hop := receiver
	if protocol.ReceiverOwns(step) {
		a.Owner, hop.X = receiver, receiver.X-spacing-4
	}
	for range min(len(step.GetPassive()), (hop.X-sender.X)/spacing) {
		a.Hops = append(a.Hops, hop)
		hop.X -= spacing
	}
}
