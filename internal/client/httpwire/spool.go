package httpwire

import (
	"bytes"
	"fmt"
	"io"
	"os"

	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// Spool holds a reply's body until the ledger has its outcome: in memory while
// it is small enough to store, and beyond that in a temporary file.
type Spool struct {
	head []byte
	file *os.File
	// named means that the file could not be removed while open, as on Windows.
	named bool
	size  int64
	err   error
}

func (s *Spool) Write(p []byte) (int, error) {
	if s.err != nil {
		return 0, s.err
	}
	n := min(len(p), ident.MaxResult-len(s.head))
	s.head = append(s.head, p[:n]...)
	s.size += int64(len(p))
	if n < len(p) {
		if err := s.spill(p[n:]); err != nil {
			s.err = fmt.Errorf("retryledger: hold a large reply: %w", err)
			return n, s.err
		}
	}
	return len(p), nil
}

func (s *Spool) spill(p []byte) (err error) {
	if s.file == nil {
		if s.file, err = os.CreateTemp("", "retryledger-reply-"); err != nil {
			return err
		}
		// With no name, the file cannot outlive a crash.
		s.named = os.Remove(s.file.Name()) != nil
	}
	_, err = s.file.Write(p)
	return err
}

// Err says why the Spool does not hold all that was written.
func (s *Spool) Err() error { return s.err }

// Len is the number of bytes written.
func (s *Spool) Len() int64 { return s.size }

// Head is the part in memory, and whole says whether that is all.
func (s *Spool) Head() (head []byte, whole bool) { return s.head, s.size == int64(len(s.head)) }

// Reader reads the body from its start. Closing it closes the Spool.
func (s *Spool) Reader() io.ReadCloser {
	var r io.Reader = bytes.NewReader(s.head)
	if s.file != nil {
		r = io.MultiReader(r, io.NewSectionReader(s.file, 0, s.size-int64(len(s.head))))
	}
	return ReadCloser{r, s}
}

// Close frees the file, if there is one.
func (s *Spool) Close() error {
	if s.file == nil {
		return nil
	}
	err := s.file.Close()
	if s.named {
		return os.Remove(s.file.Name())
	}
	return err
}

// ReadCloser reads from one thing and closes another.
type ReadCloser struct {
	io.Reader
	io.Closer
}

// Untouched marks a request's body that nothing can have read before the guard.
type Untouched interface{ Untouched() }
