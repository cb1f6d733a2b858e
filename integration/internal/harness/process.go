package harness

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// shownLines is how much of a child's output a failed test shows.
const shownLines = 40

// routine matches a server's lines about single operations, which would crowd out the rest.
var routine = regexp.MustCompile(`(?m)^time=\S+ level=INFO .* step=.*\n`)

// Process is a child that is killed when its test ends.
type Process struct {
	t                   testing.TB
	cmd                 *exec.Cmd
	stdout, stderr, all output
	exited              chan struct{}
}

// Result is how a process ended.
type Result struct {
	// Status is the exit status, or -1 after a signal.
	Status         int
	Stdout, Stderr string
}

// Start starts a program.
func Start(t testing.TB, program string, args ...string) *Process {
	t.Helper()
	return StartCommand(t, exec.Command(program, args...))
}

// StartCommand starts a command whose Stdin, Dir or Env the caller has set. Env
// is added to this process's environment, less its RETRYLEDGER_ variables.
// With no Dir, the child runs in an empty folder.
func StartCommand(t testing.TB, cmd *exec.Cmd) *Process {
	t.Helper()
	inherited := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "RETRYLEDGER_") })
	cmd.Env = slices.Concat(inherited, []string{"TMPDIR=" + thisRun(t).folder}, cmd.Env)
	return StartIsolated(t, cmd)
}

// StartIsolated is StartCommand with only the Env that the caller has set. It keeps a SysProcAttr too.
func StartIsolated(t testing.TB, cmd *exec.Cmd) *Process {
	t.Helper()
	p := &Process{t: t, cmd: cmd, exited: make(chan struct{})}
	if cmd.Dir == "" {
		cmd.Dir = Folder(t)
	}
	cmd.Env = append([]string{}, cmd.Env...) // nil would inherit
	cmd.Stdout, cmd.Stderr = io.MultiWriter(&p.stdout, &p.all), io.MultiWriter(&p.stderr, &p.all)
	cmd.SysProcAttr = cmp.Or(cmd.SysProcAttr, new(syscall.SysProcAttr))
	cmd.SysProcAttr.Setpgid, cmd.SysProcAttr.Pgid = true, thisRun(t).group
	// A grandchild may hold the output open.
	cmd.WaitDelay = 5 * time.Second
	Must(t, cmd.Start())
	go func() {
		_ = cmd.Wait() // Wait reads the status from cmd
		close(p.exited)
	}()
	t.Cleanup(func() {
		p.Kill()
		if !t.Failed() {
			return
		}
		if lines := strings.Split(strings.TrimSpace(routine.ReplaceAllString(p.Output(), "")), "\n"); lines[0] != "" {
			t.Logf("%s (%s) printed:\n%s", p, cmd.ProcessState, strings.Join(lines[max(0, len(lines)-shownLines):], "\n"))
		}
	})
	return p
}

// String is the command line.
func (p *Process) String() string {
	return strings.Join(append([]string{filepath.Base(p.cmd.Path)}, p.cmd.Args[1:]...), " ")
}

// PID is the process's ID.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Output is all that the process has printed so far, on both streams.
func (p *Process) Output() string { return p.all.String() }

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// Await waits until the output matches a regular expression, and returns the
// match and its groups. The test ends if the process does first.
func (p *Process) Await(pattern string) []string {
	p.t.Helper()
	match, err := p.await(pattern)
	Must(p.t, err)
	return match
}

func (p *Process) await(pattern string) ([]string, error) {
	re := regexp.MustCompile(pattern)
	for deadline := time.Now().Add(Patience); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		exited := p.Exited()
		if match := re.FindStringSubmatch(p.Output()); match != nil {
			return match, nil
		}
		if exited {
			return nil, fmt.Errorf("%s ended without printing %q", p, pattern)
		}
	}
	return nil, fmt.Errorf("%s did not print %q in %s", p, pattern, Patience)
}

// Wait waits for the process to end.
func (p *Process) Wait() Result {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(Patience):
		p.t.Fatalf("%s still runs after %s", p, Patience)
	}
	return Result{Status: p.cmd.ProcessState.ExitCode(), Stdout: p.stdout.String(), Stderr: p.stderr.String()}
}

// Signal sends a signal, unless the process has ended.
func (p *Process) Signal(signal syscall.Signal) {
	p.t.Helper()
	if err := p.cmd.Process.Signal(signal); err != nil && !errors.Is(err, os.ErrProcessDone) {
		p.t.Errorf("signal %s: %v", p, err)
	}
}

// Kill is kill -9, and returns once the process is gone.
func (p *Process) Kill() {
	p.t.Helper()
	p.Signal(syscall.SIGKILL)
	<-p.exited
}

// Terminate sends SIGTERM, and waits for the process to end.
func (p *Process) Terminate() Result {
	p.t.Helper()
	p.Signal(syscall.SIGTERM)
	return p.Wait()
}

// Pause sends SIGSTOP. The process's sockets stay open, and nothing answers on them.
func (p *Process) Pause() { p.Signal(syscall.SIGSTOP) }

// Resume ends a Pause.
func (p *Process) Resume() { p.Signal(syscall.SIGCONT) }

// output is a buffer that is read while a child writes to it.
type output struct {
	mu     sync.Mutex
	buffer bytes.Buffer
}

func (o *output) Write(data []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buffer.Write(data)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buffer.String()
}
