package explain

import (
	"cmp"
	"maps"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Thread knows what later posts have made of earlier ones. The zero value has no posts.
type Thread struct {
	last    *pb.Post
	inForce map[string]*pb.Post
	replies map[uint64][]reply
}

type reply struct {
	number uint64
	author string
}

// Sequel is what has become of a post, by the numbers of later ones.
type Sequel struct {
	// InForce marks the post of a step's current revision. An older one is ReplacedBy that.
	InForce    bool
	ReplacedBy uint64
	// Corrections are its own author's replies to a person's post, and Answers all other replies.
	Corrections, Answers []uint64
}

// Add takes the thread's next post.
func (t *Thread) Add(p *pb.Post) {
	if t.last == nil {
		t.inForce, t.replies = map[string]*pb.Post{}, map[uint64][]reply{}
	}
	t.last = p
	if p.GetKind() == pb.PostKind_POST_KIND_REVISION {
		t.inForce[p.GetStep()] = p
	} else if to := p.GetReplyTo(); to > 0 {
		t.replies[to] = append(t.replies[to], reply{p.GetNumber(), p.GetAuthor()})
	}
}

// Last is the latest post, or nil.
func (t *Thread) Last() *pb.Post { return t.last }

// InForce returns the post of each step's current revision, by step.
func (t *Thread) InForce() []*pb.Post {
	return slices.SortedFunc(maps.Values(t.inForce), func(a, b *pb.Post) int { return cmp.Compare(a.GetStep(), b.GetStep()) })
}

// Sequel says what has become of one of the thread's posts.
func (t *Thread) Sequel(p *pb.Post) (s Sequel) {
	if current := t.inForce[p.GetStep()]; current.GetNumber() > p.GetNumber() {
		s.ReplacedBy = current.GetNumber()
	} else {
		s.InForce = current != nil
	}
	for _, r := range t.replies[p.GetNumber()] {
		if p.GetKind() == pb.PostKind_POST_KIND_PERSON && r.author == p.GetAuthor() {
			s.Corrections = append(s.Corrections, r.number)
		} else {
			s.Answers = append(s.Answers, r.number)
		}
	}
	return s
}
