package main

import (
	"fmt"
	"strings"
	"testing"
)

func TestOnlyARunWithNoFailureAndNoSkipPasses(t *testing.T) {
	const (
		passes = `{"Action":"output","Package":"p","Test":"TestA","Output":"=== RUN   TestA\n"}
			{"Action":"output","Package":"p","Test":"TestA","Output":"chatter\n"}
			{"Action":"pass","Package":"p","Test":"TestA"}
		`
		speaks = `{"Action":"output","Package":"p","Test":"TestB","Output":"why\n"}` + "\n"
		ok     = `{"Action":"output","Package":"p","Output":"PASS\n"}
			{"Action":"output","Package":"p","Output":"ok  \tp\t1s\n"}
			{"Action":"pass","Package":"p"}
		`
		fails = `{"Action":"fail","Package":"p"}`
	)
	for name, c := range map[string]struct{ in, out, err string }{
		"pass":          {passes + ok, "ok  \tp\t1s\n", "<nil>"},
		"no test files": {passes + ok + `{"Action":"skip","Package":"q"}`, "ok  \tp\t1s\n", "<nil>"},
		"skip":          {passes + speaks + `{"Action":"skip","Package":"p","Test":"TestB"}` + "\n" + ok, "why\nok  \tp\t1s\n", "p skipped TestB"},
		"failure":       {passes + speaks + `{"Action":"fail","Package":"p","Test":"TestB"}` + "\n" + fails, "why\n", "p failed"},
		"timeout":       {passes + speaks + fails, "why\n", "p failed"},
		"build error":   {passes + `{"Action":"build-output","Output":"undefined: x\n"}` + "\n" + fails, "undefined: x\n", "p failed"},
		"cut short":     {passes + speaks, "", "p did not finish"},
		"nothing ran":   {"no such flag", "no such flag\n", "no test passed"},
	} {
		var out strings.Builder
		err := report(strings.NewReader(strings.TrimSpace(c.in)), &out)
		if out.String() != c.out || fmt.Sprint(err) != c.err {
			t.Errorf("%s: printed %q, %v; want %q, %s", name, out.String(), err, c.out, c.err)
		}
	}
}
