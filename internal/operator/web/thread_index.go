package web

import (
	"bytes"
	"context"
	"net/http"
	"sync"

	"github.com/retryledger/retryledger/internal/operator/explain"
)

// indexChunk is how many posts are in memory while a thread is indexed.
const indexChunk = 500

// threadIndexes remember each thread, so that a visit reads only the posts that are new. Anybody may visit.
type threadIndexes struct {
	mu         sync.Mutex
	byWorkflow map[string]*explain.Thread
}

// withThread calls use with all of a thread, which must exist.
func (s *site) withThread(ctx context.Context, workflow string, use func(*explain.Thread)) error {
	s.threads.mu.Lock()
	defer s.threads.mu.Unlock()
	for {
		t := s.threads.byWorkflow[workflow]
		if t == nil {
			t = &explain.Thread{}
			s.threads.byWorkflow[workflow] = t
		}
		// The last known post is read again, as a restore may have replaced it.
		last := t.Last()
		posts, head, err := s.posts(ctx, workflow, max(last.GetNumber(), 1)-1, indexChunk)
		if err != nil && (last == nil || problemOf(err).Status != http.StatusBadRequest) {
			return err
		}
		if last != nil {
			if len(posts) == 0 || !bytes.Equal(posts[0].GetHash(), last.GetHash()) {
				delete(s.threads.byWorkflow, workflow)
				continue
			}
			posts = posts[1:]
		}
		for _, p := range posts {
			t.Add(p)
		}
		if len(posts) == 0 || t.Last().GetNumber() >= head.GetNumber() {
			use(t)
			return nil
		}
	}
}
