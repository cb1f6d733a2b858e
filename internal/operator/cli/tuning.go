package cli

import (
	"io"
	"sync"
	"time"
)

const (
	logDelay = 20 * time.Millisecond
	logBytes = 64 << 10
)

// logBuffer writes whole lines together, so that a line for each attempt is not a system call for each.
type logBuffer struct {
	out io.Writer

	mu    sync.Mutex
	lines []byte
}

func (b *logBuffer) Write(line []byte) (int, error) {
	b.mu.Lock()
	if len(b.lines) == 0 {
		time.AfterFunc(logDelay, b.flush)
	}
	b.lines = append(b.lines, line...)
	full := len(b.lines) >= logBytes
	b.mu.Unlock()
	if full {
		b.flush()
	}
	return len(line), nil
}

func (b *logBuffer) flush() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.lines) > 0 {
		_, _ = b.out.Write(b.lines) // There is nowhere left to report a log that fails.
		b.lines = b.lines[:0]
	}
}
