//go:build !linux

package faultrun

import (
	"testing"

	"github.com/retryledger/retryledger/integration/internal/harness"
)

// Only Linux can limit the files of a process that is already running.
func fullDisk(*testing.T, *harness.Server) []fault { return nil }
