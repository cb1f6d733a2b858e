package registry

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

const maxPost = 8000

// Usernames are ASCII so that none can pass for another.
var username = regexp.MustCompile(`^[\w.+@-]{1,64}$`)

// PersonPost returns the post that req adds after head, the latest post of the
// thread, or says what is wrong with its author, text or reply_to. It does not
// look at the token.
func PersonPost(head *pb.Post, req *pb.AddPostRequest, now time.Time) (*pb.Post, error) {
	if head == nil || head.GetWorkflow() != req.GetWorkflow() {
		return nil, fmt.Errorf("workflow %s has no thread; its first step starts one", ident.Quote(req.GetWorkflow()))
	}
	if !username.MatchString(req.GetAuthor()) {
		return nil, fmt.Errorf(`author %s is not a username: use 1 to 64 of a-z, A-Z, 0-9, "_", "-", ".", "+" and "@"`, ident.Quote(req.GetAuthor()))
	}
	text, err := cleanText(req.GetText(), maxPost)
	switch {
	case err != nil:
		return nil, fmt.Errorf("text %w", err)
	case text == "":
		return nil, errors.New("text is empty")
	case req.GetReplyTo() > head.GetNumber():
		return nil, fmt.Errorf("reply_to names post %d, but the thread ends at post %d", req.GetReplyTo(), head.GetNumber())
	}
	return chain(head, &pb.Post{
		Workflow: req.GetWorkflow(),
		Time:     timestamppb.New(now),
		Author:   req.GetAuthor(),
		Kind:     pb.PostKind_POST_KIND_PERSON,
		Text:     text,
		ReplyTo:  req.GetReplyTo(),
	}), nil
}

// RevisionPost returns the post that describes next, which must have its
// revision, author and time set. It follows head, the latest post of the
// workflow's thread. For a new thread head is nil, and for a new step previous is.
func RevisionPost(head *pb.Post, previous, next *pb.Agreement) *pb.Post {
	return chain(head, &pb.Post{
		Workflow: Workflow(next.GetStep()),
		Time:     timestamppb.New(next.GetCreatedAt().AsTime()),
		Author:   authorOf(next),
		Kind:     pb.PostKind_POST_KIND_REVISION,
		Text:     describe(previous, next),
		Step:     next.GetStep(),
		Revision: next.GetRevision(),
	})
}

// authorOf returns a revision's author as one short, printable line.
func authorOf(a *pb.Agreement) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return unicode.ReplacementChar
	}, fmt.Sprintf("%.128s", strings.TrimSpace(a.GetAuthor())))
}

func chain(head, post *pb.Post) *pb.Post {
	post.Number = head.GetNumber() + 1
	post.PreviousHash = bytes.Clone(head.GetHash())
	post.Hash = hashOf(post)
	return post
}

// hashOf follows the definition in the API. It avoids protobuf's encoding,
// which is not the same in every release and language.
func hashOf(p *pb.Post) []byte {
	var encoded []byte
	for _, item := range []string{
		"retryledger.post.v1",
		p.GetWorkflow(),
		strconv.FormatUint(p.GetNumber(), 10),
		strconv.FormatInt(p.GetTime().GetSeconds(), 10),
		strconv.Itoa(int(p.GetTime().GetNanos())),
		p.GetAuthor(),
		strconv.Itoa(int(p.GetKind())),
		p.GetText(),
		strconv.FormatUint(p.GetReplyTo(), 10),
		p.GetStep(),
		strconv.FormatUint(uint64(p.GetRevision()), 10),
		string(p.GetPreviousHash()),
	} {
		encoded = fmt.Appendf(encoded, "%d:%s", len(item), item)
	}
	sum := sha256.Sum256(encoded)
	return sum[:]
}

// ThreadError names the first post of a thread that is not as it was stored.
type ThreadError struct {
	Number uint64
	// Fault completes a sentence that starts with the post.
	Fault string
}

// Error names the post and its fault.
func (e *ThreadError) Error() string { return fmt.Sprintf("post %d %s", e.Number, e.Fault) }

// VerifyThread checks that posts are an unbroken chain from post 1, and returns
// a *ThreadError if not. A chain alone cannot show that its end was cut off, or
// that it was hashed anew from some post on. If head is not nil, the chain must
// also contain that post, which rules out both up to there.
func VerifyThread(posts []*pb.Post, head *pb.ThreadHead) error {
	var previous *pb.Post
	for _, post := range posts {
		number := previous.GetNumber() + 1
		switch {
		case !bytes.Equal(post.GetHash(), hashOf(post)):
			return &ThreadError{number, "was changed: it does not match its hash"}
		case post.GetNumber() != number:
			return &ThreadError{number, fmt.Sprintf("is missing or was moved: post %d stands in its place", post.GetNumber())}
		case previous == nil && len(post.GetPreviousHash()) > 0:
			return &ThreadError{number, "was changed: it follows a post that is not there"}
		case !bytes.Equal(post.GetPreviousHash(), previous.GetHash()):
			return &ThreadError{number - 1, fmt.Sprintf("was changed: it is not the post that post %d followed", number)}
		case head.GetNumber() == number && !bytes.Equal(head.GetHash(), post.GetHash()):
			return &ThreadError{number, "or an earlier one was changed: its hash is not the head's"}
		}
		previous = post
	}
	if end := previous.GetNumber(); end < max(head.GetNumber(), 1) {
		return &ThreadError{end + 1, "is missing: the thread ends before it"}
	}
	return nil
}

// VerifyPost is [VerifyThread] for a reader that holds one post at a time.
// previous has passed it already, and is nil before the first post.
func VerifyPost(previous, post *pb.Post) error {
	switch number := previous.GetNumber() + 1; {
	case previous == nil:
		return VerifyThread([]*pb.Post{post}, nil)
	case post.GetNumber() != number || !bytes.Equal(post.GetHash(), hashOf(post)):
		return &ThreadError{number, "was changed or is missing"}
	case !bytes.Equal(post.GetPreviousHash(), previous.GetHash()):
		return &ThreadError{number - 1, fmt.Sprintf("was changed: post %d followed another", number)}
	}
	return nil
}

// CompareThreads checks that an export is the start of the original thread,
// which may have grown since, and returns a *ThreadError for the first post
// that differs, even if the export was hashed anew.
func CompareThreads(export, original []*pb.Post) error {
	for i, post := range export {
		switch number := uint64(i + 1); {
		case i >= len(original):
			return &ThreadError{number, "is not in the original thread"}
		case !bytes.Equal(hashOf(post), hashOf(original[i])) || !bytes.Equal(post.GetHash(), original[i].GetHash()):
			return &ThreadError{number, "was changed: it differs from the original"}
		}
	}
	return VerifyThread(export, nil)
}
