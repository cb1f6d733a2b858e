package spool

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// The budgets are the process's, so no test here is parallel.

func random(size int) []byte {
	data := make([]byte, size)
	rand.Read(data)
	return data
}

// use takes n of a budget for the test, and checks that the test gives back whatever else it took.
func use(t *testing.T, a *account, n int64) {
	a.Add(n)
	t.Cleanup(func() {
		if left := a.Add(-n); left != 0 {
			t.Errorf("%d of a budget were not given back", left)
		}
	})
}

func admit(data []byte) (*Spool, error) {
	s := new(Spool)
	return s, s.Admit(bytes.NewReader(data), int64(len(data)), 1<<30)
}

func wantBody(t *testing.T, s *Spool, want []byte) {
	t.Helper()
	if got, err := io.ReadAll(s.Reader()); err != nil || !bytes.Equal(got, want) {
		t.Errorf("read %d other bytes: %v", len(got), err)
	}
	if err := s.Parse(func(body string) {
		if body != string(want) {
			t.Errorf("Parse lent %d other bytes", len(body))
		}
	}); err != nil {
		t.Error(err)
	}
}

func TestWhatMemoryCannotTakeIsInAnEncryptedFileWithNoName(t *testing.T) {
	folder := t.TempDir()
	t.Setenv("TMPDIR", folder)
	use(t, &memory, maxMemory-smallMemory-100<<10)
	use(t, &disk, 0)
	data := []byte(strings.Repeat("4242 4242 4242 4242 ", 10_000))
	s, err := admit(data)
	if err != nil || len(s.head) == 0 || s.held.disk != int64(len(data)-len(s.head)) {
		t.Fatalf("%d bytes are in memory and %d on disk: %v", len(s.head), s.held.disk, err)
	}
	wantBody(t, s, data)
	if stored, whole := s.Result(); !whole || !bytes.Equal(stored, data) {
		t.Error("the result differs")
	}
	raw, err := io.ReadAll(io.NewSectionReader(s.held.file, 0, s.held.disk))
	if names, _ := os.ReadDir(folder); err != nil || bytes.Contains(raw, []byte("4242 4242")) || len(names) > 0 && runtime.GOOS != "windows" {
		t.Errorf("the file can be read, or is among %v: %v", names, err)
	}
	s.Close()
	if _, err := io.ReadAll(s.Reader()); !errors.Is(err, os.ErrClosed) {
		t.Errorf("reading a closed spool ended with %v", err)
	}
}

func TestFullBudgetRefusesLargeRequestsFirstAndNoReply(t *testing.T) {
	for name, c := range map[string]struct {
		budget       *account
		used         int64
		refusesSmall bool
	}{
		"uploads":       {&uploads, maxUploads, false},
		"half the disk": {&disk, maxDisk/2 + 1, false},
		"all the disk":  {&disk, maxDisk + 1, true},
	} {
		t.Run(name, func(t *testing.T) {
			use(t, &memory, maxMemory)
			use(t, c.budget, c.used)
			if s, err := admit(random(smallSize + 1)); !errors.Is(err, ErrFull) || s.Len() > 0 {
				t.Errorf("a large request ended with %v after %d bytes", err, s.Len())
			}
			s, err := admit(random(smallSize))
			if s.Close(); errors.Is(err, ErrFull) != c.refusesSmall {
				t.Errorf("a small request ended with %v", err)
			}

			data, chunked, reply := random(3*smallSize), new(Spool), new(Spool)
			defer chunked.Close()
			defer reply.Close()
			rest := bytes.NewReader(data)
			if err := errors.Join(chunked.Admit(rest, -1, 1<<30), chunked.Keep(rest, -1, 1<<30)); !errors.Is(err, ErrFull) {
				t.Errorf("a large request of unknown size ended with %v", err)
			}
			wantBody(t, chunked, data)
			if _, err := reply.Write(data); err != nil {
				t.Error(err)
			}
			wantBody(t, reply, data)
		})
	}
}

func TestWithoutFilesEveryReplyThatCanBeStoredIsKept(t *testing.T) {
	t.Setenv("TMPDIR", filepath.Join(t.TempDir(), "missing"))
	use(t, &memory, maxMemoryWithoutFiles)
	data := random(ident.MaxResult)
	last, err := admit(data)
	if err != nil {
		t.Fatal(err)
	}
	defer last.Close()
	wantBody(t, last, data)
	s, err := admit(data)
	if s.Close(); !errors.Is(err, ErrFull) {
		t.Errorf("a request past the limit ended with %v", err)
	}

	reply := new(Spool)
	defer reply.Close()
	if _, err := reply.Write(data); err != nil {
		t.Fatal(err)
	}
	wantBody(t, reply, data)
	if _, err := reply.Write([]byte{0}); err == nil {
		t.Error("a reply too large to store was kept in memory")
	}
}

func TestSpoolThatIsNeverClosedGivesItsShareBack(t *testing.T) {
	if _, err := new(Spool).Write(random(2 * ident.MaxResult)); err != nil || disk.Load() == 0 {
		t.Fatal("nothing was taken:", err)
	}
	for deadline := time.Now().Add(time.Minute); memory.Load()+disk.Load() != 0; runtime.GC() {
		if time.Now().After(deadline) {
			t.Fatal("it was not given back")
		}
	}
}

func TestLargeWorkWaitsItsTurnAndHoldsUpNoSmallWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, entered := newQueue(), make(chan struct{}, 1)
		q.Enter(10 * largeLane)
		go func() {
			q.Enter(smallSize + 1)
			entered <- struct{}{}
		}()
		synctest.Wait()
		if q.Enter(smallSize); len(entered) > 0 {
			t.Error("large work did not wait")
		}
		q.Leave(10 * largeLane)
		<-entered
	})
}
