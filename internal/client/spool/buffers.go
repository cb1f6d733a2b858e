package spool

import (
	"io"
	"sync"
)

// Buffers lends buffers for copying. A stalled copy keeps its own, so they are half the size of io.Copy's.
var Buffers = &bufferPool{sync.Pool{New: func() any { return new(buffer) }}}

type (
	buffer     [16 << 10]byte
	bufferPool struct{ pool sync.Pool }
)

func (p *bufferPool) Get() []byte { return p.pool.Get().(*buffer)[:] }

func (p *bufferPool) Put(b []byte) { p.pool.Put((*buffer)(b)) }

// Copy is [io.Copy] through one of [Buffers].
func Copy(w io.Writer, r io.Reader) error {
	buffer := Buffers.Get()
	defer Buffers.Put(buffer)
	// Without its ReadFrom, w cannot bring a buffer of its own.
	_, err := io.CopyBuffer(struct{ io.Writer }{w}, r, buffer)
	return err
}
