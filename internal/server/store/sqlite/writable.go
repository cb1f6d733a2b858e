package sqlite

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
)

// spareBytes is room for a few commits.
const spareBytes = 128 << 10

// CheckWrite implements store.Store. It commits the file's header, unchanged.
func (s *Store) CheckWrite(ctx context.Context) error {
	var path string
	err := s.write(ctx, func(ctx context.Context, tx *sql.Tx) error {
		var version int
		err := tx.QueryRowContext(ctx, `SELECT file, user_version FROM pragma_database_list, pragma_user_version WHERE name = 'main'`).Scan(&path, &version)
		if err == nil {
			_, err = tx.ExecContext(ctx, fmt.Sprint("PRAGMA user_version = ", version))
		}
		return err
	})
	if err != nil || path == "" {
		return err
	}
	return checkSpace(path)
}

// checkSpace writes a new file beside the database. On a full disk, small commits still fit in the log's own room.
func checkSpace(database string) error {
	file, err := os.CreateTemp(filepath.Dir(database), filepath.Base(database)+"-space-*")
	if errors.Is(err, syscall.ENOSPC) {
		return err
	} else if err != nil {
		return nil //nolint:nilerr // SQLite's own files are there already, so a commit needs no new one.
	}
	_, err = file.Write(make([]byte, spareBytes))
	return errors.Join(err, file.Close(), os.Remove(file.Name()))
}
