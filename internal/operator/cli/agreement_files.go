package cli

import (
	"encoding/csv"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
)

// agreementFiles is what some files hold together.
type agreementFiles struct {
	texts      [][]byte
	agreements []*pb.Agreement
	fileOf     map[string]string
}

// readAgreementsFlag reads what the values of --agreements name. A value that is no path is a list with commas.
func readAgreementsFlag(values []string) (agreementFiles, error) {
	var names []string
	for _, value := range values {
		list, err := csv.NewReader(strings.NewReader(value)).Read()
		switch {
		case value == "":
		case exists(value) || err != nil:
			names = append(names, value)
		default:
			for _, name := range list {
				if !exists(name) {
					name = strings.TrimSpace(name)
				}
				if _, err := os.Lstat(name); err != nil && len(list) > 1 {
					return agreementFiles{}, fmt.Errorf("--agreements: %q is neither a path nor a list of paths: %w", value, err)
				}
				names = append(names, name)
			}
		}
	}
	files, err := readAgreements(names, os.ReadFile)
	if err != nil {
		err = fmt.Errorf("--agreements: %w", err)
	}
	return files, err
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// readAgreements reads files and folders as one set of agreements, or returns the mistakes of all of them.
func readAgreements(names []string, read func(string) ([]byte, error)) (agreementFiles, error) {
	paths, err := findAgreements(names)
	errs, fileOf := []error{err}, map[string]string{}
	files := agreementFiles{fileOf: fileOf}
	for _, path := range paths {
		text, err := read(path)
		var agreements []*pb.Agreement
		if err == nil {
			agreements, err = registry.Parse(inputName(path), text)
		}
		files.texts, errs = append(files.texts, text), append(errs, err)
		for _, a := range agreements {
			if first, twice := fileOf[a.GetStep()]; twice {
				errs = append(errs, fmt.Errorf("step %s is in both %s and %s", a.GetStep(), first, inputName(path)))
				continue
			}
			files.agreements, fileOf[a.GetStep()] = append(files.agreements, a), inputName(path)
		}
	}
	return files, errors.Join(errs...)
}

// conflicts is for files whose steps are all to be in force. Those of serve may name one that has since been retired.
func (f agreementFiles) conflicts() error {
	err := registry.Conflicts(f.agreements)
	problems, _ := errors.AsType[registry.Problems](err)
	for i := range problems {
		problems[i].File = f.fileOf[problems[i].Step]
	}
	return err
}

// findAgreements puts each folder's files in its place, and names no file twice.
func findAgreements(names []string) ([]string, error) {
	var (
		paths []string
		errs  []error
	)
	for _, name := range names {
		if !isFolder(name) {
			paths = append(paths, name)
			continue
		}
		search := fileSearch{skips: hidden, wants: namedAsAgreements, seen: realPaths{}}
		search.folder(name)
		err := errors.Join(search.errs...)
		if err == nil && len(search.found) == 0 {
			// A volume that failed to mount must not pass for "nothing to guard", or for "no drift".
			err = fmt.Errorf("the folder %s holds no .yaml, .yml or .json file, hidden ones aside", name)
		}
		paths, errs = append(paths, search.found...), append(errs, err)
	}
	seen := realPaths{}
	return slices.DeleteFunc(paths, func(path string) bool { return !seen.isNew(path) }), errors.Join(errs...)
}

// hidden covers editors' files, and the folders in which Kubernetes keeps a ConfigMap's versions, old ones too.
func hidden(name string) bool { return strings.HasPrefix(name, ".") }

func namedAsAgreements(path string) bool {
	return slices.Contains([]string{".yaml", ".yml", ".json"}, strings.ToLower(filepath.Ext(path)))
}
