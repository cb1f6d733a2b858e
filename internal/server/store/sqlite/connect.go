package sqlite

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	driver "modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"
)

const (
	maxReaders = 4
	// busyTimeout is how long to wait for another process's write.
	busyTimeout = 10 * time.Second
	// smallestDatabase is one page of the least size.
	smallestDatabase = 512
)

var errNotDatabase = errors.New("the file is not a SQLite database, and was left as it is")

func (s *Store) connect(ctx context.Context, path string) (err error) {
	if path == Memory {
		s.writer, err = pool(Memory, 1)
		s.readers = s.writer
		return err
	}
	if path == "" {
		return errors.New("the path is empty")
	}
	if path, err = filepath.Abs(path); err != nil {
		return err
	}
	if err := ensureFile(path); err != nil {
		return err
	}
	if s.writer, err = pool(fileURL(path, "synchronous(FULL)", "fullfsync(1)")+"&_txlock=immediate", 1); err != nil {
		return err
	}
	if err := enterWAL(ctx, s.writer); err != nil {
		return err
	}
	s.readers, err = pool(fileURL(path, "query_only(1)"), maxReaders)
	return err
}

func pool(dsn string, size int) (*sql.DB, error) {
	db, err := sql.Open("sqlite", dsn)
	if err != nil {
		return nil, err
	}
	db.SetMaxOpenConns(size)
	db.SetMaxIdleConns(size)
	return db, nil
}

func fileURL(path string, pragmas ...string) string {
	wait := fmt.Sprintf("busy_timeout(%d)", busyTimeout.Milliseconds())
	u := url.URL{
		Scheme:   "file",
		Path:     "/" + strings.TrimPrefix(filepath.ToSlash(path), "/"),
		RawQuery: url.Values{"mode": {"rw"}, "_pragma": append([]string{wait}, pragmas...)}.Encode(),
	}
	return u.String()
}

// creating keeps other Opens out while a new file is open here: closing any
// descriptor of a file drops all the locks that the process holds on it.
var creating sync.Mutex

// ensureFile creates a missing file for its owner alone, since it will hold
// results, and names the mistakes that SQLite reports as "unable to open".
func ensureFile(path string) error {
	creating.Lock()
	defer creating.Unlock()
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	switch {
	case err == nil:
		return file.Close()
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("the folder %s does not exist", filepath.Dir(path))
	case !errors.Is(err, fs.ErrExist):
		return err
	}
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return err
	case info.IsDir():
		return errors.New("it is a folder; give the path of a file")
	case !info.Mode().IsRegular(), info.Size() > 0 && info.Size() < smallestDatabase:
		return errNotDatabase // SQLite would take a one-byte file for an empty one
	}
	return nil
}

// enterWAL retries by itself, because SQLite does not wait for the lock when two
// connections change the journal mode at once.
func enterWAL(ctx context.Context, db *sql.DB) error {
	for deadline := time.Now().Add(busyTimeout); ; time.Sleep(5 * time.Millisecond) {
		var mode string
		err := db.QueryRowContext(ctx, "PRAGMA journal_mode = WAL").Scan(&mode)
		switch {
		case hasCode(err, sqlite3.SQLITE_BUSY) && time.Now().Before(deadline):
			continue
		case hasCode(err, sqlite3.SQLITE_NOTADB):
			return errNotDatabase
		case err == nil && mode != "wal":
			return errors.New("the file system does not support a write-ahead log; use a local disk")
		}
		return err
	}
}

// hasCode matches a primary or an extended result code.
func hasCode(err error, code int) bool {
	e, ok := errors.AsType[*driver.Error](err)
	return ok && (e.Code() == code || e.Code()&0xff == code)
}
