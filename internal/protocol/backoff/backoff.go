// Package backoff computes the pauses between tries.
package backoff

import (
	"crypto/rand"
	"encoding/binary"
	"time"
)

// Doubled is base doubled n times, up to limit.
func Doubled(base time.Duration, n uint32, limit time.Duration) time.Duration {
	if base > limit>>n {
		return limit
	}
	return base << n
}

// JitterFrom is between half of d and d. The same seed gives the same pause on every replica.
func JitterFrom(seed []byte, d time.Duration) time.Duration {
	var draw [8]byte
	copy(draw[:], seed)
	return d - time.Duration(binary.BigEndian.Uint64(draw[:])%uint64(d/2+1))
}

// Jitter is [JitterFrom] a fresh seed. It draws on crypto/rand, which a simulation can seed.
func Jitter(d time.Duration) time.Duration {
	var seed [8]byte
	rand.Read(seed[:])
	return JitterFrom(seed[:], d)
}
