package statement

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/store"
)

// Path is a way into the operations table.
type Path struct {
	// Index is the end of the index's name, after "retryledger_operations_".
	Index string
	// Where selects from that index.
	Where string
	// Ordered says that the index yields those rows in the order of a listing.
	Ordered bool
}

// TermIndex is the Index of the paths that search by term.
const TermIndex = "by_term"

// Dialect is what differs between the engines' listings.
type Dialect struct {
	// From returns the FROM item that reads the operations along a path.
	From func(Path) string
	// HasTerm is the condition that a row has a term, with %s for its argument.
	HasTerm string
	// HasAnyTerm is the same for a list of terms.
	HasAnyTerm string
	// Unindexed is the condition of the index of that name.
	Unindexed string
	// Term, Terms, Time and Key convert arguments for the driver.
	Term  func(int64) any
	Terms func([]int64) any
	Time  func(time.Time) any
	Key   func(store.Key) any
}

// List returns the SQL of a query, which selects RowColumns, and its arguments.
func (d Dialect) List(q store.Query) (string, []any) {
	l := listing{Dialect: d, query: q}
	filter := l.filter()
	tail := " ORDER BY " + l.order() + ", key"
	if len(q.AnyTerm) > 0 {
		tail = ""
	} else if q.Descending {
		tail = " ORDER BY " + l.order() + " DESC, key DESC"
	}
	tail += " LIMIT " + l.bind(Limit(q.Limit))

	var selects []string
	for _, path := range l.paths() {
		where := strings.Join(append([]string{path.Where}, filter...), " AND ")
		selects = append(selects, "SELECT "+RowColumns+" FROM "+d.From(path)+" WHERE "+where+tail)
	}
	if len(selects) == 1 {
		return selects[0], l.args
	}
	// One statement sees one snapshot, so a row that changes state is listed once.
	for i := range selects {
		selects[i] = fmt.Sprintf("SELECT * FROM (%s) AS part%d", selects[i], i)
	}
	return strings.Join(selects, " UNION ALL ") + tail, l.args
}

type listing struct {
	Dialect
	query store.Query
	args  []any
}

func (l *listing) bind(arg any) string {
	l.args = append(l.args, arg)
	return "$" + strconv.Itoa(len(l.args))
}

// order is the column that orders the listing.
func (l *listing) order() string {
	if len(l.query.Urgencies) > 0 {
		return "inspect_at"
	}
	return "created_at"
}

// paths picks the indexes that hold the fewest rows beside the wanted ones.
// No row is on two of the paths.
func (l *listing) paths() []Path {
	q := l.query
	byState := statePaths(q.States)
	// One scope has fewer rows than a whole system has rejections.
	preferScope := byState == nil || slices.Contains(q.States, int32(pb.State_STATE_FAILED))
	switch {
	case q.Term != nil:
		return []Path{{Index: TermIndex, Where: fmt.Sprintf(l.HasTerm, l.bind(l.Term(*q.Term)))}}
	case len(q.AnyTerm) > 0:
		return []Path{{Index: TermIndex, Where: fmt.Sprintf(l.HasAnyTerm, l.bind(l.Terms(q.AnyTerm))), Ordered: true}}
	case q.Unindexed:
		return []Path{{Index: "unindexed", Where: l.Unindexed, Ordered: true}}
	case len(q.Urgencies) > 0:
		var paths []Path
		for _, urgency := range q.Urgencies {
			paths = append(paths, Path{Index: "by_turn", Where: fmt.Sprintf("inspect_at IS NOT NULL AND urgency = %d", urgency), Ordered: true})
		}
		return paths
	case !q.InspectBy.IsZero():
		return []Path{{Index: "by_inspection", Where: "inspect_at IS NOT NULL", Ordered: q.Step != ""}}
	case q.Findings != 0:
		return []Path{{Index: "by_finding", Where: "findings <> 0", Ordered: true}}
	case q.Scope != nil && *q.Scope != 0 && preferScope:
		return []Path{{Index: "by_scope", Where: "scope <> 0", Ordered: true}}
	case byState != nil:
		return byState
	default:
		return []Path{{Index: "by_time", Where: "true", Ordered: true}}
	}
}

// statePaths covers the states, or returns nil if one of them has no index.
func statePaths(states []int32) []Path {
	var paths []Path
	for _, state := range states {
		var path Path
		switch {
		case InFlight(state):
			path = Path{Index: "by_due", Where: "in_flight = true"}
		case Rare(state):
			path = Path{Index: "by_state", Where: fmt.Sprintf("rare_state = %d", state), Ordered: true}
		default:
			return nil
		}
		if !slices.Contains(paths, path) {
			paths = append(paths, path)
		}
	}
	return paths
}

// filter is every condition of the query but its terms and Unindexed, which are always the path.
func (l *listing) filter() []string {
	q := l.query
	var where []string
	if q.Step != "" {
		where = append(where, "step = "+l.bind([]byte(q.Step)))
	}
	if q.Scope != nil {
		where = append(where, "scope = "+l.bind(*q.Scope))
	}
	if q.Scoped {
		where = append(where, "scope <> 0")
	}
	if len(q.States) > 0 {
		var states []string
		for _, state := range slices.Compact(slices.Sorted(slices.Values(q.States))) {
			states = append(states, strconv.Itoa(int(state)))
		}
		where = append(where, "state IN ("+strings.Join(states, ", ")+")")
	}
	if q.Findings != 0 {
		where = append(where, "(findings & "+l.bind(q.Findings)+") <> 0")
	}
	if q.Attended {
		where = append(where, attended)
	}
	return append(where, l.bounds()...)
}

// bounds limits the times. The cursor replaces the bound that it has
// passed, or an engine might begin every page at that bound.
func (l *listing) bounds() []string {
	q := l.query
	lower, upper := &q.From, &q.Before
	if len(q.Urgencies) > 0 {
		lower, upper = &q.InspectFrom, &q.InspectBy
	}
	var where []string
	if q.After != nil {
		at, beyond := q.After.Time, ">"
		switch {
		case q.Descending:
			beyond = "<"
			if at.Before(upper.Truncate(time.Microsecond)) {
				*upper = time.Time{}
			}
		case !at.Before(*lower):
			*lower = time.Time{}
		}
		where = append(where, fmt.Sprintf("(%s, key) %s (%s, %s)", l.order(), beyond, l.bind(l.Time(at)), l.bind(l.Key(q.After.Key))))
	}
	bound := func(comparison string, t time.Time) {
		if !t.IsZero() {
			where = append(where, comparison+l.bind(l.Time(t)))
		}
	}
	bound("created_at >= ", q.From)
	bound("created_at < ", q.Before)
	bound("inspect_at >= ", q.InspectFrom)
	bound("inspect_at <= ", q.InspectBy)
	return where
}
