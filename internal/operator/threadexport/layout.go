package threadexport

import (
	"encoding/hex"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
)

// layout is a format made for people: a heading, the posts, and an ending.
//
// Its readers may be loose. Whatever they find is written again and compared
// with the file, and that comparison alone decides.
type layout struct {
	heading func(workflow string, head *pb.ThreadHead) string
	post    func(*pb.Post) string
	ending  string

	// findHeading finds "workflow", and the head's "number" and "hash".
	findHeading *regexp.Regexp
	// findPost reads the post at the start of text, but for its workflow. It may return nil.
	findPost func(text string) *pb.Post
}

func (l layout) write(thread *pb.ThreadExport) []byte {
	out := []byte(l.heading(thread.Workflow, thread.Head))
	for _, post := range thread.Posts {
		out = append(out, l.post(post)...)
	}
	return append(out, l.ending...)
}

func (l layout) read(text string) (*Export, error) {
	text = strings.TrimRight(text, blanks) + "\n"
	rest := strings.TrimLeft(text, blanks)
	// differsAt says where in the file the rest stops being as expected.
	differsAt := func(expected string) string {
		n := 0
		for n < min(len(rest), len(expected)) && rest[n] == expected[n] {
			n++
		}
		if expected == "" {
			n = len(rest) - len(strings.TrimLeft(rest, "\n"))
		}
		where := fmt.Sprint("line ", 1+strings.Count(text[:len(text)-len(rest)+n], "\n"))
		if added, _, _ := strings.Cut(rest[n:], "\n"); added != "" && strings.Trim(added, blanks) == "" {
			where += ", which has gained spaces at its end"
		}
		return where
	}

	found := find(l.findHeading, rest)
	if registry.CheckName(found["workflow"]) != nil {
		return nil, errHeading
	}
	e := &Export{Workflow: found["workflow"], head: &pb.ThreadHead{Number: found.number("number"), Hash: found.hash("hash")}}
	heading := l.heading(e.Workflow, e.head)
	if !strings.HasPrefix(rest, heading) {
		e.fault = fmt.Errorf("the text before the posts was changed, at %s", differsAt(heading))
		return e, nil
	}
	for rest = rest[len(heading):]; rest != l.ending; {
		post, expected := l.findPost(rest), ""
		if post != nil {
			if post.Workflow = e.Workflow; writable(post) {
				expected = l.post(post)
			}
		}
		if expected != "" && strings.HasPrefix(rest, expected) {
			e.Posts, rest = append(e.Posts, post), rest[len(expected):]
			continue
		}
		if next := uint64(len(e.Posts) + 1); next <= e.head.Number {
			e.fault = &registry.ThreadError{Number: next, Fault: fmt.Sprintf("was changed or cut off, starting at %s", differsAt(expected))}
		} else {
			e.fault = fmt.Errorf("the text after the posts was changed, at %s", differsAt(l.ending))
		}
		break
	}
	return e, nil
}

var errHeading = errors.New("the file does not begin as an export does: something was put before it, or its heading was changed")

// fields are the named groups of a match. One that is missing or malformed reads as zero.
type fields map[string]string

func find(pattern *regexp.Regexp, text string) fields {
	found := fields{}
	for i, group := range pattern.FindStringSubmatch(text) {
		found[pattern.SubexpNames()[i]] = group
	}
	return found
}

func (f fields) number(name string) uint64 {
	n, _ := strconv.ParseUint(f[name], 10, 64)
	return n
}

func (f fields) hash(name string) []byte {
	hash, _ := hex.DecodeString(f[name])
	return hash
}

// post gathers what every layout shows in the same way, or returns nil.
func (f fields) post() *pb.Post {
	t, err := time.Parse(time.RFC3339Nano, f["time"])
	if err != nil {
		return nil
	}
	post := &pb.Post{
		Number: f.number("number"), Time: timestamppb.New(t), Kind: pb.PostKind_POST_KIND_PERSON, ReplyTo: f.number("reply"),
		Step: f["step"], Revision: uint32(f.number("revision")), PreviousHash: f.hash("previous"), Hash: f.hash("hash"),
	}
	if post.Step != "" {
		post.Kind = pb.PostKind_POST_KIND_REVISION
	}
	return post
}

// exactTime has every digit that the hash covers.
func exactTime(p *pb.Post) string { return p.GetTime().AsTime().Format(time.RFC3339Nano) }

func roughTime(p *pb.Post) string { return p.GetTime().AsTime().Format("2 Jan 2006, 15:04 UTC") }

func hashText(hash []byte) string {
	if len(hash) == 0 {
		return "none"
	}
	return hex.EncodeToString(hash)
}
