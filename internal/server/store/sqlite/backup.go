package sqlite

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/retryledger/retryledger/internal/server/store/schema"
)

// Backup copies the ledger at path, as of one moment, to a new file that only
// its owner can read. It holds up no server, and migrates nothing.
func Backup(ctx context.Context, path, target string) error {
	path, err := filepath.Abs(path)
	if err != nil {
		return err
	}
	if target, err = filepath.Abs(target); err != nil {
		return err
	}
	if _, err := os.Stat(path); err != nil {
		return err
	}
	// SQLite would apply a log that an earlier database left under that name.
	for _, name := range []string{target, target + "-wal"} {
		if _, err := os.Lstat(name); err == nil {
			return fmt.Errorf("%s exists already, and was left as it is", name)
		}
	}
	db, err := pool(fileURL(path), 1)
	if err != nil {
		return err
	}
	defer db.Close()
	if err := db.QueryRowContext(ctx, schema.SelectState).Scan(new(int), new(int)); err != nil {
		return fmt.Errorf("%s cannot be read as a ledger: %w", path, err)
	}

	// The copy gets its name only once it is whole and on disk.
	folder, err := os.Open(filepath.Dir(target))
	if err != nil {
		return err
	}
	defer folder.Close()
	partial, err := os.CreateTemp(folder.Name(), filepath.Base(target)+".partial-")
	if err != nil {
		return err
	}
	defer os.Remove(partial.Name())
	_, err = db.ExecContext(ctx, "VACUUM INTO ?", partial.Name())
	if err := errors.Join(err, partial.Sync(), partial.Close()); err != nil {
		return err
	}
	if err := os.Rename(partial.Name(), target); err != nil {
		return err
	}
	return folder.Sync()
}
