package registry_test

import (
	"os"
	"regexp"
	"testing"

	"github.com/retryledger/retryledger/registry"
)

func TestReferenceHasEveryFieldAndItsExamplesParse(t *testing.T) {
	data, err := os.ReadFile("../docs/agreements.md")
	if err != nil {
		t.Fatal(err)
	}
	page := string(data)
	for _, a := range parse(t, readFile(t, "travel.yaml")) {
		for _, c := range registry.Diff(nil, a) {
			if !regexp.MustCompile("\n\\| `" + c.Field + "` \\|").MatchString(page) {
				t.Errorf("no row for %s", c.Field)
			}
		}
	}
	examples := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(page, -1)
	if len(examples) == 0 {
		t.Fatal("no examples found")
	}
	for _, example := range examples {
		parse(t, example[1])
	}
}
