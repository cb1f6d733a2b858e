package sqlite

import (
	"bytes"
	"context"
	"database/sql"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/testkit/storetest"
)

func openAt(t *testing.T, path string, options Options) *Store {
	t.Helper()
	s, err := Open(t.Context(), path, options)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = s.Close() })
	return s
}

func newPath(t *testing.T) string { return filepath.Join(t.TempDir(), "ledger.db") }

func TestFile(t *testing.T) {
	t.Parallel()
	storetest.Run(t, func(t *testing.T) store.Store { return openAt(t, newPath(t), Options{}) })
	storetest.RunShared(t, func(t *testing.T) storetest.Database {
		path := newPath(t)
		return storetest.Database{
			Open: func() (store.Store, error) { return Open(t.Context(), path, Options{}) },
			Exec: func(text string) {
				db, err := pool(fileURL(path), 1)
				if err != nil {
					t.Fatal(err)
				}
				defer db.Close()
				if _, err := db.Exec(text); err != nil {
					t.Fatal(err)
				}
			},
		}
	})
}

func TestMemory(t *testing.T) {
	t.Parallel()
	storetest.Run(t, func(t *testing.T) store.Store { return openAt(t, Memory, Options{}) })
}

func TestClockCanBeReplaced(t *testing.T) {
	t.Parallel()
	s := openAt(t, Memory, Options{Now: func() time.Time { return storetest.At(7) }})
	if got := s.Now(); !got.Equal(storetest.At(7)) {
		t.Errorf("Now = %v, want %v", got, storetest.At(7))
	}
}

func TestCommitsAreSynced(t *testing.T) {
	t.Parallel()
	var mode, level string
	err := openAt(t, newPath(t), Options{}).writer.QueryRow("SELECT * FROM pragma_journal_mode, pragma_synchronous").Scan(&mode, &level)
	if mode != "wal" || level != "2" {
		t.Errorf("journal_mode = %s, synchronous = %s, %v; want wal and 2 (FULL)", mode, level, err)
	}
}

func TestReadersDoNotWaitForTheWriter(t *testing.T) {
	t.Parallel()
	s := openAt(t, newPath(t), Options{})
	storetest.Apply(t, s, storetest.Insert(1))
	err := s.write(t.Context(), func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, "DELETE FROM retryledger_operations")
		if rows, err := s.List(ctx, store.Query{}); len(rows) != 1 {
			t.Errorf("during a write, List = %d rows, %v; want the committed row", len(rows), err)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestFileIsPrivateAndNamedAsGiven(t *testing.T) {
	t.Parallel()
	if runtime.GOOS == "windows" {
		t.Skip("Windows has neither such names nor such modes")
	}
	path := filepath.Join(t.TempDir(), "a b?mode=memory#%41é.db")
	storetest.Apply(t, openAt(t, path, Options{}), storetest.Insert(1))
	for _, name := range []string{path, path + "-wal"} {
		info, err := os.Stat(name)
		if err != nil {
			t.Fatal(err)
		}
		if info.Size() == 0 || info.Mode().Perm() != 0o600 {
			t.Errorf("%s has %d bytes and mode %v", name, info.Size(), info.Mode())
		}
	}
}

func TestBadPathIsExplained(t *testing.T) {
	t.Parallel()
	for path, want := range map[string]string{
		"":          "path is empty",
		t.TempDir(): "is a folder",
		filepath.Join(t.TempDir(), "absent", "ledger.db"): "absent does not exist",
	} {
		if _, err := Open(t.Context(), path, Options{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Open(%q) = %v, want %q", path, err, want)
		}
	}
}

func TestOtherFileIsRefusedAndLeftAlone(t *testing.T) {
	t.Parallel()
	for _, size := range []int{1, 100, 8192} {
		path, content := newPath(t), bytes.Repeat([]byte("x"), size)
		if err := os.WriteFile(path, content, 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := Open(t.Context(), path, Options{}); err == nil || !strings.Contains(err.Error(), "not a SQLite database") {
			t.Errorf("%d bytes: Open = %v", size, err)
		}
		if after, err := os.ReadFile(path); !bytes.Equal(after, content) {
			t.Errorf("%d bytes: the file changed (%v)", size, err)
		}
	}
}
