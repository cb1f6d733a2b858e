package cli

import (
	"errors"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/retryledger/retryledger/internal/operator/lint"
)

// lintFiles reads the named files, and then the configuration in the named folders.
func lintFiles(cmd *cobra.Command, names []string) ([]lint.File, error) {
	search := fileSearch{skips: func(name string) bool { return name == ".git" || name == "node_modules" }, wants: lint.Opens, seen: realPaths{}}
	var (
		files   []lint.File
		folders []string
		errs    []error
	)
	for _, name := range names {
		if isFolder(name) {
			folders = append(folders, name)
			continue
		}
		data, err := readInput(cmd, name)
		search.seen.isNew(name)
		files, errs = append(files, lint.File{Name: inputName(name), Data: data}), append(errs, err)
	}
	for _, folder := range folders {
		search.folder(folder)
	}
	for _, path := range search.found {
		data, err := readStart(path, lint.MaxFileSize+1)
		files, errs = append(files, lint.File{Name: path, Data: data, InFolder: true}), append(errs, err)
	}
	return files, errors.Join(append(errs, search.errs...)...)
}

func readStart(name string, size int64) ([]byte, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, size))
}
