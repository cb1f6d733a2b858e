// Package spool bounds the memory that bodies take in this process.
//
// A body that waits on another party lies in a [Spool], which never waits for room: what memory
// cannot take goes to a file. Work that needs a body whole waits its turn in a [Queue].
package spool

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync/atomic"

	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// ErrFull refuses a request's body.
var ErrFull = errors.New("there is no room for the request's body now")

// Spool holds a body. Its zero value is empty. Once it is written, any number of goroutines may read it.
type Spool struct {
	// The body is head, then what is in the file, then tail. Only a failure of the file makes a tail.
	head, tail []byte
	size       int64
	// held is nil while the Spool has taken nothing from the budgets.
	held    *holding
	fileErr error
	// turn is the size with which [Spool.Result] has entered the queue of results.
	turn atomic.Int64
}

// Write adds to a reply. Its work is done, so no budget refuses it. It
// fails only if the reply is too large to store, and no file can hold it.
func (s *Spool) Write(p []byte) (int, error) {
	if s.Err() == nil {
		s.add(p, ident.MaxResult)
	}
	if err := s.Err(); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Err says why the Spool does not hold all of a reply.
func (s *Spool) Err() error {
	if s.fileErr == nil || s.size <= ident.MaxResult {
		return nil
	}
	return fmt.Errorf("retryledger: hold a large reply: %w", s.fileErr)
}

// Admit adds a request's body, until it ends or the Spool has limit bytes. expected is its
// size, or -1. It may fail with [ErrFull]. With any error, the Spool has all that was read.
func (s *Spool) Admit(r io.Reader, expected, limit int64) error {
	uploading := false
	defer func() {
		if uploading {
			uploads.Add(-1)
		}
	}()
	return s.fill(r, expected, limit, func() bool {
		if max(s.size, expected) <= smallSize {
			return disk.Load() <= maxDisk && s.fitsWithoutFile()
		}
		uploading = uploading || uploads.take(1, maxUploads)
		return uploading && disk.Load() <= maxDisk/2 && s.fitsWithoutFile()
	})
}

// Keep is [Spool.Admit] for a body that may not be refused.
func (s *Spool) Keep(r io.Reader, expected, limit int64) error {
	return s.fill(r, expected, limit, func() bool { return true })
}

func (s *Spool) fill(r io.Reader, expected, limit int64, room func() bool) error {
	buffer := Buffers.Get()
	defer Buffers.Put(buffer)
	for s.size < limit {
		if !room() {
			return ErrFull
		}
		n, err := r.Read(buffer[:min(int64(len(buffer)), limit-s.size)])
		most := expected
		if s.size+int64(n) > expected {
			most = limit
		}
		s.add(buffer[:n], int(min(most, maxMemory)))
		if err == io.EOF {
			break
		} else if err != nil {
			return err
		}
	}
	return nil
}

// fitsWithoutFile lets bodies that have no file stay in memory, up to a point.
func (s *Spool) fitsWithoutFile() bool {
	return s.fileErr == nil || memory.Load()-s.held.memory <= maxMemoryWithoutFiles
}

// add keeps all of p, and lets the head grow to most.
func (s *Spool) add(p []byte, most int) {
	if len(p) == 0 {
		return
	}
	inMemory := s.inMemory()
	if s.size += int64(len(p)); inMemory && s.grow(len(s.head)+len(p), most) {
		s.head = append(s.head, p...)
		return
	}
	if s.fileErr == nil {
		var n int
		n, s.fileErr = s.holding().write(p)
		p = p[n:]
	}
	s.tail = append(s.tail, p...)
	s.held.overdraw(int64(len(p)))
}

func (s *Spool) inMemory() bool { return s.size == int64(len(s.head)) }

// grow makes room in the head, if the budget has it.
func (s *Spool) grow(need, most int) bool {
	if need <= cap(s.head) {
		return true
	}
	size := min(max(need, 2*cap(s.head)), most)
	if size < need || !s.reserve(int64(max(size, freeSize)-max(cap(s.head), freeSize))) {
		return false
	}
	s.head = append(make([]byte, 0, size), s.head...)
	return true
}

func (s *Spool) reserve(n int64) bool { return n == 0 || s.holding().reserve(n) }

// Keeps reports whether something of that size, made from the body, may stay in memory until the Spool is closed.
func (s *Spool) Keeps(size int64) bool {
	return size <= freeSize || size <= smallSize && s.reserve(size)
}

// Len is the size of the body.
func (s *Spool) Len() int64 { return s.size }

// Reader reads the body from its start, until the Spool is closed.
func (s *Spool) Reader() io.Reader {
	head := bytes.NewReader(s.head)
	if s.inMemory() {
		// net/http sends a request's headers together with a body of this type.
		return head
	}
	return ReadCloser{io.MultiReader(head, s.held.reader(), bytes.NewReader(s.tail)), s}
}

// Body is a [Spool.Reader] whose Close closes the Spool.
func (s *Spool) Body() io.ReadCloser { return ReadCloser{s.Reader(), s} }

// Parse lends the whole body to use, in its turn in [Parsing].
func (s *Spool) Parse(use func(body string)) error {
	Parsing.Enter(s.size)
	defer Parsing.Leave(s.size)
	if s.inMemory() {
		use(string(s.head))
		return nil
	}
	var body strings.Builder
	body.Grow(int(s.size))
	if _, err := io.CopyN(&body, s.Reader(), s.size); err != nil {
		return err
	}
	use(body.String())
	return nil
}

// Result is the whole of a reply, unless that is too large to store. It keeps a turn in the queue of results until [Spool.Yield].
func (s *Spool) Result() (body []byte, whole bool) {
	if s.size > ident.MaxResult {
		return nil, false
	}
	if s.Hold(s.size); s.inMemory() {
		return s.head, true
	}
	body = make([]byte, s.size)
	_, err := io.ReadFull(s.Reader(), body)
	return body, err == nil
}

// Hold waits for a turn in the queue of results for a result of that size, unless the Spool has one.
func (s *Spool) Hold(size int64) {
	if s.turn.CompareAndSwap(0, size) {
		results.Enter(size)
	}
}

// Yield ends the Spool's turn in the queue of results. That must come before anything waits on a client.
func (s *Spool) Yield() { results.Leave(s.turn.Swap(0)) }

// Close gives back all that the Spool has taken.
func (s *Spool) Close() error {
	if s.Yield(); s.held != nil {
		s.held.release()
	}
	return nil
}

// ReadCloser reads from one thing and closes another.
type ReadCloser struct {
	io.Reader
	io.Closer
}
