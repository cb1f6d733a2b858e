package cli

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/retryledger/retryledger/internal/operator/lint"
)

// lintFiles reads the named files, and then the configuration in the named folders.
func lintFiles(cmd *cobra.Command, names []string) ([]lint.File, error) {
	search := folderSearch{seen: map[string]bool{}}
	var folders []string
	for _, name := range names {
		if info, err := os.Stat(name); name != "-" && err == nil && info.IsDir() {
			folders = append(folders, name)
			continue
		}
		data, err := readInput(cmd, name)
		search.isNew(name)
		search.add(lint.File{Name: inputName(name), Data: data}, err)
	}
	for _, folder := range folders {
		search.folder(folder)
	}
	return search.files, errors.Join(search.errs...)
}

// folderSearch follows links, which fs.WalkDir would silently leave unread.
type folderSearch struct {
	files []lint.File
	errs  []error
	// seen holds real paths, so that nothing is read twice and a loop of links ends.
	seen map[string]bool
}

func (s *folderSearch) add(file lint.File, err error) {
	s.files, s.errs = append(s.files, file), append(s.errs, err)
}

func (s *folderSearch) isNew(name string) bool {
	// A path that cannot be resolved cannot be opened either, and is reported then.
	path, _ := filepath.Abs(name)
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	seen := s.seen[path]
	s.seen[path] = true
	return !seen
}

func (s *folderSearch) folder(name string) {
	if !s.isNew(name) {
		return
	}
	entries, err := os.ReadDir(name)
	s.errs = append(s.errs, err)
	for _, entry := range entries {
		path := filepath.Join(name, entry.Name())
		switch info, err := os.Stat(path); {
		case entry.Name() == ".git" || entry.Name() == "node_modules":
		case errors.Is(err, fs.ErrNotExist) && !lint.Opens(path): // a link to nothing
		case err != nil:
			s.errs = append(s.errs, err)
		case info.IsDir():
			s.folder(path)
		case info.Mode().IsRegular() && lint.Opens(path) && s.isNew(path):
			data, err := readStart(path, lint.MaxFileSize+1)
			s.add(lint.File{Name: path, Data: data, InFolder: true}, err)
		}
	}
}

func readStart(name string, size int64) ([]byte, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, size))
}
