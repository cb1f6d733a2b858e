package spool

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"io"
	"os"
	"runtime"
	"sync"
)

// holding is what a Spool has taken from the budgets, and its file.
type holding struct {
	memory, disk int64
	file         *os.File
	// named means that the file could not be removed while open, as on Windows.
	named bool
	// key is only ever in memory, so the file's blocks are of no use to whoever reads them later.
	key     cipher.Block
	encrypt cipher.Stream

	cleanup  runtime.Cleanup
	released sync.Once
}

func (s *Spool) holding() *holding {
	if s.held == nil {
		s.held = new(holding)
		// A caller that never closes a reply must not use up the budgets.
		s.held.cleanup = runtime.AddCleanup(s, (*holding).release, s.held)
	}
	return s.held
}

func (h *holding) reserve(n int64) bool {
	limit := int64(maxMemory)
	if h.memory+n > smallSize {
		limit -= smallMemory
	}
	if !memory.take(n, limit) {
		return false
	}
	h.memory += n
	return true
}

func (h *holding) overdraw(n int64) {
	memory.Add(n)
	h.memory += n
}

func (h *holding) write(p []byte) (written int, err error) {
	if h.file == nil {
		err = h.create()
	}
	buffer := Buffers.Get()
	defer Buffers.Put(buffer)
	var n int
	for ; err == nil && written < len(p); written += n {
		n = copy(buffer, p[written:])
		h.encrypt.XORKeyStream(buffer[:n], buffer[:n])
		n, err = h.file.Write(buffer[:n])
	}
	disk.Add(int64(written))
	h.disk += int64(written)
	return written, err
}

func (h *holding) create() (err error) {
	var key [32]byte
	rand.Read(key[:])
	if h.key, err = aes.NewCipher(key[:]); err != nil {
		return err
	}
	if h.file, err = os.CreateTemp("", "retryledger-body-"); err != nil {
		return err
	}
	// With no name, the file cannot outlive a crash.
	h.named = os.Remove(h.file.Name()) != nil
	h.encrypt = h.stream()
	return nil
}

// stream needs no nonce, as a key encrypts one file, once.
func (h *holding) stream() cipher.Stream { return cipher.NewCTR(h.key, make([]byte, aes.BlockSize)) }

func (h *holding) reader() io.Reader {
	if h.file == nil {
		return bytes.NewReader(nil)
	}
	return cipher.StreamReader{S: h.stream(), R: io.NewSectionReader(h.file, 0, h.disk)}
}

func (h *holding) release() {
	h.released.Do(func() {
		h.cleanup.Stop()
		memory.Add(-h.memory)
		disk.Add(-h.disk)
		if h.file != nil {
			h.file.Close()
		}
		if h.named {
			_ = os.Remove(h.file.Name())
		}
	})
}
