package integration

import (
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/internal/operator/lint"
	"github.com/retryledger/retryledger/registry"
)

var (
	declaredExample = regexp.MustCompile(`(?ms)^func (Example\w*)\(\) \{$.*?^\}$`)
	agreementKey    = regexp.MustCompile(`(?m)(^|[{,] *)(workflow|steps):`)
)

// codeBlocks returns the text of each of a page's blocks in a language.
func codeBlocks(page, language string) []string {
	var blocks []string
	for _, block := range regexp.MustCompile("(?ms)^ *```"+language+"\n(.*?)^ *```").FindAllStringSubmatch(page, -1) {
		blocks = append(blocks, block[1])
	}
	return blocks
}

// manualPages returns the README and the pages in docs.
func manualPages(t *testing.T) map[string]string {
	t.Helper()
	pages := projectFiles(t, ".md")
	maps.DeleteFunc(pages, func(name, _ string) bool { return name != "README.md" && path.Dir(name) != "docs" })
	return pages
}

// plainLines drops indentation, alignment, empty lines and the checkout's markers. Each line stands between two line breaks.
func plainLines(code string) string {
	var plain strings.Builder
	for line := range strings.Lines(code) {
		if words := strings.Fields(strings.TrimSuffix(strings.TrimSpace(line), "// rl")); len(words) > 0 {
			plain.WriteString("\n" + strings.Join(words, " ") + "\n")
		}
	}
	return plain.String()
}

// isExcerpt reports whether source has the block's lines in order, with others between them only where a line is "...".
// A block that shows an argument may leave out the comma after it.
func isExcerpt(block, source string) bool {
	has := func(lines string) bool {
		rest, found := plainLines(source), true
		for part := range strings.SplitSeq(lines, "\n...\n") {
			if _, rest, found = strings.Cut(rest, part); !found {
				break
			}
		}
		return found
	}
	lines := plainLines(block)
	return lines != "" && (has(lines) || has(strings.TrimSuffix(lines, "\n")+",\n"))
}

func TestExcerptHasWholeLinesInOrderAndMarksItsGaps(t *testing.T) {
	t.Parallel()
	const source = "a :=   1 // rl\n\n\tb(\n\t\tc,\n\t)\nd()\n"
	for block, want := range map[string]bool{
		"a := 1\nb(": true, "a := 1\n...\nd()": true, "c": true,
		"a := 1\nd()": false, "d()\n...\na := 1": false, "d()\n...\nd()": false, "a :=": false, "1": false, "c\n)": false, "": false,
	} {
		if isExcerpt(block, source) != want {
			t.Errorf("%q is an excerpt: %t, want %t", block, !want, want)
		}
	}
}

// exampleSources returns the example programs and the files of Example functions, and checks that the tests run each.
func exampleSources(t *testing.T) []string {
	t.Helper()
	files := projectFiles(t, ".go")
	testHas := func(folder, text string) bool {
		for name, source := range files {
			if path.Dir(name) == folder && strings.HasSuffix(name, "_test.go") && strings.Contains(source, text) {
				return true
			}
		}
		return false
	}
	var sources []string
	for name, source := range files {
		switch folder := path.Dir(name); {
		case path.Base(name) == "example_test.go":
			for _, example := range declaredExample.FindAllStringSubmatch(source, -1) {
				if !strings.Contains(example[0], "// Output:") && !testHas(folder, "\t"+example[1]+"()\n") {
					t.Errorf("%s: %s has no output to check, and no test calls it", name, example[1])
				}
			}
		case path.Base(name) == "main.go" && strings.HasPrefix(name, "examples/"):
			if !testHas(folder, "func Test") && !testHas("integration", "examples/"+strings.Split(name, "/")[1]) {
				t.Errorf("no test runs %s", name)
			}
		default:
			continue
		}
		sources = append(sources, source)
	}
	return sources
}

func TestManualsGoCodeIsFromExamplesThatRun(t *testing.T) {
	t.Parallel()
	sources, blocks := exampleSources(t), 0
	for name, page := range manualPages(t) {
		for _, block := range codeBlocks(page, "go") {
			blocks++
			if !slices.ContainsFunc(sources, func(source string) bool { return isExcerpt(block, source) }) {
				t.Errorf("%s has code that is in no example program or example_test.go:\n%s", name, block)
			}
		}
	}
	if blocks == 0 {
		t.Error("found no Go code")
	}
}

func TestManualsAgreementsParseAndLintClean(t *testing.T) {
	t.Parallel()
	pages := manualPages(t)
	for name, page := range pages {
		for _, block := range codeBlocks(page, "yaml") {
			if !agreementKey.MatchString(block) {
				continue
			}
			if _, err := registry.Parse(name, []byte(block)); err != nil {
				t.Errorf("%v, in:\n%s", err, block)
			} else if report, err := lint.Run([]lint.File{{Name: name, Data: []byte(block)}}); err != nil || len(report.Findings) > 0 {
				t.Errorf("%s: lint gives %v and the error %v, in:\n%s", name, report.Findings, err, block)
			}
		}
	}

	files := projectFiles(t, "agreements.yaml")
	for name, example := range map[string]string{"docs/providers.md": "stripe", "docs/webhooks.md": "webhook", "docs/checkout.md": "checkout"} {
		// A page may leave out the example's first steps.
		block := strings.Replace(codeBlocks(pages[name], "yaml")[0], "steps:\n", "steps:\n...\n", 1)
		if !isExcerpt(block, files["examples/"+example+"/agreements.yaml"]) {
			t.Errorf("%s does not show the agreement of examples/%s", name, example)
		}
	}
}
