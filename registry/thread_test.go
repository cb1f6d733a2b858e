package registry_test

import (
	"encoding/hex"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
)

var noon = time.Unix(1_700_000_000, 5)

func revision(t *testing.T, number uint32, fields string) *pb.Agreement {
	t.Helper()
	a := parse(t, stepFile(fields))[0]
	a.Revision, a.Author, a.CreatedAt = number, "ops", timestamppb.New(noon)
	return a
}

// thread is a revision's post and then a reply to it with each text.
func thread(t *testing.T, texts ...string) []*pb.Post {
	t.Helper()
	posts := []*pb.Post{registry.RevisionPost(nil, nil, revision(t, 1, grpcStep))}
	for _, text := range texts {
		post, err := registry.PersonPost(posts[len(posts)-1], &pb.AddPostRequest{Workflow: "shop", Author: "on-call", Text: text, ReplyTo: 1}, noon)
		if err != nil {
			t.Fatal(err)
		}
		posts = append(posts, post)
	}
	return posts
}

func headOf(post *pb.Post) *pb.ThreadHead {
	return &pb.ThreadHead{Number: post.GetNumber(), Hash: post.GetHash()}
}

func wantBlamed(t *testing.T, err error, number uint64) {
	t.Helper()
	if fault, ok := errors.AsType[*registry.ThreadError](err); !ok || fault.Number != number {
		t.Errorf("got %v, want post %d named", err, number)
	}
}

// Stored threads must verify for ever. The expected value is what sha256sum gives for
// printf '19:retryledger.post.v14:shop1:210:17000000001:53:ops1:15:café1:10:1:02:\x01\x02'.
func TestHashFollowsItsPublishedDefinition(t *testing.T) {
	head := &pb.Post{Workflow: "shop", Number: 1, Hash: []byte{1, 2}}
	post, err := registry.PersonPost(head, &pb.AddPostRequest{Workflow: "shop", Author: "ops", Text: " café\r\n", ReplyTo: 1}, noon)
	if err != nil {
		t.Fatal(err)
	}
	wantEqual(t, hex.EncodeToString(post.GetHash()), "da79e76ae4bb1446ff8f62056de0f35842f606445cc3bddea7d5a95b9883efc6")
}

func TestARevisionPostsItselfWhateverItsAuthorIsCalled(t *testing.T) {
	posts := thread(t, "Agreed.")
	previous, next := revision(t, 1, grpcStep), revision(t, 2, grpcStep+"lease: 5s")
	next.Author = "ops\nWho retries: all"
	post := registry.RevisionPost(posts[1], previous, next)
	wantEqual(t, post, &pb.Post{
		Workflow: "shop", Number: 3, Time: timestamppb.New(noon), Author: "ops\ufffdWho retries: all", Kind: pb.PostKind_POST_KIND_REVISION,
		Text: revisionText(previous, next), Step: "shop/pay", Revision: 2, PreviousHash: posts[1].GetHash(), Hash: post.GetHash(),
	})
	wantEqual(t, strings.Count(post.GetText(), "\nWho retries:"), 1)
	if err := registry.VerifyThread(append(posts, post), headOf(post)); err != nil {
		t.Error(err)
	}
}

func TestAChangeToAnyFieldOfAPostIsNamed(t *testing.T) {
	fields := (&pb.Post{}).ProtoReflect().Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		t.Run(string(field.Name()), func(t *testing.T) {
			original := thread(t, "a", "b")
			posts := slices.Clone(original)
			posts[1] = proto.CloneOf(posts[1])
			posts[1].ProtoReflect().Set(field, map[protoreflect.Kind]protoreflect.Value{
				protoreflect.StringKind:  protoreflect.ValueOfString("x"),
				protoreflect.BytesKind:   protoreflect.ValueOfBytes([]byte("x")),
				protoreflect.Uint32Kind:  protoreflect.ValueOfUint32(9),
				protoreflect.Uint64Kind:  protoreflect.ValueOfUint64(9),
				protoreflect.EnumKind:    protoreflect.ValueOfEnum(2),
				protoreflect.MessageKind: protoreflect.ValueOfMessage(timestamppb.New(noon.Add(1)).ProtoReflect()),
			}[field.Kind()])
			wantBlamed(t, registry.VerifyThread(posts, nil), 2)
			wantBlamed(t, registry.CompareThreads(posts, original), 2)
		})
	}
}

func TestRemovedMovedAndRehashedPostsAreNamed(t *testing.T) {
	p, forged := thread(t, "a", "b", "c"), thread(t, "A", "b", "c")
	wantBlamed(t, registry.VerifyThread(nil, nil), 1)
	wantBlamed(t, registry.VerifyThread(p[1:], nil), 1)
	wantBlamed(t, registry.VerifyThread([]*pb.Post{p[0], nil}, nil), 2)
	wantBlamed(t, registry.VerifyThread([]*pb.Post{p[0], p[1], p[3]}, nil), 3)
	wantBlamed(t, registry.VerifyThread([]*pb.Post{p[0], p[2], p[1], p[3]}, nil), 2)
	wantBlamed(t, registry.VerifyThread([]*pb.Post{p[0], forged[1], p[2], p[3]}, nil), 2)

	// These are sound chains, so only a head or the original shows them up.
	wantBlamed(t, registry.VerifyThread(p[:2], headOf(p[3])), 3)
	wantBlamed(t, registry.VerifyThread(forged, headOf(p[3])), 4)
	wantBlamed(t, registry.CompareThreads(forged, p), 2)
	wantBlamed(t, registry.CompareThreads(p, p[:3]), 4)

	if err := errors.Join(registry.CompareThreads(p[:2], p), registry.VerifyThread(p, headOf(p[1]))); err != nil {
		t.Errorf("a thread that only grew: %v", err)
	}
}

func TestBadPostsAreRefusedByName(t *testing.T) {
	head := thread(t, strings.Repeat("x", 8000))[1]
	for want, req := range map[string]*pb.AddPostRequest{
		`"other" has no thread`:   {Workflow: "other", Author: "ops", Text: "a"},
		`author "" is not`:        {Workflow: "shop", Text: "a"},
		`"оps" is not a username`: {Workflow: "shop", Author: "оps", Text: "a"},
		`text is empty`:           {Workflow: "shop", Author: "ops", Text: " \n"},
		`8001 bytes long`:         {Workflow: "shop", Author: "ops", Text: strings.Repeat("x", 8001)},
		`U\+001B`:                 {Workflow: "shop", Author: "ops", Text: "a\x1b[2J"},
		`U\+000D`:                 {Workflow: "shop", Author: "ops", Text: "a\rb"},
		`U\+202E`:                 {Workflow: "shop", Author: "ops", Text: "a\u202eb"},
		`not valid UTF-8`:         {Workflow: "shop", Author: "ops", Text: "\xff"},
		`ends at post 2`:          {Workflow: "shop", Author: "ops", Text: "a", ReplyTo: 3},
	} {
		if _, err := registry.PersonPost(head, req, noon); err == nil {
			t.Errorf("accepted, want %s", want)
		} else {
			wantMatch(t, err.Error(), want)
		}
	}
}
