package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// The table matches text, so an edit elsewhere can outdate it long before anyone runs it.
func TestEveryMutationStillAppliesAndNamesTestsThatExist(t *testing.T) {
	t.Chdir("../../..")
	for _, m := range mutations {
		if _, err := m.apply(); err != nil {
			t.Errorf("%s: %v", m.name, err)
		}
		for _, killer := range m.killers {
			if !declared(t, killer) {
				t.Errorf("%s: %s has no %s", m.name, killer.pkg, killer.name)
			}
		}
	}
}

func declared(t *testing.T, killer test) bool {
	t.Helper()
	files, err := filepath.Glob(filepath.Join(killer.pkg, "*_test.go"))
	if err != nil {
		t.Fatal(err)
	}
	return slices.ContainsFunc(files, func(file string) bool {
		source, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		return strings.Contains(string(source), "\nfunc "+killer.name+"(")
	})
}

func TestOnlyAFailingTestCatchesAMutation(t *testing.T) {
	t.Chdir(t.TempDir())
	for name, text := range map[string]string{
		"go.mod":       "module rule\n",
		"rule.go":      "package rule\n\nconst limit, spare = 3, 7\n",
		"rule_test.go": "package rule\n\nimport \"testing\"\n\nfunc TestLimit(t *testing.T) {\n\tif limit != 3 {\n\t\tt.Fail()\n\t}\n}\n",
	} {
		if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	killers := []test{{pkg: ".", name: "TestLimit"}}
	if err := (mutation{"limit", "rule.go", "3", "4", killers}).try(); err != nil {
		t.Errorf("a caught mutation gave %v", err)
	}
	for want, m := range map[string]mutation{
		"survives":          {"spare", "rule.go", "7", "8", killers},
		"no longer applies": {"gone", "rule.go", "5", "6", killers},
		"gave no verdict":   {"does not compile", "rule.go", "3", "(", killers},
		"names no test":     {"untested", "rule.go", "3", "4", nil},
	} {
		if err := m.try(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", m.name, err, want)
		}
	}
	if err := checkKillers([]mutation{{killers: []test{{pkg: ".", name: "TestRenamed"}}}}); err == nil {
		t.Error("a test that does not exist counted as passing")
	}
}
