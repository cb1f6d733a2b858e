package lint_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/retryledger/retryledger/internal/operator/lint"
	"github.com/retryledger/retryledger/registry"
)

// files names the texts a, b, c and so on.
func files(texts ...string) []lint.File {
	var fs []lint.File
	for i, text := range texts {
		fs = append(fs, lint.File{Name: "abcdef"[i : i+1], Data: []byte(text)})
	}
	return fs
}

// inFolder is files for texts that were found in a folder.
func inFolder(texts ...string) []lint.File {
	fs := files(texts...)
	for i := range fs {
		fs[i].InFolder = true
	}
	return fs
}

func testdata(t testing.TB, name string) string {
	t.Helper()
	data, err := os.ReadFile("testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// wantFindings checks that the findings, in order, match the patterns.
func wantFindings(t *testing.T, fs []lint.File, patterns ...string) {
	t.Helper()
	report, err := lint.Run(fs)
	if err != nil {
		t.Fatal(err)
	}
	findings := report.Findings
	if len(findings) != len(patterns) {
		t.Fatalf("got %v, want %q", findings, patterns)
	}
	for i, f := range findings {
		if !regexp.MustCompile("(?s)" + patterns[i]).MatchString(f.String()) {
			t.Errorf("got %v, want %s", f, patterns[i])
		}
	}
}

// chain is a parent step on line 3 and its child on line 4, with more fields for each.
func chain(parent, child string) string {
	return "workflow: shop\nsteps:\n" +
		"  order: {sender: web, receiver: orders, http: 'POST /orders/{id}/items', " + parent + "}\n" +
		"  pay: {sender: orders, receiver: payments, grpc: /shop.Payments/Pay, parent: order, " + child + "}\n"
}

func TestTimesMustFitTogether(t *testing.T) {
	for _, c := range []struct {
		parent, child string
		want          []string
	}{
		{"", "", nil},
		{"attempt_timeout: 30s, budget: 2m, run_timeout: 2m", "attempt_timeout: 5s, budget: 20s, cooldown: 5m", nil},

		{"budget: 6.3s", "", nil},
		{"budget: 6.2s", "", []string{`^a:3: step shop/order: 3 attempts of 2s with up to 300ms of backoff need 6.3s.*budget-too-short.*raise budget to 6.3s`}},
		{"max_attempts: 7, attempt_timeout: 1s", "", []string{`up to 3.5s of backoff need 10.5s`}},

		{"", "cooldown: 10m", []string{`keep_result is 24h.* away for 42h41m10s.*no result \[retention-too-short`}},
		{"", "cooldown: 10m, keep_result: 2d", nil},
		{"", "cooldown: 10m, store_result: false", nil},
		{"", "cooldown: 10m, store_result: false, keep_log: 1d", []string{`keep_log is 24h.*would run again`, `child-purged`}},
		{"", "max_attempts: 1, max_rounds: 500", []string{`away for more than 20 years`}},
		{"", "max_attempts: 1, max_rounds: 500, store_result: false, keep_log: forever", nil},

		{"", "budget: 1m", nil},
		{"", "budget: 61s", []string{`^a:4: step shop/pay: the budget \(1m1s\) outlasts the run_timeout \(1m\).*child-budget`}},
		{"", "cooldown: 10s", []string{`3 rounds x 3 attempts = 9 sends \[child-cooldown`}},
		{"", "cooldown: 10s, max_rounds: 1", nil},
		{"max_attempts: 1", "cooldown: 10s", nil},
		{"", "keep_result: 4h", []string{`parent shop/order can span 4h18m10s.*child-retention`}},
		{"repeatable: forever", "", []string{`^a:4: step shop/pay: keep_log is 35d.*\(repeatable: forever\).*child-purged.*repeatable to 35d, or raise keep_log to forever`}},
		{"repeatable: forever", "keep_log: forever", nil},
		{"repeatable: 35d", "", nil},
		{"repeatable: 36d", "", []string{`\(repeatable: 36d\).*child-purged`}},
		{"", "keep_log: 7d", []string{`\(keep_log: 35d\).*child-purged`}},
		{"max_rounds: 1", "keep_log: 7d", nil},
		{"parent: pay", "", []string{`^a:3: .*parent-cycle`, `^a:4: .*parent-cycle`}},
		{"parent: chekout", "", []string{`shop/chekout is not among.*unknown-parent`}},
		{"parent: elsewhere/checkout", "", nil},
	} {
		t.Run(c.parent+" and "+c.child, func(t *testing.T) { wantFindings(t, files(chain(c.parent, c.child)), c.want...) })
	}
}

func TestAParentMayBeInAnotherFile(t *testing.T) {
	const child = "workflow: mail\nsteps:\n  send:\n    sender: %s\n    receiver: mailer\n    http: POST /\n    parent: shop/order\n    cooldown: 1s\n"
	wantFindings(t, files(fmt.Sprintf(child, "orders"), chain("", "")), `^a:8: step mail/send: .*child-cooldown`)
	wantFindings(t, files(fmt.Sprintf(child, "billing"), chain("", "")), `^a:7: .*runs in orders \[wrong-parent`)
}

func TestLayersInDifferentPlacesMultiply(t *testing.T) {
	config, mesh := testdata(t, "service-config.json"), testdata(t, "mesh.yaml")
	// The same config twice is two clients, not one behind the other.
	report, err := lint.Run(files(mesh, config, testdata(t, "agreements.yaml"), "\ufeff"+strings.ReplaceAll(config, "\n", "\r\n")))
	if err != nil {
		t.Fatal(err)
	}
	got := report.Findings
	if want := "3 (trips) x 4 (gRPC client) x 3 (Istio sidecar) = 36 sends in a round"; !strings.Contains(got[0].Message, want) {
		t.Errorf("want %q in %v", want, got[0])
	}
	for i := range got {
		got[i].Message, got[i].Fix = "", ""
	}
	if diff := cmp.Diff([]lint.Finding{
		{File: "a", Line: 13, Step: "booking/hold-seat", Rule: "istio-default-retry", Multiplication: 3, WorstCase: 36},
		{File: "a", Line: 36, Step: "booking/request-trip", Rule: "istio-retry", Multiplication: 4, WorstCase: 4},
		{File: "b", Line: 7, Step: "booking/hold-seat", Rule: "grpc-retry", Multiplication: 4, WorstCase: 36},
		{File: "d", Line: 7, Step: "booking/hold-seat", Rule: "grpc-retry", Multiplication: 4, WorstCase: 36},
	}, got); diff != "" {
		t.Error(diff)
	}
}

func TestFilesThatCannotBeUnderstoodAreErrorsNotClean(t *testing.T) {
	ok := chain("", "")
	for want, fs := range map[string][]lint.File{
		`^none of the files holds an agreement`:       files(virtualService("[payments]", "")),
		`^b: the file holds no agreement`:             files(ok, ""),
		`^b: .* service config or manifest$`:          files(ok, "connection refused"),
		`^b:4: hosts: "{{ .Host }}" is not filled in`: files(ok, virtualService(`["{{ .Host }}"]`, "")),
		`^b:1: .* an alias holds itself$`:             files(ok, "&a {kind: List, items: [*a, *a]}"),
		`^b:5: type: a path needs Exact`:              files(ok, httpRoute("{matches: [{path: {type: Prefix}}]}")),
		`^a:3: .*no unit.*\nb:1: not valid JSON`:      files(chain("lease: 5", ""), `{"methodConfig": [`),
		`^b:3: step order: .*twice, first at a:3`:     files(ok, ok),
		`\nb:4: step pay: grpc .* by step shop/pay;`:  files(ok, strings.Replace(ok, "shop", "shop2", 1)),
		`^b:1: name: method "Pay" needs its service`:  files(ok, serviceConfig(`{"name": [{"method": "Pay"}]}`)),
		`^b:1: the VirtualService has no spec$`:       files(ok, "kind: VirtualService"),
		`^b:5: attempts: "many" is not a whole`:       files(ok, virtualService("[x]", "{retries: {attempts: many}}")),
		`^b:5: expected a mapping`:                    files(ok, virtualService("[x]", "{retries: 3}")),
		`^b:5: "retries" is given twice`:              files(ok, virtualService("[x]", "{retries: {}, retries: {attempts: 3}}")),
		`^b:5: uri needs exact, prefix or regex$`:     files(ok, virtualService("[x]", "{match: [{uri: {prefx: /}}]}")),
		`^b:5: regex: "\(" is not`:                    files(ok, virtualService("[x]", `{match: [{uri: {regex: "("}}]}`)),
	} {
		t.Run(want, func(t *testing.T) {
			report, err := lint.Run(fs)
			if _, ok := errors.AsType[registry.Problems](err); !ok || report.Findings != nil || !regexp.MustCompile(want).MatchString(err.Error()) {
				t.Errorf("got %v, %v", report, err)
			}
		})
	}
}

func FuzzRun(f *testing.F) {
	for _, name := range []string{"agreements.yaml", "service-config.json", "mesh.yaml"} {
		f.Add(testdata(f, name))
	}
	f.Add("&a {kind: List, items: [*a]}")
	f.Add(virtualService("[payments]", `{match: [{uri: {regex: "/s.*y"}, method: {exact: POST}}], route: [{destination: {host: orders}}]}`))
	f.Add(httpRoute("{retry: {attempts: 2}, matches: [{path: {value: /shop.Payments}}], backendRefs: [{name: payments}]}"))
	f.Add("kind: ConfigMap\ndata: {a: '{route: {retry_policy: {num_retries: 2}}}', a: &x {retry: [*x]}}")
	f.Add(virtualService("[payments]", "{delegate: {name: v}, mirror: {host: a}}") + "---\n" + virtualService("[]", "{route: [{destination: {host: b}}]}"))
	f.Fuzz(func(t *testing.T, text string) {
		report, _ := lint.Run(inFolder(chain("", ""), text))
		for _, f := range report.Findings {
			if f.Line < 1 || f.Fix == "" || strings.Count(f.String(), "\n") != 1 {
				t.Errorf("malformed finding %#v", f)
			}
		}
	})
}

func TestEveryExampleIsClean(t *testing.T) {
	names, _ := filepath.Glob("../../../examples/*/agreements.yaml")
	if len(names) == 0 {
		t.Fatal("found no example")
	}
	for _, name := range names {
		t.Run(name, func(t *testing.T) { wantFindings(t, files(testdata(t, "../"+name))) })
	}
}
