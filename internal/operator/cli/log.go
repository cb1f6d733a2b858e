package cli

import (
	"io"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/spf13/pflag"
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

// logFlags are the flags of a command that keeps a log.
type logFlags struct{ format, level string }

func addLogFlags(flags *pflag.FlagSet) *logFlags {
	f := new(logFlags)
	flags.StringVar(&f.format, "log-format", "text", "the log's `FORMAT`: text or json")
	flags.StringVar(&f.level, "log-level", "info", "the least `LEVEL` to log: debug, info, warn or error")
	return f
}

func (f *logFlags) logger(w io.Writer) (*slog.Logger, error) {
	var level slog.Level
	if level.UnmarshalText([]byte(f.level)) != nil {
		return nil, wrongCall("--log-level must be debug, info, warn or error, not %q", f.level)
	}
	options := &slog.HandlerOptions{Level: level}
	switch strings.ToLower(f.format) {
	case "text":
		return slog.New(slog.NewTextHandler(w, options)), nil
	case "json":
		return slog.New(slog.NewJSONHandler(w, options)), nil
	}
	return nil, wrongCall("--log-format must be text or json, not %q", f.format)
}
