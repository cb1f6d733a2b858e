package pgtest

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
)

// Need returns the path of a program. Without it, the test is Missing something.
func Need(t testing.TB, program string) string {
	t.Helper()
	path, err := Find(program)
	if err != nil {
		Missing(t, program, "it is not installed")
	}
	return path
}

// Find looks for a program on PATH, then where distributions keep servers.
func Find(program string) (string, error) {
	path, err := exec.LookPath(program)
	if err == nil {
		return path, nil
	}
	for _, folders := range []string{"/usr/lib/postgresql/*/bin", "/usr/pgsql-*/bin", "/opt/homebrew/opt/postgresql*/bin", "/usr/sbin"} {
		if paths, _ := filepath.Glob(filepath.Join(folders, program)); len(paths) > 0 {
			// The newest version: 15 is longer than 9.
			return slices.MaxFunc(paths, func(a, b string) int { return cmp.Or(cmp.Compare(len(a), len(b)), cmp.Compare(a, b)) }), nil
		}
	}
	return "", err
}

var mentioned sync.Map

// Missing skips a test for want of something, or fails it when StrictVar is 1.
func Missing(t testing.TB, what, why string) {
	t.Helper()
	if os.Getenv(StrictVar) == "1" {
		t.Fatalf("this test needs %s, but %s (%s=1 allows no skips)", what, why, StrictVar)
	}
	reason := fmt.Sprintf("tests that need %s, because %s; `make test` sets that up and runs them", what, why)
	if _, done := mentioned.LoadOrStore(what, true); !done && !testing.Verbose() {
		pkg := strings.TrimSuffix(filepath.Base(os.Args[0]), ".test")
		mention(fmt.Sprintf("skip\t%s: %s\n", pkg, reason))
	}
	t.Skip("skipping " + reason)
}

// mention writes to the go command's own standard error, or else the terminal,
// because without -v it discards all that a passing package prints.
func mention(line string) {
	for _, path := range []string{goStderr(), "/dev/tty"} {
		if out, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0); err == nil {
			defer out.Close()
			fmt.Fprint(out, line)
			return
		}
	}
	fmt.Fprint(os.Stderr, line)
}

// goStderr is a path to the standard error of the go command that runs this test, or "".
func goStderr() string {
	parent := fmt.Sprintf("/proc/%d/", os.Getppid())
	if name, _ := os.ReadFile(parent + "comm"); string(name) != "go\n" {
		return ""
	}
	stdout, _ := os.Stat(parent + "fd/1")
	stderr, err := os.Stat(parent + "fd/2")
	if err != nil || stderr.Mode().IsRegular() && os.SameFile(stdout, stderr) {
		return "" // go's next line would overwrite ours
	}
	return parent + "fd/2"
}
