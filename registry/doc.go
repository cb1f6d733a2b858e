// Package registry reads, checks, compares and describes agreements, and keeps
// the hash chain of a workflow's thread. It does no I/O.
package registry
