package ledger

import (
	"cmp"
	"slices"
)

// trace is what an audit keeps of an operation: when it began and until when it was unanswered, in microseconds.
type trace struct{ began, until int64 }

// traces maps a request's hash to its operation that was unanswered the longest.
// It is many short sorted lists, as a map of a million would take twice the memory.
type traces [4096][]hashedTrace

type hashedTrace struct {
	hash uint64
	trace
}

func (t *traces) find(hash uint64) (list *[]hashedTrace, i int, found bool) {
	list = &t[hash%uint64(len(t))]
	i, found = slices.BinarySearchFunc(*list, hash, func(e hashedTrace, hash uint64) int { return cmp.Compare(e.hash, hash) })
	return list, i, found
}

// get returns the zero trace if there is none.
func (t *traces) get(hash uint64) trace {
	if list, i, found := t.find(hash); found {
		return (*list)[i].trace
	}
	return trace{}
}

// put makes room first from those that were answered by now.
func (t *traces) put(hash uint64, next trace, now int64) {
	if list, _, _ := t.find(hash); len(*list) == cap(*list) {
		*list = slices.DeleteFunc(*list, func(e hashedTrace) bool { return e.until <= now })
	}
	switch list, i, found := t.find(hash); {
	case !found:
		*list = slices.Insert(*list, i, hashedTrace{hash, next})
	case next.until > (*list)[i].until:
		(*list)[i].trace = next
	}
}
