package threadexport

import (
	"fmt"
	"maps"
	"regexp"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// In Markdown all that people wrote is code, the one thing that no renderer
// turns into links, images, mentions or HTML. Backticks stand as ' in the patterns.
var markdownLayout = layout{
	heading: func(workflow string, head *pb.ThreadHead) string {
		return fmt.Sprintf("# The thread of `%s`\n\n"+
			"Who retries each step of this workflow, as agreed and discussed. It ends at post %d,\n"+
			"whose hash is `%s`.\n\n"+
			"To check this file (%s), run `retryledger thread verify FILE`.\n",
			workflow, head.GetNumber(), hashText(head.GetHash()), version)
	},
	post:   markdownPost,
	ending: "\n---\n\nEnd of the thread.\n",

	findHeading: markdownPattern(`(?s)'(?P<workflow>[^']*)'.*?post (?P<number>\d+).*?'(?P<hash>\w*)'`),
	findPost:    findMarkdownPost,
}

const (
	markdownWidth = 92
	// hangingIndent marks the rest of a wrapped line. No line of a revision's post starts with a space.
	hangingIndent = "\n  "
)

var (
	markdownPostStart = markdownPattern(`\A\n## Post (?P<number>\d+)(?:: revision (?P<revision>\d+) of '(?P<step>[^'\n]*)'|: a reply to post (?P<reply>\d+))?\n\n` +
		`By (?P<author>.*), on [^,]*, [^,\n]*\n\n(?P<fence>'+)text\n`)
	markdownPostEnd = markdownPattern(`\A\n- Time: '(?P<time>.*)'\n- Follows: '(?P<previous>\w*)'\n- Hash: '(?P<hash>\w*)'\n`)
)

func markdownPattern(pattern string) *regexp.Regexp {
	return regexp.MustCompile(strings.ReplaceAll(pattern, "'", "`"))
}

func markdownPost(p *pb.Post) string {
	title, text := fmt.Sprint("Post ", p.GetNumber()), p.GetText()
	if p.GetKind() == pb.PostKind_POST_KIND_REVISION {
		title += fmt.Sprintf(": revision %d of `%s`", p.GetRevision(), p.GetStep())
		text = wrapLines(text)
	} else if p.GetReplyTo() > 0 {
		title += fmt.Sprint(": a reply to post ", p.GetReplyTo())
	}
	fence := backticks(text, 3)
	return fmt.Sprintf("\n## %s\n\nBy %s, on %s.\n\n%stext\n%s\n%s\n\n- Time: `%s`\n- Follows: `%s`\n- Hash: `%s`\n",
		title, markdownAuthor(p.GetAuthor()), roughTime(p), fence, text, fence, exactTime(p), hashText(p.GetPreviousHash()), hashText(p.GetHash()))
}

func markdownAuthor(author string) string {
	switch ticks := backticks(author, 1); {
	case author == "":
		return "an unnamed author"
	case len(ticks) > 1:
		return ticks + " " + author + " " + ticks
	}
	return "`" + author + "`"
}

// backticks is a run that is longer than any in text, so that text cannot close it.
func backticks(text string, least int) string {
	run := 0
	for i := range len(text) {
		if run++; text[i] != '`' {
			run = 0
		}
		least = max(least, run+1)
	}
	return strings.Repeat("`", least)
}

// wrapLines breaks long lines between words, as renderers do not wrap code.
func wrapLines(text string) string {
	var b strings.Builder
	for line := range strings.Lines(text) {
		column := 0
		for i, word := range strings.Split(line, " ") {
			switch {
			case i == 0:
			case column+1+len(word) > markdownWidth:
				b.WriteString(hangingIndent)
				column = len(hangingIndent) - 1
			default:
				b.WriteByte(' ')
				column++
			}
			b.WriteString(word)
			column += len(word)
		}
	}
	return b.String()
}

func findMarkdownPost(text string) *pb.Post {
	start := markdownPostStart.FindString(text)
	found := find(markdownPostStart, start)
	body, rest, _ := strings.Cut(text[len(start):], "\n"+found["fence"]+"\n")
	maps.Copy(found, find(markdownPostEnd, rest))
	post := found.post()
	if post == nil {
		return nil
	}
	if post.Text = body; post.Kind == pb.PostKind_POST_KIND_REVISION {
		post.Text = strings.ReplaceAll(body, hangingIndent, " ")
	}
	if author := found["author"]; strings.HasPrefix(author, "``") {
		post.Author = strings.TrimPrefix(strings.TrimSuffix(strings.Trim(author, "`"), " "), " ")
	} else if strings.HasPrefix(author, "`") {
		post.Author = strings.Trim(author, "`")
	}
	return post
}
