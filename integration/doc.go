// Package integration tests retryledger as real processes, on real sockets and
// real databases. It holds only tests.
package integration
