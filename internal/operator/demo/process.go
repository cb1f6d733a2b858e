package demo

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"slices"
	"sync"
)

// process is a running [ServePayments].
type process struct {
	plain, guarded string

	lines  *bufio.Scanner
	stderr bytes.Buffer
	// kill is kill -9, and returns once the process is gone.
	kill func()
}

func (d *Demo) startPayments(ctx context.Context) (*process, error) {
	args := slices.Concat(d.config.Payments, []string{d.addr(), string(d.journal)})
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	p := new(process)
	cmd.Stderr = &p.stderr
	// Nothing is written to it: it only ends when this process does.
	if _, err := cmd.StdinPipe(); err != nil {
		return nil, err
	}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("start the payments service: %w", err)
	}
	p.lines = bufio.NewScanner(stdout)
	p.kill = sync.OnceFunc(func() {
		// Both fail only to say that the process has ended.
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	d.onClose(func() error {
		p.kill()
		return nil
	})
	if p.plain, err = p.line(); err != nil {
		return nil, err
	}
	p.guarded, err = p.line()
	return p, err
}

// line waits for the next line that the process prints.
func (p *process) line() (string, error) {
	if !p.lines.Scan() {
		p.kill()
		return "", fmt.Errorf("the payments service ended early: %s", bytes.TrimSpace(p.stderr.Bytes()))
	}
	return p.lines.Text(), nil
}
