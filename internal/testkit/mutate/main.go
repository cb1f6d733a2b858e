// Command mutate shows that the tests can fail. It breaks one rule at a time,
// through go test's -overlay flag, so that no file changes, and requires each
// test named for the rule to fail. Run it from the module's root:
//
//	go run ./internal/testkit/mutate [-only REGEXP]
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// mutation breaks one rule by replacing text that occurs once in a file.
type mutation struct {
	// name starts with the guarantee that it breaks.
	name string
	// file is a path from the module's root.
	file     string
	old, new string
	// killers must each pass without the mutation, and fail with it.
	killers []test
}

// test names a top-level test, and its package as a path from the module's root.
type test struct {
	pkg, name string
	// flag, if there is one, goes to the test binary.
	flag string
}

func main() {
	only := flag.String("only", "", "apply only the mutations whose names match this regular expression")
	flag.Parse()
	if err := run(*only); err != nil {
		fmt.Fprintln(os.Stderr, "mutate:", err)
		os.Exit(1)
	}
}

func run(only string) error {
	pattern, err := regexp.Compile(only)
	if err != nil {
		return err
	}
	chosen := slices.DeleteFunc(slices.Clone(mutations), func(m mutation) bool { return !pattern.MatchString(m.name) })
	if len(chosen) == 0 {
		return fmt.Errorf("no mutation's name matches %q", only)
	}
	if err := checkKillers(chosen); err != nil {
		return err
	}
	var failures []error
	for _, m := range chosen {
		fmt.Println(m.name)
		if err := m.try(); err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", m.name, err))
		}
	}
	if len(failures) == 0 {
		fmt.Printf("all %d mutations were caught\n", len(chosen))
	}
	return errors.Join(failures...)
}

// checkKillers makes sure that a failure will be the mutation's doing.
func checkKillers(chosen []mutation) error {
	passed := map[test]bool{}
	for _, m := range chosen {
		for _, t := range m.killers {
			if passed[t] {
				continue
			}
			if output, err := t.run(); err != nil || !strings.Contains(output, "--- PASS: "+t.name+" ") {
				return fmt.Errorf("%s in %s does not pass as the code stands:\n%s", t.name, t.pkg, output)
			}
			passed[t] = true
		}
	}
	return nil
}

var violation = regexp.MustCompile(`seed \d+ breaks .*`)

func (m mutation) try() error {
	if len(m.killers) == 0 {
		return errors.New("it names no test")
	}
	dir, err := os.MkdirTemp("", "mutate")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	overlay, err := m.writeOverlay(dir)
	if err != nil {
		return err
	}
	for _, t := range m.killers {
		output, err := t.run("-overlay", overlay)
		switch {
		case err == nil:
			return fmt.Errorf("it survives %s", t.name)
		case !strings.Contains(output, "--- FAIL: "+t.name+" "):
			return fmt.Errorf("%s gave no verdict (%w):\n%s", t.name, err, output)
		case (t == model || t == simulation) && !violation.MatchString(output):
			return errors.New("the simulation covered less, but found no violation")
		}
		fmt.Println("\tcaught by", strings.TrimSpace(t.name+" "+violation.FindString(output)))
	}
	return nil
}

// apply returns the text of the mutated file.
func (m mutation) apply() (string, error) {
	source, err := os.ReadFile(m.file)
	if err != nil {
		return "", err
	}
	if n := strings.Count(string(source), m.old); n != 1 {
		return "", fmt.Errorf("it no longer applies: %s holds %q %d times, not once", m.file, m.old, n)
	}
	return strings.Replace(string(source), m.old, m.new, 1), nil
}

// writeOverlay puts the mutated file in dir, and returns the path to give to -overlay.
func (m mutation) writeOverlay(dir string) (string, error) {
	text, err := m.apply()
	if err != nil {
		return "", err
	}
	mutated, overlay := filepath.Join(dir, "mutated.go"), filepath.Join(dir, "overlay.json")
	index, err := json.Marshal(struct{ Replace map[string]string }{map[string]string{m.file: mutated}})
	return overlay, errors.Join(err,
		os.WriteFile(mutated, []byte(text), 0o600),
		os.WriteFile(overlay, index, 0o600))
}

func (t test) run(flags ...string) (string, error) {
	args := append([]string{"test", "-v", "-vet=off", "-count=1", "-run", "^" + t.name + "$"}, flags...)
	args = slices.Concat(args, []string{"./" + t.pkg}, strings.Fields(t.flag))
	output, err := exec.Command("go", args...).CombinedOutput()
	return string(output), err
}
