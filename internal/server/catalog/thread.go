package catalog

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/registry"
)

// threadChunk is how many posts are read at a time: about a megabyte of long ones.
const threadChunk = 128

// threadJournal names the journal whose positions are the numbers of a thread's posts.
func threadJournal(workflow string) string { return "thread/" + workflow }

// Walk calls visit with up to limit posts after a number, as they are stored, until it returns false.
func (c *Catalog) Walk(ctx context.Context, workflow string, after uint64, limit int, visit func(store.Entry) bool) error {
	for ; limit > 0; limit -= threadChunk {
		ctx, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
		entries, err := c.db.Read(ctx, threadJournal(workflow), after, min(limit, threadChunk))
		cancel()
		for _, entry := range entries {
			if after = entry.Position; !visit(entry) {
				return nil
			}
		}
		if err != nil || len(entries) < threadChunk {
			return err
		}
	}
	return nil
}

// lastPost is a thread's latest post, or nil if it has none.
func (c *Catalog) lastPost(ctx context.Context, workflow string) (*pb.Post, error) {
	ctx, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
	defer cancel()
	entry, err := c.db.Last(ctx, threadJournal(workflow))
	if err != nil || entry.Position == 0 {
		return nil, err
	}
	return DecodePost(entry)
}

// DecodePost reads an entry of a thread.
func DecodePost(entry store.Entry) (*pb.Post, error) {
	post := &pb.Post{}
	if proto.Unmarshal(entry.Data, post) != nil || post.GetNumber() != entry.Position {
		return nil, fmt.Errorf("%w: post %d of %s", fault.ErrDamaged, entry.Position, entry.Journal)
	}
	return post, nil
}

func postEntry(post *pb.Post) (store.Entry, error) {
	data, err := proto.Marshal(post)
	return store.Entry{Journal: threadJournal(post.GetWorkflow()), Position: post.GetNumber(), Data: data}, err
}

// Head is the latest post of a thread, which must exist.
func (c *Catalog) Head(ctx context.Context, workflow string) (*pb.Post, error) {
	head, err := c.lastPost(ctx, workflow)
	if err == nil && head == nil {
		err = rpcerr.New(pb.Reason_REASON_UNKNOWN_STEP, "workflow %s has no steps, and so no thread: `retryledger steps` lists those that have", workflow)
	}
	return head, err
}

// Posts reads up to limit posts after a number, and stops early at about limits.PageBytes.
func (c *Catalog) Posts(ctx context.Context, workflow string, after uint64, limit int) (posts []*pb.Post, damage error) {
	bytes := 0
	err := c.Walk(ctx, workflow, after, limit, func(entry store.Entry) bool {
		post, err := DecodePost(entry)
		posts, bytes, damage = append(posts, post), bytes+len(entry.Data), err
		return err == nil && bytes < limits.PageBytes
	})
	return posts, cmp.Or(err, damage)
}

// AddPost appends the post together with a marker for its token. The store
// refuses both if either place is taken, so servers need not coordinate.
func (c *Catalog) AddPost(ctx context.Context, req *pb.AddPostRequest) (*pb.AddPostResponse, error) {
	sum := ident.Sum("post", req.GetWorkflow(), req.GetAuthor(), string(req.GetToken()))
	marker := store.Entry{Journal: "receipt/" + hex.EncodeToString(sum[:]), Position: 1}
	ctx, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
	defer cancel()
	for {
		head, err := c.Head(ctx, req.GetWorkflow())
		if err != nil {
			return nil, err
		}
		post, err := registry.PersonPost(head, req, c.db.Now().Truncate(time.Microsecond))
		if err != nil {
			return nil, fault.BadRequest("%v", err)
		}
		// The marker is read after the head, so that a repeat is never held to the rate by its own post.
		if earlier, err := c.repeatedPost(ctx, marker.Journal, post); earlier != nil || err != nil {
			return &pb.AddPostResponse{Post: earlier}, err
		}
		if err := c.checkPostRate(ctx, post); err != nil {
			return nil, err
		}
		entry, err := postEntry(post)
		if err != nil {
			return nil, err
		}
		marker.Data = strconv.AppendUint(nil, post.GetNumber(), 10)
		if err := c.db.Append(ctx, []store.Entry{entry, marker}); !errors.Is(err, store.ErrTaken) {
			return &pb.AddPostResponse{Post: post}, err
		}
	}
}

// repeatedPost is the post that a marker stands for, or nil if there is no marker.
func (c *Catalog) repeatedPost(ctx context.Context, marker string, post *pb.Post) (*pb.Post, error) {
	entry, err := c.db.Last(ctx, marker)
	if err != nil || entry.Position == 0 {
		return nil, err
	}
	number, err := strconv.ParseUint(string(entry.Data), 10, 63)
	if err != nil || number == 0 {
		return nil, fmt.Errorf("%w: %s", fault.ErrDamaged, marker)
	}
	found, err := c.Posts(ctx, post.GetWorkflow(), number-1, 1)
	switch {
	case err != nil:
		return nil, err
	case len(found) == 0:
		return nil, fmt.Errorf("%w: %s names a post that is not there", fault.ErrDamaged, marker)
	case found[0].GetText() != post.GetText() || found[0].GetReplyTo() != post.GetReplyTo():
		return nil, fault.BadRequest("token was used for post %d, which says something else: make a new one for each post", number)
	}
	return found[0], nil
}

// checkPostRate counts in the thread itself, so it keeps no state and holds across servers.
func (c *Catalog) checkPostRate(ctx context.Context, post *pb.Post) error {
	before := post.GetNumber() - 1
	n := min(before, limits.ThreadPosts)
	recent, err := c.Posts(ctx, post.GetWorkflow(), before-n, int(n))
	if err != nil {
		return err
	}
	// What is left of the window for each recent post, oldest first.
	var all, own []time.Duration
	for _, p := range recent {
		left := p.GetTime().AsTime().Add(limits.PostWindow).Sub(post.GetTime().AsTime())
		if left <= 0 || p.GetKind() != pb.PostKind_POST_KIND_PERSON {
			continue
		}
		if all = append(all, left); p.GetAuthor() == post.GetAuthor() {
			own = append(own, left)
		}
	}
	switch {
	case len(own) >= limits.AuthorPosts:
		return tooManyPosts(limits.AuthorPosts, "one author", own[len(own)-limits.AuthorPosts])
	case len(all) >= limits.ThreadPosts:
		return tooManyPosts(limits.ThreadPosts, "everybody together", all[0])
	}
	return nil
}

func tooManyPosts(limit int, from string, pause time.Duration) error {
	pause = (pause + time.Second - 1).Truncate(time.Second)
	return rpcerr.New(pb.Reason_REASON_OVERLOADED, "a thread takes %d posts a minute from %s; try again in %s", limit, from, pause).After(pause)
}
