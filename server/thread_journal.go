package server

import (
	"context"
	"fmt"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/registry"
)

// threadChunk is how many posts are read at a time: about a megabyte of long ones.
const threadChunk = 128

// threadJournal names the journal whose positions are the numbers of a thread's posts.
func threadJournal(workflow string) string { return "thread/" + workflow }

func (s *Server) readThread(ctx context.Context, workflow string, after uint64, limit int) ([]store.Entry, error) {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	return s.store.Read(ctx, threadJournal(workflow), after, limit)
}

// lastPost is a thread's latest post, or nil if it has none.
func (s *Server) lastPost(ctx context.Context, workflow string) (*pb.Post, error) {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	entry, err := s.store.Last(ctx, threadJournal(workflow))
	if err != nil || entry.Position == 0 {
		return nil, err
	}
	return decodePost(entry)
}

func decodePost(entry store.Entry) (*pb.Post, error) {
	post := &pb.Post{}
	if proto.Unmarshal(entry.Data, post) != nil || post.GetNumber() != entry.Position {
		return nil, fmt.Errorf("%w: post %d of %s", errDamaged, entry.Position, entry.Journal)
	}
	return post, nil
}

func postEntry(post *pb.Post) (store.Entry, error) {
	data, err := proto.Marshal(post)
	return store.Entry{Journal: threadJournal(post.GetWorkflow()), Position: post.GetNumber(), Data: data}, err
}

// appendAnnounced appends a registration's entries together with the post of
// each new revision, so that neither can exist without the other.
func (s *Server) appendAnnounced(ctx context.Context, entries []store.Entry, registrations []*pb.Registration) error {
	heads := map[string]*pb.Post{}
	for _, r := range registrations {
		if !r.GetChanged() {
			continue
		}
		workflow := registry.Workflow(r.GetAgreement().GetStep())
		if heads[workflow] == nil {
			head, err := s.lastPost(ctx, workflow)
			if err != nil {
				return err
			}
			heads[workflow] = head
		}
		heads[workflow] = registry.RevisionPost(heads[workflow], r.GetPrevious(), r.GetAgreement())
		entry, err := postEntry(heads[workflow])
		if err != nil {
			return err
		}
		entries = append(entries, entry)
	}
	return s.store.Append(ctx, entries)
}
