package ledger

import (
	"cmp"
	"slices"
)

// footprint is what an audit keeps of an operation: when it began and until when it was unanswered, in microseconds.
type footprint struct{ began, until int64 }

// footprints maps a request's hash to its operation that was unanswered the longest.
// It is many short sorted lists, as a map of a million would take twice the memory.
type footprints [4096][]hashedFootprint

type hashedFootprint struct {
	hash uint64
	footprint
}

func (t *footprints) find(hash uint64) (list *[]hashedFootprint, i int, found bool) {
	list = &t[hash%uint64(len(t))]
	i, found = slices.BinarySearchFunc(*list, hash, func(e hashedFootprint, hash uint64) int { return cmp.Compare(e.hash, hash) })
	return list, i, found
}

// get returns the zero footprint if there is none.
func (t *footprints) get(hash uint64) footprint {
	if list, i, found := t.find(hash); found {
		return (*list)[i].footprint
	}
	return footprint{}
}

// put makes room first from those that were answered by now.
func (t *footprints) put(hash uint64, next footprint, now int64) {
	if list, _, _ := t.find(hash); len(*list) == cap(*list) {
		*list = slices.DeleteFunc(*list, func(e hashedFootprint) bool { return e.until <= now })
	}
	switch list, i, found := t.find(hash); {
	case !found:
		*list = slices.Insert(*list, i, hashedFootprint{hash, next})
	case next.until > (*list)[i].until:
		(*list)[i].footprint = next
	}
}
