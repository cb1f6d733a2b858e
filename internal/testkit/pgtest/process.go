package pgtest

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"time"
)

// process is a server that this process started.
type process struct {
	cmd    *exec.Cmd
	log    string
	exited chan struct{}
}

// command prepares a program to run in a folder from newFolder.
func command(folder, program string, args ...string) (*exec.Cmd, error) {
	path, err := Find(program)
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(path, args...)
	cmd.Dir = folder
	return cmd, confine(cmd)
}

func run(folder, program string, args ...string) error {
	cmd, err := command(folder, program, args...)
	if err != nil {
		return err
	}
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", program, err, output)
	}
	return nil
}

// launch starts a server, and waits until ready returns nil.
func launch(ready func() error, folder, program string, args ...string) (*process, error) {
	cmd, err := command(folder, program, args...)
	if err != nil {
		return nil, err
	}
	p := &process{cmd: cmd, log: filepath.Join(folder, program+".log"), exited: make(chan struct{})}
	log, err := os.Create(p.log)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		_ = cmd.Wait() // its log says why it ended
		close(p.exited)
	}()
	if err := p.await(ready); err != nil {
		return nil, errors.Join(err, p.end(os.Kill))
	}
	return p, nil
}

// await polls until check returns nil.
func (p *process) await(check func() error) error {
	deadline := time.After(patience)
	for {
		err := check()
		if err == nil {
			return nil
		}
		select {
		case <-time.After(20 * time.Millisecond):
			continue
		case <-p.exited:
		case <-deadline:
		}
		log, _ := os.ReadFile(p.log)
		return fmt.Errorf("wait for %s: %w\n%s", p.cmd.Path, err, log)
	}
}

// end signals the process and waits for it. A nil process has already ended.
func (p *process) end(signal os.Signal) error {
	if p == nil {
		return nil
	}
	if err := p.cmd.Process.Signal(signal); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	select {
	case <-p.exited:
		return nil
	case <-time.After(patience):
		return errors.Join(fmt.Errorf("%s ignored signal %q", p.cmd.Path, signal), p.cmd.Process.Kill())
	}
}

// newFolder makes a temporary folder that a confined server can write to.
func newFolder() (string, error) {
	folder, err := os.MkdirTemp("", "retryledger-pg-")
	if err != nil {
		return "", err
	}
	return folder, handOver(folder)
}

// freePort picks below the ephemeral range, so that no outgoing connection
// takes the port while its server is down.
func freePort() (port int, err error) {
	for range 100 {
		port = 20000 + rand.IntN(12000)
		var listener net.Listener
		if listener, err = net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", port)); err == nil {
			return port, listener.Close()
		}
	}
	return 0, err
}
