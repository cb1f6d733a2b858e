package harness

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
)

// release is the commit of the first release.
const release = "1687f6b"

// buildRelease takes the commit, and the folders for its source and its programs.
const buildRelease = `
cd "$(git rev-parse --show-toplevel)"
mkdir "$2"
git archive "$1" | tar -x -C "$2"
cp -R integration/testdata/released "$2/released"
go build -C "$2" -buildvcs=false -ldflags='-s -w' -o "$3/" ./cmd/retryledger ./released/...`

var releasedPrograms = sync.OnceValues(func() (string, error) {
	r, err := openRun()
	if err != nil {
		return "", err
	}
	programs := filepath.Join(r.folder, "released-bin")
	cmd := exec.Command("bash", "-e", "-o", "pipefail", "-c", buildRelease, "bash", release, filepath.Join(r.folder, "released"), programs)
	cmd.Env = append(os.Environ(), "GOTMPDIR="+r.folder)
	cmd.SysProcAttr = r.membership()
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build commit %s, which takes a clone with its history: %w\n%s", release, err, output)
	}
	return programs, nil
})

// Released is the path of a program that is built against the first release,
// once for all tests: "retryledger", or a folder in integration/testdata/released.
func Released(t testing.TB, program string) string {
	t.Helper()
	programs, err := releasedPrograms()
	Must(t, err)
	return filepath.Join(programs, program)
}
