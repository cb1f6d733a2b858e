package pgtest

import (
	"os"
	"os/exec"
	"strings"
	"testing"
)

func TestMissingClusterIsMentionedOrFails(t *testing.T) {
	t.Parallel()
	goTest := func(strict string) (string, error) {
		cmd := exec.Command(Need(t, "go"), "test", "-count=1", "-vet=off", "-run=TestEachSchemaIsPrivateAndDropped", ".")
		cmd.Env = append(os.Environ(), ClusterVar+"=", StrictVar+"="+strict)
		output, err := cmd.CombinedOutput()
		return string(output), err
	}
	if output, err := goTest(""); err != nil || !strings.Contains(output, "skip\tpgtest: tests that need PostgreSQL, because "+ClusterVar) {
		t.Errorf("go test without -v: %v\n%s", err, output)
	}
	if output, err := goTest("1"); err == nil || !strings.Contains(output, "allows no skips") {
		t.Errorf("strict go test: %v\n%s", err, output)
	}
}
