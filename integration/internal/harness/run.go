// Package harness runs the real retryledger binary, and other programs, for tests.
//
// It needs no TestMain. Every child ends with its test, and neither a child nor
// a file of the harness outlives the test binary, however that ends.
package harness

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// Module is the import path of the project's module.
const Module = "github.com/retryledger/retryledger"

// Patience bounds each wait, and is long enough for a loaded machine.
const Patience = time.Minute

// testRun is what the tests of one binary share.
type testRun struct {
	folder string
	// group is the process group that every child joins.
	group int
	// lifeline is never written or closed: it breaks when this process ends.
	lifeline io.WriteCloser
}

// openRun starts two shells that wait for this process to end. The first then
// kills the group of children, itself included, at which the second deletes the folder.
var openRun = sync.OnceValues(func() (*testRun, error) {
	folder, err := os.MkdirTemp("", "retryledger-test-")
	if err != nil {
		return nil, err
	}
	// A group with a paused member gets SIGHUP when it is orphaned.
	killer := exec.Command("sh", "-c", `trap '' HUP; read -r _; kill -s KILL 0`)
	sweeper := exec.Command("sh", "-c", `read -r _; rm -rf -- "$1"`, "sh", folder)
	r := &testRun{folder: folder}
	if r.lifeline, err = killer.StdinPipe(); err != nil {
		return nil, err
	}
	if sweeper.Stdin, err = killer.StdoutPipe(); err != nil {
		return nil, err
	}
	for _, shell := range []*exec.Cmd{killer, sweeper} {
		shell.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
		if err := shell.Start(); err != nil {
			return nil, err
		}
	}
	r.group = killer.Process.Pid
	return r, nil
})

func thisRun(t testing.TB) *testRun {
	t.Helper()
	r, err := openRun()
	Must(t, err)
	return r
}

// Must ends the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Folder is like t.TempDir, but is deleted even if the test binary dies.
func Folder(t testing.TB) string {
	t.Helper()
	folder, err := os.MkdirTemp(thisRun(t).folder, "")
	Must(t, err)
	t.Cleanup(func() { Must(t, os.RemoveAll(folder)) })
	return folder
}

// File writes a file in a new Folder, and returns its path.
func File(t testing.TB, name, text string) string {
	t.Helper()
	file := filepath.Join(Folder(t), name)
	Must(t, os.WriteFile(file, []byte(text), 0o600))
	return file
}

// Binary is the path of the retryledger binary.
func Binary(t testing.TB) string {
	t.Helper()
	return Program(t, "cmd/retryledger")
}

var builds sync.Map // package → func() (string, error)

// Program builds a main package, named from the module's root, once for all
// tests, and returns the path of the binary.
func Program(t testing.TB, pkg string) string {
	t.Helper()
	return build(t, pkg, "", Module+"/"+pkg)
}

// ModuleProgram is [Program] for a main package in a module of its own, named by its folder in the project.
func ModuleProgram(t testing.TB, folder string) string {
	t.Helper()
	root, err := exec.Command("go", "list", "-m", "-f={{.Dir}}", Module).Output()
	Must(t, err)
	return build(t, folder, filepath.Join(strings.TrimSpace(string(root)), folder), "-buildvcs=false", ".")
}

// build runs go build in dir, once for each name.
func build(t testing.TB, name, dir string, args ...string) string {
	t.Helper()
	r := thisRun(t)
	once, _ := builds.LoadOrStore(name, sync.OnceValues(func() (string, error) {
		binary := filepath.Join(r.folder, "bin", name, path.Base(name))
		// Without debug information, linking takes half the time.
		cmd := exec.Command("go", append([]string{"build", "-ldflags=-s -w", "-o", binary}, args...)...)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "GOTMPDIR="+r.folder)
		cmd.SysProcAttr = r.membership()
		if output, err := cmd.CombinedOutput(); err != nil {
			return "", fmt.Errorf("build %s: %w\n%s", name, err, output)
		}
		return binary, nil
	}))
	binary, err := once.(func() (string, error))()
	Must(t, err)
	return binary
}

func (r *testRun) membership() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pgid: r.group}
}

// Eventually polls until check returns nil, and ends the test if Patience runs out first.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Fatalf("after %s: %v", Patience, err)
		}
		time.Sleep(20 * time.Millisecond)
	}
}
