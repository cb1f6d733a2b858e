// Package threadexport writes a thread as a file, and checks such a file.
//
// What a reader sees is what is verified. A Markdown or HTML export holds no
// second, hidden copy: its posts are read from the visible text, written anew,
// and must come out as the same bytes. So both layouts are fixed for ever, and
// a new look needs a new version beside them.
package threadexport

import (
	"errors"
	"fmt"
	"strings"
	"unicode"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
)

// version is in every export.
const version = "retryledger.thread.v1"

// Format is a kind of file. Its value is the file's extension, without the dot.
type Format string

// The formats.
const (
	Markdown Format = "md"
	JSON     Format = "json"
	HTML     Format = "html"
)

// ParseFormat reads a format's name or extension, in any case.
func ParseFormat(name string) (Format, error) {
	switch strings.ToLower(strings.TrimPrefix(name, ".")) {
	case "markdown", "md":
		return Markdown, nil
	case "json":
		return JSON, nil
	case "html", "htm":
		return HTML, nil
	}
	return "", fmt.Errorf("%.40q is not a format: use markdown, json or html", name)
}

// ContentType is the format's media type.
func (f Format) ContentType() string {
	return map[Format]string{
		Markdown: "text/markdown; charset=utf-8",
		JSON:     "application/json",
		HTML:     "text/html; charset=utf-8",
	}[f]
}

// Marshal exports a whole thread. The same posts always give the same bytes. It
// writes a broken chain as it is, since that is evidence.
func Marshal(format Format, posts []*pb.Post) ([]byte, error) {
	if len(posts) == 0 {
		return nil, errors.New("the thread has no posts")
	}
	last := posts[len(posts)-1]
	thread := &pb.ThreadExport{
		Format:   version,
		Workflow: posts[0].GetWorkflow(),
		Head:     &pb.ThreadHead{Number: last.GetNumber(), Hash: last.GetHash()},
		Posts:    posts,
	}
	for _, post := range posts {
		if !writable(post) || post.GetWorkflow() != thread.Workflow {
			return nil, fmt.Errorf("post %d holds what no server would have accepted, and cannot be exported", post.GetNumber())
		}
	}
	switch format {
	case Markdown:
		return markdownLayout.write(thread), nil
	case HTML:
		return htmlLayout.write(thread), nil
	default:
		return writeJSON(thread)
	}
}

// writable reports whether a post has a shape that a server gives it, on which
// the layouts rely to show all of it, and to show it as text.
func writable(p *pb.Post) bool {
	control := func(r rune) bool {
		reorders := '\u202a' <= r && r <= '\u202e' || '\u2066' <= r && r <= '\u2069'
		return reorders || unicode.IsControl(r) && r != '\n' && r != '\t'
	}
	unprintable := func(r rune) bool { return !unicode.IsPrint(r) }
	if strings.ContainsFunc(p.GetText(), control) || strings.ContainsFunc(p.GetAuthor(), unprintable) ||
		registry.CheckName(p.GetWorkflow()) != nil || !p.GetTime().IsValid() {
		return false
	}
	if p.GetKind() == pb.PostKind_POST_KIND_REVISION {
		return registry.CheckStep(p.GetStep()) == nil && p.GetReplyTo() == 0 && !strings.Contains(p.GetText(), "\n ")
	}
	return p.GetKind() == pb.PostKind_POST_KIND_PERSON && p.GetStep() == "" && p.GetRevision() == 0
}
