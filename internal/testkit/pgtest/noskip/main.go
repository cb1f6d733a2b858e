// Command noskip reads the output of go test -json, prints it as go test
// ordinarily would, and fails if any test failed or was skipped.
package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
)

func main() {
	if err := report(os.Stdin, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "FAIL:", err)
		os.Exit(1)
	}
}

// event is described by "go doc cmd/test2json".
type event struct {
	Action, Package, Test, Output string
}

func report(in io.Reader, out io.Writer) error {
	var (
		// held is each package's output from the tests that have not passed.
		held   = map[string][]event{}
		passed int
		faults []error
	)
	lines := bufio.NewScanner(in)
	lines.Buffer(nil, 64<<20)
	for lines.Scan() {
		var e event
		if json.Unmarshal(lines.Bytes(), &e) != nil {
			fmt.Fprintln(out, lines.Text())
			continue
		}
		switch ended := e.Action == "pass" || e.Action == "fail" || e.Action == "skip"; {
		case e.Action == "build-output":
			fmt.Fprint(out, e.Output)
		case e.Action == "output" && e.Output != "PASS\n" && !strings.HasPrefix(e.Output, "=== "):
			held[e.Package] = append(held[e.Package], e)
		case ended && e.Test == "":
			for _, line := range held[e.Package] {
				fmt.Fprint(out, line.Output)
			}
			delete(held, e.Package)
			if e.Action == "fail" {
				faults = append(faults, fmt.Errorf("%s failed", e.Package))
			}
		case e.Action == "pass":
			passed++
			held[e.Package] = slices.DeleteFunc(held[e.Package], func(line event) bool { return line.Test == e.Test })
		case e.Action == "skip":
			faults = append(faults, fmt.Errorf("%s skipped %s", e.Package, e.Test))
		}
	}
	for pkg := range held {
		faults = append(faults, fmt.Errorf("%s did not finish", pkg))
	}
	if passed == 0 {
		faults = append(faults, errors.New("no test passed"))
	}
	return errors.Join(append(faults, lines.Err())...)
}
