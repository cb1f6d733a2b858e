package main

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// This file reads Linux's /proc. Elsewhere its figures are 0.

const (
	inCallers = iota
	inService
	inLedger
	inDatabase
)

var parts = [...]string{inCallers: "callers", inService: "service", inLedger: "ledger", inDatabase: "database"}

// usage is the processor time of each part, in microseconds.
type usage [len(parts)]float64

// perOperation is what was used since before, for each of so many operations.
func (u usage) perOperation(before usage, operations int) usage {
	for part := range u {
		u[part] = (u[part] - before[part]) / float64(max(operations, 1))
	}
	return u
}

// usage adds up this process and its descendants. Those that have no role are the database's.
func (l *lab) usage() (total usage) {
	const microsecondsPerTick = 10_000
	parents, used := map[int]int{}, map[int]float64{}
	paths, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, path := range paths {
		stat, _ := os.ReadFile(path)
		fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
		if len(fields) < 15 {
			continue
		}
		pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
		parents[pid], _ = strconv.Atoi(fields[1])
		for _, field := range fields[11:15] { // user and system time, its own and its ended children's
			ticks, _ := strconv.ParseFloat(field, 64)
			used[pid] += ticks * microsecondsPerTick
		}
	}
	self := os.Getpid()
	for pid, microseconds := range used {
		ancestor := pid
		for ancestor != self && ancestor != 0 {
			ancestor = parents[ancestor]
		}
		switch role := l.roles[pid]; {
		case ancestor != self:
		case pid == self:
			total[inCallers] += microseconds
		case role == ledgerRole:
			total[inLedger] += microseconds
		case role != "":
			total[inService] += microseconds
		default:
			total[inDatabase] += microseconds
		}
	}
	return total
}

// peakMemory is the most that a process has held, in MB.
func peakMemory(pid int) float64 {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	var kB float64
	_, _ = fmt.Sscan(rest, &kB)
	return kB * 1024 / 1e6
}
