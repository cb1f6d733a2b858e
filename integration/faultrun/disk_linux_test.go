package faultrun

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/retryledger/retryledger/integration/internal/harness"
)

// fullDisk makes every write to a file fail in the server's process.
func fullDisk(t *testing.T, server *harness.Server) []fault {
	var usual unix.Rlimit
	harness.Must(t, unix.Getrlimit(unix.RLIMIT_FSIZE, &usual))
	limit := func(bytes uint64) {
		// The ID of a process that has ended is no longer ours to use.
		if !server.Exited() {
			harness.Must(t, unix.Prlimit(server.PID(), unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: bytes, Max: usual.Max}, nil))
		}
	}
	return []fault{{"fail SQLite's writes to disk", func() func() {
		limit(0)
		return func() { limit(usual.Cur) }
	}}}
}
