package integration

import (
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/retryledger/retryledger/integration/internal/harness"
)

var (
	// shellCommand is a function's definition, or a line.
	shellCommand = regexp.MustCompile(`(?ms)^\w+\(\) \{.*?^\}$|^[^\n]+$`)
	shellSetting = regexp.MustCompile(`^(export |\w+\(\) \{)`)
	goRun        = regexp.MustCompile(`go run \./\S+`)
	localAddress = regexp.MustCompile(`127\.0\.0\.1:\d+`)
	addressFlag  = regexp.MustCompile(`(-\w+) string\n.*\(default "(127\.0\.0\.1:\d+)"\)`)
)

// manualPage runs the commands of a page from its own text, in order. Only the
// ports and the folder differ from a reader's, and `go run` takes a built program.
type manualPage struct {
	t          *testing.T
	name, text string
	// commands are those that have yet to run. The test fails if any is left.
	commands []string
	// settings are the variables and functions that the page has defined so far.
	settings  string
	folder    string
	env       []string
	addresses map[string]string
}

// openPage reads a page, or only its section under a heading.
func openPage(t *testing.T, name, heading string) *manualPage {
	t.Helper()
	root, err := filepath.Abs("..")
	harness.Must(t, err)
	text, err := os.ReadFile(filepath.Join(root, name))
	harness.Must(t, err)
	p := &manualPage{t: t, name: name, text: string(text), folder: harness.Folder(t), addresses: map[string]string{}}
	if heading != "" {
		_, p.text, _ = strings.Cut(p.text, "# "+heading+"\n")
		p.text, _, _ = strings.Cut(p.text, "\n##")
	}
	for _, block := range codeBlocks(p.text, "sh") {
		p.commands = append(p.commands, shellCommand.FindAllString(block, -1)...)
	}
	harness.Must(t, os.Symlink(filepath.Join(root, "examples"), filepath.Join(p.folder, "examples")))
	p.env = []string{"PATH=" + filepath.Dir(harness.Binary(t)) + ":" + os.Getenv("PATH"), "RETRYLEDGER_SERVER=" + p.address("127.0.0.1:7411")}
	t.Cleanup(func() {
		if len(p.commands) > 0 && !t.Failed() && !t.Skipped() {
			t.Errorf("%s has commands that were not run: %q", name, p.commands)
		}
	})
	return p
}

var (
	firstPort  = rand.Int32N(10000)
	portsTaken atomic.Int32
)

// address stands for one of the page's. A command names a port before anything listens
// on it, so it is from below the range that the system hands out by itself.
func (p *manualPage) address(written string) string {
	for p.addresses[written] == "" {
		addr := "127.0.0.1:" + strconv.Itoa(int(20000+(firstPort+portsTaken.Add(1))%10000))
		if listener, err := net.Listen("tcp", addr); err == nil {
			harness.Must(p.t, listener.Close())
			p.addresses[written] = addr
		}
	}
	return p.addresses[written]
}

// saveAgreement writes the page's agreement into a file, without the text omit.
func (p *manualPage) saveAgreement(file, omit string) {
	p.t.Helper()
	text := strings.Replace(codeBlocks(p.text, "yaml")[0], omit, "", 1)
	harness.Must(p.t, os.WriteFile(filepath.Join(p.folder, file), []byte(text), 0o600))
}

// next takes the page's next command, which must contain part.
func (p *manualPage) next(part string) string {
	p.t.Helper()
	for len(p.commands) > 0 && shellSetting.MatchString(p.commands[0]) {
		p.settings, p.commands = p.settings+p.commands[0]+"\n", p.commands[1:]
	}
	if len(p.commands) == 0 || !strings.Contains(p.commands[0], part) {
		p.t.Fatalf("%s goes on with %q, want a command with %q", p.name, p.commands, part)
	}
	command := p.commands[0]
	p.commands = p.commands[1:]
	return command
}

// quoted returns a command that the page gives within a sentence.
func (p *manualPage) quoted(command string) string {
	p.t.Helper()
	if !strings.Contains(p.text, "`"+command+"`") {
		p.t.Fatalf("%s does not give `%s`", p.name, command)
	}
	return command
}

// shell starts a command, with the default addresses of its programs spelt out so that they can be moved too.
func (p *manualPage) shell(command string) *harness.Process {
	p.t.Helper()
	script := strings.ReplaceAll(p.settings+command, "retryledger serve", "retryledger serve --listen 127.0.0.1:7411 --http 127.0.0.1:7412")
	script = goRun.ReplaceAllStringFunc(script, func(run string) string {
		program := harness.Program(p.t, strings.TrimPrefix(run, "go run ./"))
		usage, err := exec.CommandContext(p.t.Context(), program, "-h").CombinedOutput()
		harness.Must(p.t, err)
		words := "'" + program + "'"
		for _, flag := range addressFlag.FindAllStringSubmatch(string(usage), -1) {
			words += " " + flag[1] + " " + flag[2]
		}
		return words
	})
	cmd := exec.Command("/bin/sh", "-euc", localAddress.ReplaceAllStringFunc(script, p.address))
	cmd.Dir, cmd.Env = p.folder, p.env
	return harness.StartCommand(p.t, cmd)
}

// serve starts a command that keeps running, and waits until it listens.
func (p *manualPage) serve(command string) *harness.Process {
	p.t.Helper()
	server := p.shell("exec " + strings.TrimSuffix(command, " &"))
	server.Await(`msg=serving |listening on `)
	return server
}

// check runs a command to its end, and returns its output. That must match each
// pattern, in which a space stands for any white space.
func (p *manualPage) check(command string, status int, patterns ...string) string {
	p.t.Helper()
	process := p.shell(command)
	if got := process.Wait().Status; got != status {
		p.t.Fatalf("%s: `%s` exits with %d, want %d", p.name, command, got, status)
	}
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?s)" + strings.ReplaceAll(pattern, " ", `\s+`)).MatchString(process.Output()) {
			p.t.Errorf("%s: `%s` did not print %q", p.name, command, pattern)
		}
	}
	return process.Output()
}

// start is serve for the page's next command.
func (p *manualPage) start(part string) *harness.Process {
	p.t.Helper()
	return p.serve(p.next(part))
}

// run is check for the page's next command.
func (p *manualPage) run(part string, status int, patterns ...string) string {
	p.t.Helper()
	return p.check(p.next(part), status, patterns...)
}

// wantPrinted stops a server, and checks how often it has printed a text.
func wantPrinted(t *testing.T, server *harness.Process, text string, times int) {
	t.Helper()
	if server.Terminate(); strings.Count(server.Output(), text) != times {
		t.Errorf("want %q %d times in:\n%s", text, times, server.Output())
	}
}
