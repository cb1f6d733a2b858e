package cli

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// fileSearch finds the files in folders, to any depth. It follows links, which fs.WalkDir would silently leave unread.
type fileSearch struct {
	// skips takes the name of a file or a folder, and wants the path of a file.
	skips, wants func(string) bool
	found        []string
	errs         []error
	// seen makes a loop of links end.
	seen realPaths
}

// realPaths tells whether a file has come up before, under any name.
type realPaths map[string]bool

func (seen realPaths) isNew(name string) bool {
	// A path that cannot be resolved cannot be opened either, and is reported then.
	path, _ := filepath.Abs(name)
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	before := seen[path]
	seen[path] = true
	return !before
}

func isFolder(name string) bool {
	info, err := os.Stat(name)
	return name != "-" && err == nil && info.IsDir()
}

func (s *fileSearch) folder(name string) {
	if !s.seen.isNew(name) {
		return
	}
	entries, err := os.ReadDir(name)
	s.errs = append(s.errs, err)
	for _, entry := range entries {
		path := filepath.Join(name, entry.Name())
		switch info, err := os.Stat(path); {
		case s.skips(entry.Name()):
		case errors.Is(err, fs.ErrNotExist) && !s.wants(path): // a link to nothing
		case err != nil:
			s.errs = append(s.errs, err)
		case info.IsDir():
			s.folder(path)
		case info.Mode().IsRegular() && s.wants(path) && s.seen.isNew(path):
			s.found = append(s.found, path)
		}
	}
}
