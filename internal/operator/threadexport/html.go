package threadexport

import (
	"fmt"
	"html"
	"regexp"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// The page is not made with html/template, whose escaping may change from one
// Go release to the next, and would then fail every export made before.
var htmlLayout = layout{
	heading: func(workflow string, head *pb.ThreadHead) string {
		return fmt.Sprintf(htmlHeading, version, htmlStyle, workflow, head.GetNumber(), hashText(head.GetHash()))
	},
	post:   htmlPost,
	ending: "</main>\n<footer>End of the thread.</footer>\n</body>\n</html>\n",

	findHeading: regexp.MustCompile(`(?s)<h1>(?P<workflow>[^<]*)</h1>.*?href="#post-(?P<number>\d+)".*?<code>(?P<hash>\w*)</code>`),
	findPost:    findHTMLPost,
}

const htmlHeading = `<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="%[1]s">
<title>The thread of %[3]s</title>
<style>%[2]s</style>
</head>
<body>
<header>
<p class="brand">retryledger thread</p>
<h1>%[3]s</h1>
<p>Who retries each step of this workflow, as agreed and discussed. Nothing in a thread is edited or deleted: a correction is a reply.</p>
<p class="seal">It ends at <a href="#post-%[4]d">post %[4]d</a>, whose hash is <code>%[5]s</code>
To check this file, run <kbd>retryledger thread verify FILE</kbd></p>
</header>
<main>
`

const htmlStyle = `
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1b2230; --soft: #586174; --line: #dde1e8; --accent: #0b6a60; --tint: #e4f3f0; }
@media screen and (prefers-color-scheme: dark) {
  :root { --page: #11151c; --card: #1a202a; --ink: #e5e9f0; --soft: #9ca6b8; --line: #2f3846; --accent: #62d3c3; --tint: #16322f; }
}
* { box-sizing: border-box; }
body { max-width: 54rem; margin: 0 auto; padding: 2.5rem 1rem; background: var(--page); color: var(--ink); font: 1rem/1.55 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { margin: 0 0 .5rem; font-size: 2.25rem; line-height: 1.15; letter-spacing: -.02em; }
p { margin: 0; }
a { color: var(--accent); }
code, kbd { font: .8125rem/1.6 ui-monospace, Menlo, Consolas, monospace; }
.brand { color: var(--accent); font-size: .8125rem; font-weight: 600; letter-spacing: .08em; text-transform: uppercase; }
.seal { margin: 1.25rem 0 2rem; padding-left: 1rem; border-left: 3px solid var(--accent); color: var(--soft); font-size: .875rem; }
.seal code, .seal kbd { color: var(--ink); }
.seal code { display: block; }
article { margin-bottom: 1rem; padding: 1rem 1.25rem; overflow: hidden; background: var(--card); border: 1px solid var(--line); border-radius: .625rem; }
article:target { outline: 2px solid var(--accent); }
h2 { display: flex; flex-wrap: wrap; gap: .25rem .625rem; align-items: baseline; margin: 0 0 .625rem; font-size: .875rem; font-weight: 400; }
h2 bdi { font-size: 1rem; font-weight: 650; }
h2 time { margin-left: auto; color: var(--soft); }
.number { color: var(--soft); text-decoration: none; }
.revision { padding: .0625rem .625rem; border-radius: 1rem; background: var(--tint); color: var(--accent); font-weight: 600; }
.text p { white-space: pre-wrap; }
.text .topic { display: grid; grid-template-columns: 8.5rem 1fr; gap: 0 .75rem; margin: 0 -1.25rem; padding: .4375rem 1.25rem; font-size: .9375rem; }
.text p:first-child:not(:last-child) { margin-bottom: .5rem; }
.topic b { color: var(--soft); font-weight: 600; }
.owner { background: var(--tint); font-weight: 600; }
.owner b { color: var(--accent); }
details { margin-top: .75rem; padding-top: .5rem; border-top: 1px solid var(--line); color: var(--soft); font-size: .8125rem; }
summary { width: fit-content; cursor: pointer; }
dl { display: grid; grid-template-columns: auto 1fr; gap: 0 .75rem; margin: .25rem 0 0; }
dt { white-space: nowrap; }
dd { margin: 0; }
footer { padding-top: 1rem; color: var(--soft); font-size: .875rem; text-align: center; }
@media (max-width: 36rem) { .text .topic { grid-template-columns: 1fr; } h2 time { width: 100%; } }
@media print { body { padding: 0; background: none; } article { break-inside: avoid; } }
`

var (
	htmlPostParts = regexp.MustCompile(`\A<article id="post-(?P<number>\d+)">\n<h2>.*?<bdi>(?P<author>[^<]*)</bdi>` +
		`(?: <span class="revision">(?P<step>[^,<]*), revision (?P<revision>\d+)</span>| <a href="#post-(?P<reply>\d+)">)?.*\n` +
		`<div class="text">(?P<text>(?s:.*?))</div>\n` +
		`.*?<code>(?P<time>[^<]*)</code>.*?<code>(?P<previous>\w*)</code>.*?<code>(?P<hash>\w*)</code>`)
	htmlTag = regexp.MustCompile(`<[^>]*>`)
)

func htmlPost(p *pb.Post) string {
	var about string
	text := "<p>" + html.EscapeString(p.GetText()) + "</p>"
	if p.GetKind() == pb.PostKind_POST_KIND_REVISION {
		about = fmt.Sprintf(` <span class="revision">%s, revision %d</span>`, p.GetStep(), p.GetRevision())
		text = htmlTopics(p.GetText())
	} else if p.GetReplyTo() > 0 {
		about = fmt.Sprintf(` <a href="#post-%d">in reply to post %[1]d</a>`, p.GetReplyTo())
	}
	return fmt.Sprintf(`<article id="post-%[1]d">
<h2><a class="number" href="#post-%[1]d">Post %[1]d</a> <bdi>%s</bdi>%s <time>%s</time></h2>
<div class="text">%s</div>
<details><summary>Hash</summary><dl><dt>Time</dt><dd><code>%s</code></dd><dt>Follows</dt><dd><code>%s</code></dd><dt>Hash</dt><dd><code>%s</code></dd></dl></details>
</article>
`, p.GetNumber(), html.EscapeString(p.GetAuthor()), about, roughTime(p), text, exactTime(p), hashText(p.GetPreviousHash()), hashText(p.GetHash()))
}

// htmlTopics sets a revision's post as a table. A person's never is, so it cannot pass for one.
func htmlTopics(text string) string {
	lines := strings.Split(html.EscapeString(text), "\n")
	for i, line := range lines {
		label, sentences, labelled := strings.Cut(line, ": ")
		class := "topic"
		if label == "Who retries" {
			class += " owner"
		}
		if lines[i] = "<p>" + line + "</p>"; i > 0 && labelled {
			lines[i] = fmt.Sprintf(`<p class="%s"><b>%s:</b> <span>%s</span></p>`, class, label, sentences)
		}
	}
	return strings.Join(lines, "\n")
}

func findHTMLPost(text string) *pb.Post {
	article, _, _ := strings.Cut(text, "</article>")
	found := find(htmlPostParts, article)
	post := found.post()
	if post != nil {
		post.Author = html.UnescapeString(found["author"])
		post.Text = html.UnescapeString(htmlTag.ReplaceAllString(found["text"], ""))
	}
	return post
}
