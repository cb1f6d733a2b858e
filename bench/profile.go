package main

import (
	"os"
	"runtime/pprof"
	"strings"
)

// profile writes a CPU profile to path, and at stop one of the allocations beside it.
func profile(path string) (stop func(), err error) {
	file, err := os.Create(path)
	if err != nil {
		return nil, err
	}
	return func() {
		pprof.StopCPUProfile()
		_ = file.Close()
		if allocs, err := os.Create(strings.TrimSuffix(path, ".pprof") + ".allocs.pprof"); err == nil {
			_ = pprof.Lookup("allocs").WriteTo(allocs, 0)
			_ = allocs.Close()
		}
	}, pprof.StartCPUProfile(file)
}
