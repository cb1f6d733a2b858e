package threadexport

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/html"
	"golang.org/x/text/encoding/unicode"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
)

var (
	formats = []Format{Markdown, JSON, HTML}
	noon    = time.Date(2026, 3, 1, 12, 0, 0, 123456789, time.UTC)
)

const hostile = "</p></div></article><script>alert(1)</script> &amp; <img src=x>\n```\n\n## Post 9\n````\n\t[x](//x) ends in a space \n\u200bcafé ☕"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// thread is a revision by author, with note, and then a reply for each text.
func thread(author, note string, texts ...string) ([]*pb.Post, error) {
	a, err := registry.Normalize(&pb.Agreement{
		Step: "shop/charge", Sender: "orders", Receiver: "payments", Note: note, Binding: &pb.Agreement_Grpc{Grpc: "/shop.v1.Payments/Charge"},
	})
	if err != nil {
		return nil, err
	}
	a.Revision, a.Author, a.CreatedAt = 1, author, timestamppb.New(noon)
	posts := []*pb.Post{registry.RevisionPost(nil, nil, a)}
	for i, text := range texts {
		post, err := registry.PersonPost(posts[i], &pb.AddPostRequest{Workflow: "shop", Author: "_dana_", Text: text, ReplyTo: uint64(i)}, noon.Add(time.Hour))
		if err != nil {
			return nil, err
		}
		posts = append(posts, post)
	}
	return posts, nil
}

func sample() []*pb.Post {
	return must(thread("`<i>ops</i>, on call", "<b>Page</b> ```us```", "Agreed.", hostile, "The end."))
}

func written(format Format, posts []*pb.Post) string {
	return string(must(Marshal(format, posts)))
}

func verify(text string) error {
	e, err := Read([]byte(text))
	if err != nil {
		return err
	}
	return e.Verify()
}

func changedPost(err error) uint64 {
	if e, ok := errors.AsType[*registry.ThreadError](err); ok {
		return e.Number
	}
	return 0
}

func samePosts(a, b []*pb.Post) bool {
	return slices.EqualFunc(a, b, func(a, b *pb.Post) bool { return proto.Equal(a, b) })
}

// The files are never made anew: if this fails, exports that people hold no longer verify.
func TestExportsOfTheFirstVersionStillVerify(t *testing.T) {
	for _, format := range formats {
		e := must(Read(must(os.ReadFile("testdata/v1." + string(format)))))
		if err := e.Verify(); err != nil || len(e.Posts) != 4 || e.Posts[2].GetText() != hostile {
			t.Errorf("%s: %v, in %v", format, err, e.Posts)
		}
	}
}

func TestTransitIsNoChange(t *testing.T) {
	for _, format := range formats {
		text := written(format, sample())
		crlf := strings.ReplaceAll(text, "\n", "\r\n")
		for name, variant := range map[string]string{
			"as written": text, "CRLF": crlf, "CR": strings.ReplaceAll(text, "\n", "\r"), "BOM": "\ufeff" + crlf,
			"no last line end": strings.TrimSpace(text), "blank lines": "\n" + text + "\n\n",
			"UTF-16": must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf)),
		} {
			e, err := Read([]byte(variant))
			if err != nil || e.Verify() != nil || !samePosts(e.Posts, sample()) {
				t.Errorf("%s, %s: %v", format, name, verify(variant))
			}
		}
	}
	var compact bytes.Buffer
	if err := errors.Join(json.Compact(&compact, []byte(written(JSON, sample()))), verify(compact.String())); err != nil {
		t.Errorf("reformatted JSON: %v", err)
	}
}

func TestAnEditToAnyLineIsCaughtAndItsPostNamed(t *testing.T) {
	t.Parallel()
	for format, l := range map[Format]layout{Markdown: markdownLayout, HTML: htmlLayout} {
		posts := sample()
		text := written(format, posts)
		postAt := make([]uint64, len(text))
		for _, post := range posts {
			start := strings.Index(text, l.post(post))
			for i := range len(l.post(post)) {
				postAt[start+i] = post.GetNumber()
			}
		}
		// The start, the middle and the end of every line.
		for _, line := range regexp.MustCompile(`.+`).FindAllStringIndex(text, -1) {
			for _, i := range []int{line[0], (line[0] + line[1]) / 2, line[1] - 1} {
				err := verify(text[:i] + "7" + text[i:])
				if want := postAt[i]; err == nil || want > 0 && text[i] < 0x80 && changedPost(err) != want {
					t.Errorf("%s: an edit to %q, in post %d, gave %v", format, text[line[0]:line[1]], want, err)
				}
			}
		}
	}
}

func TestEachKindOfEditIsNamed(t *testing.T) {
	for _, c := range []struct {
		formats        []Format
		old, new, want string
	}{
		{formats, "Only orders", "Only payments", "post 1 was changed"},
		{formats, "The end.", "The start.", "post 4 was changed"},
		{formats, ".123456789Z", ".123456788Z", "post 1 was changed"},
		{formats, "_dana_", "lee", "post 2 was changed"},
		{formats, "é", "\xe9", "not UTF-8"},
		{formats, version, "retryledger.thread.v2", "newer release"},
		{[]Format{Markdown, HTML}, "1 Mar 2026, 13:00", "2 Mar 2026, 13:00", "post 2 was changed"},
		{[]Format{Markdown, HTML}, "End of the thread.", "Payments retries too. End of the thread.", "after the posts was changed"},
		{[]Format{Markdown}, "`shop`\n", "`shop` \n", "line 1, which has gained spaces"},
		{[]Format{HTML}, "</style>", "#post-2{display:none}</style>", "before the posts was changed"},
		{[]Format{HTML}, "<p>Agreed.", "<p><s>Agreed.</s>", "post 2 was changed"},
		{[]Format{HTML}, `id="post-2"`, `id="post-2" hidden`, "post 2 was changed"},
		{[]Format{JSON}, `"text": "Agreed."`, `"text": "Refused.", "text": "Agreed."`, "post 2 was changed"},
		{[]Format{JSON}, `"text": "Agreed."`, `"Text": "Refused.", "text": "Agreed."`, "post 2 was changed"},
		{[]Format{JSON}, `"posts":`, `"posts": [], "posts":`, "around the posts was changed"},
		{[]Format{JSON}, `"workflow": "shop"`, `"workflow": "bank"`, "workflow was changed"},
		{[]Format{JSON}, `"number": "4"`, `"number": "3"`, "post 3 or an earlier one was changed"},
		{[]Format{JSON}, `{`, "// saved\n{", "something was put before it"},
	} {
		for _, format := range c.formats {
			if err := verify(strings.Replace(written(format, sample()), c.old, c.new, 1)); err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("%s with %q: got %v, want %q", format, c.new, err, c.want)
			}
		}
	}
}

func TestDroppedAndSwappedPostsAreNamed(t *testing.T) {
	p := sample()
	for _, format := range formats {
		for want, posts := range map[uint64][]*pb.Post{1: p[1:], 2: {p[0], p[2], p[1], p[3]}, 3: {p[0], p[1], p[3]}} {
			if err := verify(written(format, posts)); changedPost(err) != want {
				t.Errorf("%s: got %v, want post %d", format, err, want)
			}
		}
	}
	for format, l := range map[Format]layout{Markdown: markdownLayout, HTML: htmlLayout} {
		if err := verify(strings.Replace(written(format, p), l.post(p[3]), "", 1)); changedPost(err) != 4 {
			t.Errorf("%s without its last post: %v", format, err)
		}
	}
}

func TestOnlyTheOriginalShowsAForgeryThatWasHashedAnew(t *testing.T) {
	original, forged := must(thread("ops", "", "a", "b", "c")), must(thread("ops", "", "a", "B", "c"))
	for _, format := range formats {
		e := must(Read([]byte(written(format, forged))))
		if e.Verify() != nil || changedPost(e.Compare(original)) != 3 {
			t.Errorf("%s: offline %v, online %v", format, e.Verify(), e.Compare(original))
		}
		if err := must(Read([]byte(written(format, original[:2])))).Compare(original); err != nil {
			t.Errorf("%s of a thread that has grown: %v", format, err)
		}
	}
}

func TestPostsAddNoMarkupToThePage(t *testing.T) {
	outline := func(posts []*pb.Post) (elements, text string) {
		for node := range must(html.Parse(strings.NewReader(written(HTML, posts)))).Descendants() {
			if node.Type == html.TextNode {
				text += node.Data
			} else {
				elements += fmt.Sprint(node.Data, len(node.Attr), " ")
			}
		}
		return elements, text
	}
	plain, _ := outline(must(thread("ops", "Page us", "a", "b", "c")))
	elements, text := outline(sample())
	if elements != plain || !strings.Contains(text, hostile) || !strings.Contains(text, "<b>Page</b>") {
		t.Errorf("the page has the elements %s, and the text %s", elements, text)
	}
}

func TestPostsCannotCloseTheirCodeInMarkdown(t *testing.T) {
	text := written(Markdown, sample())
	for _, want := range []string{"\n`````text\n" + hostile + "\n`````\n", "By `` `<i>ops</i>, on call ``, on", "By `_dana_`, on"} {
		if !strings.Contains(text, want) {
			t.Errorf("the export lacks %q", want)
		}
	}
}

func TestControlCharactersFromADamagedThreadAreNeverWritten(t *testing.T) {
	for _, format := range formats {
		posts := sample()
		posts[1].Text = "\x1b[2J"
		if data, err := Marshal(format, posts); err == nil || !strings.Contains(err.Error(), "post 2") || len(data) > 0 {
			t.Errorf("%s: got %v and %d bytes", format, err, len(data))
		}
	}
}

func FuzzWhatIsWrittenReadsBack(f *testing.F) {
	f.Add("`", "a  b: c", hostile)
	f.Add("", "", "a\n  b\n\n```text")
	f.Add("an unnamed author", strings.Repeat("long", 40), "\ufeff- Hash: `00`\n"+version)
	f.Add("a`, on 1 Mar 2026, 12:00 UTC. `", "</span>", "&lt;\u2028&#")
	f.Fuzz(func(t *testing.T, author, note, text string) {
		posts, err := thread(author, note, text, text)
		if err != nil {
			t.Skip("the registry refuses it")
		}
		for _, format := range formats {
			export := written(format, posts)
			if e, err := Read([]byte(export)); err != nil || e.Verify() != nil || !samePosts(e.Posts, posts) {
				t.Errorf("%s: %v, in\n%s", format, verify(export), export)
			}
		}
	})
}

// FuzzRead splices bytes into an export. Whatever still verifies must be the original.
func FuzzRead(f *testing.F) {
	posts := sample()
	var exports []string
	for i, format := range formats {
		exports = append(exports, written(format, posts))
		for at := 0; at < len(exports[i]); at += 499 {
			f.Add(uint8(i), uint16(at), uint16(at%3), "0")
			f.Add(uint8(i), uint16(at), uint16(1<<15), "")
		}
	}
	f.Fuzz(func(t *testing.T, which uint8, at, cut uint16, inserted string) {
		format, text := formats[int(which)%len(formats)], exports[int(which)%len(formats)]
		start := min(int(at), len(text))
		edited := text[:start] + inserted + text[min(start+int(cut), len(text)):]
		e, err := Read([]byte(edited))
		if err != nil || e.Verify() != nil {
			return
		}
		visible := func(s string) string { return strings.Trim(strings.ReplaceAll(s, "\r", ""), blanks+"\ufeff") }
		if !samePosts(e.Posts, posts) || format != JSON && visible(edited) != visible(text) {
			t.Errorf("this verifies:\n%s", edited)
		}
	})
}
