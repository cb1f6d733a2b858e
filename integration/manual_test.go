package integration

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	fencedCode   = regexp.MustCompile("(?ms)^ *```.*?^ *```")
	inlineCode   = regexp.MustCompile("`[^`\n]*`")
	markdownLink = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	pageHeading  = regexp.MustCompile(`(?m)^#+ (.+)$`)
	notInAnchor  = regexp.MustCompile(`[^\pL\pN_ -]`)
	runbookLink  = regexp.MustCompile(`runbook_url: https://\S+/docs/runbook\.md#(\S+)`)
	citedTest    = regexp.MustCompile(`(-(?:run|fuzz|bench)[ =]['"^]*)?\b((?:Test|Fuzz|Benchmark)[A-Z]\w*)`)
	declaredTest = regexp.MustCompile(`(?m)^func ((?:Test|Fuzz|Benchmark)\w*)\(`)
)

// projectFiles returns the text of each file of the project that ends in suffix, by its path.
func projectFiles(t *testing.T, suffix string) map[string]string {
	t.Helper()
	root, files := os.DirFS(".."), map[string]string{}
	err := fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && name != "." &&
			(entry.Name()[0] == '.' || slices.Contains([]string{"dist", "node_modules", "testdata"}, entry.Name())):
			return fs.SkipDir
		case entry.IsDir() || !strings.HasSuffix(name, suffix):
			return nil
		}
		text, err := fs.ReadFile(root, name)
		files[name] = string(text)
		return err
	})
	if err != nil || len(files) == 0 {
		t.Fatalf("found %d files that end in %s: %v", len(files), suffix, err)
	}
	return files
}

// headingAnchors returns the anchors that GitHub gives to a page's headings.
func headingAnchors(page string) []string {
	var anchors []string
	for _, heading := range pageHeading.FindAllStringSubmatch(fencedCode.ReplaceAllString(page, ""), -1) {
		words := notInAnchor.ReplaceAllString(strings.ToLower(heading[1]), "")
		anchors = append(anchors, strings.ReplaceAll(words, " ", "-"))
	}
	return anchors
}

func TestManualLinksLeadSomewhere(t *testing.T) {
	t.Parallel()
	pages, linked := projectFiles(t, ".md"), map[string]bool{}
	for name, page := range pages {
		prose := inlineCode.ReplaceAllString(fencedCode.ReplaceAllString(page, ""), "")
		for _, link := range markdownLink.FindAllStringSubmatch(prose, -1) {
			if strings.Contains(link[1], "://") {
				continue
			}
			file, anchor, _ := strings.Cut(link[1], "#")
			target := name
			if file != "" {
				target = path.Join(path.Dir(name), file)
				linked[target] = true
			}
			if _, err := fs.Stat(os.DirFS(".."), target); err != nil {
				t.Errorf("%s links to %s: %v", name, link[1], err)
			} else if anchor != "" && !slices.Contains(headingAnchors(pages[target]), anchor) {
				t.Errorf("%s links to %s, which has no such heading", name, link[1])
			}
		}
	}
	for name := range pages {
		if path.Dir(name) == "docs" && !linked[name] {
			t.Errorf("no page links to %s", name)
		}
	}
}

func TestEveryAlertLinksToASectionOfTheRunbookThatNamesIt(t *testing.T) {
	t.Parallel()
	sections := map[string]string{}
	for _, section := range strings.Split(projectFiles(t, "runbook.md")["docs/runbook.md"], "\n## ")[1:] {
		sections[headingAnchors("## " + section)[0]] = section
	}
	alerts := strings.Split(projectFiles(t, "alerts.yml")["examples/monitoring/alerts.yml"], "- alert: ")[1:]
	if len(alerts) == 0 {
		t.Fatal("found no alert")
	}
	for _, alert := range alerts {
		name, _, _ := strings.Cut(alert, "\n")
		if link := runbookLink.FindStringSubmatch(alert); link == nil || !strings.Contains(sections[link[1]], "`"+name+"`") {
			t.Errorf("%s has the link %q, and no such section names it", name, link)
		}
	}
}

func TestManualCitesOnlyTestsThatExist(t *testing.T) {
	t.Parallel()
	var tests []string
	for _, source := range projectFiles(t, "_test.go") {
		for _, test := range declaredTest.FindAllStringSubmatch(source, -1) {
			tests = append(tests, test[1])
		}
	}
	for name, page := range projectFiles(t, ".md") {
		// A test that a page declares is an example, not a citation.
		for _, cited := range citedTest.FindAllStringSubmatch(declaredTest.ReplaceAllString(page, ""), -1) {
			isPattern := cited[1] != ""
			if !slices.ContainsFunc(tests, func(test string) bool {
				return test == cited[2] || isPattern && strings.HasPrefix(test, cited[2])
			}) {
				t.Errorf("%s cites %s, which does not exist", name, cited[2])
			}
		}
	}
}
