package monitoring_test

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

var (
	selector    = regexp.MustCompile(`\b(retryledger[_:][\w:]+)(\{[^}]*\})?`)
	matcher     = regexp.MustCompile(`(\w+)(?:=~|!~|!=|=)"([^"]*)"`)
	labelList   = regexp.MustCompile(`\b(?:by|on) \(([^)]*)\)`)
	inTemplate  = regexp.MustCompile(`\{\{(?: \$labels\.)?(\w+) ?\}\}`)
	comparison  = regexp.MustCompile(`(?:==|>) [\d.^]+`)
	documented  = regexp.MustCompile("`(retryledger_[a-z_]+)`")
	enumerators = []struct {
		metric, label, prefix string
		names                 map[string]int32
	}{
		{"findings", "kind", "FINDING_KIND_", pb.FindingKind_value},
		{"findings", "mode", "MODE_", pb.Mode_value},
		{"rounds_ended", "reason", "STOP_REASON_", pb.StopReason_value},
		{"sdk_outcomes", "reason", "REASON_", pb.Reason_value},
	}
)

// Every event comes before Prometheus starts, so increase() sees none of them.
func TestRulesAndDashboardRestOnWhatIsReallyExported(t *testing.T) {
	t.Parallel()
	program := pgtest.Need(t, "prometheus")
	server, service, proxy := startInstallation(t)
	p := startPrometheus(t, program, server, service, proxy)

	for alert, labels := range map[string]string{
		"Contradiction":     `alertstate="firing", step="shop/charge"`,
		"AgreementBreached": `alertstate="firing", kind="payload_changed"`,
		"RoundsFailing":     `step="shop/refund"`,
		"ClientCutOff":      `layer="payments"`,
		"ClientRefused":     `alertstate="firing", reason="unauthenticated"`,
		"ReportsWaiting":    `layer="payments"`,
		"ReportsDropped":    `alertstate="firing", kind="result"`,
		"RequestsUnguarded": `alertstate="firing", layer="gateway"`,
		"OutboxParked":      `alertstate="firing", destination="events"`,
		"OutboxStuck":       `alertstate="firing", destination="mail"`,
	} {
		p.await(fmt.Sprintf(`ALERTS{alertname="Retryledger%s", installation="main", %s}`, alert, labels))
	}
	p.await(`retryledger:ready:max{installation="main"} == 1`)

	for _, r := range rules(t) {
		p.checkNames(r.Expr)
		// Without its threshold, a rule on a gauge has a result however well the installation is.
		if expr := comparison.ReplaceAllString(r.Expr, ""); !strings.Contains(expr, "database_errors") && !strings.Contains(expr, "overload_refusals") {
			p.checkResult(expr, fmt.Sprint(r.Annotations))
		}
	}
	for _, panel := range readDashboard(t).Panels {
		for _, target := range panel.Targets {
			p.checkNames(interpolate(target.Expr))
			p.checkResult(interpolate(target.Expr), target.LegendFormat)
		}
	}
	for _, name := range documented.FindAllStringSubmatch(read(t, "../../docs/monitoring.md"), -1) {
		p.await(fmt.Sprintf(`{__name__=~"%s(_count)?"}`, name[1]))
	}
}

// checkNames checks that each metric of a query is exported, with each label that the query matches or groups by.
func (p prometheus) checkNames(query string) {
	p.t.Helper()
	for _, s := range selector.FindAllStringSubmatch(query, -1) {
		metric, labels := s[1], []string{"installation"}
		if metric == "retryledger:database_errors:recent" || metric == "retryledger:overload_refusals:recent" {
			continue // Nothing has failed. Their own rules are checked.
		}
		for _, m := range matcher.FindAllStringSubmatch(s[2], -1) {
			labels = append(labels, m[1])
			p.checkValues(metric, m[1], m[2])
		}
		for _, list := range labelList.FindAllStringSubmatch(query, -1) {
			labels = append(labels, strings.Split(list[1], ", ")...)
		}
		// Only Kubernetes gives a namespace.
		labels = slices.DeleteFunc(labels, func(label string) bool { return label == "namespace" })
		p.await(metric + "{" + strings.Join(labels, `!="", `) + `!=""}`)
	}
}

// checkValues checks the values that a matcher names, where they are an enum's words.
func (p prometheus) checkValues(metric, label, values string) {
	p.t.Helper()
	for _, enum := range enumerators {
		for value := range strings.SplitSeq(values, "|") {
			if strings.Contains(metric, enum.metric) && label == enum.label && value != "" && enum.names[enum.prefix+strings.ToUpper(value)] == 0 {
				p.t.Errorf("%s never has the %s %q", metric, label, value)
			}
		}
	}
}

// checkResult checks that a query has a result, with each label that a template shows.
func (p prometheus) checkResult(query, template string) {
	p.t.Helper()
	for _, labels := range p.await(query) {
		for _, label := range inTemplate.FindAllStringSubmatch(template, -1) {
			if labels[label[1]] == "" {
				p.t.Errorf("%s gives %v, which lacks the label %s", query, labels, label[1])
			}
		}
	}
}

type prometheus struct {
	t       *testing.T
	address string
}

// startPrometheus runs the example's configuration, faster and on the test's processes.
func startPrometheus(t *testing.T, program, server, service, proxy string) prometheus {
	dir := t.TempDir()
	config := strings.NewReplacer(
		"127.0.0.1:7412", server, "127.0.0.1:9464", service+`", "`+proxy, "15s", "1s",
	).Replace(read(t, "prometheus.yml"))
	check(t, os.WriteFile(filepath.Join(dir, "prometheus.yml"), []byte(config), 0o600))
	// On a slow machine the events would grow too old.
	alerts := regexp.MustCompile(`\]\) < \d+`).ReplaceAllString(read(t, "alerts.yml"), "]) < 600")
	check(t, os.WriteFile(filepath.Join(dir, "alerts.yml"), []byte(alerts), 0o600))

	ctx, cancel := context.WithTimeout(t.Context(), 8*time.Minute)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, program, "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0")
	cmd.Dir = dir
	log, err := cmd.StderrPipe()
	check(t, err)
	check(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // killed when the test's context ends

	listening := regexp.MustCompile(`Listening on.* address=(127\.0\.0\.1:[1-9]\d*)`)
	var seen strings.Builder
	for lines := bufio.NewScanner(log); lines.Scan(); {
		if match := listening.FindStringSubmatch(lines.Text()); match != nil {
			go func() { _, _ = io.Copy(io.Discard, log) }()
			return prometheus{t, match[1]}
		}
		fmt.Fprintln(&seen, lines.Text())
	}
	t.Fatalf("Prometheus never listened:\n%s", &seen)
	return prometheus{}
}

// await returns the labels of a query's results, once it has any.
func (p prometheus) await(query string) []map[string]string {
	p.t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); time.Now().Before(deadline); time.Sleep(100 * time.Millisecond) {
		if results := p.ask(query); len(results) > 0 {
			return results
		}
	}
	p.t.Fatalf("never had a result: %s", query)
	return nil
}

func (p prometheus) ask(query string) (results []map[string]string) {
	p.t.Helper()
	resp, err := http.Get("http://" + p.address + "/api/v1/query?query=" + url.QueryEscape(query))
	check(p.t, err)
	defer resp.Body.Close()
	if resp.StatusCode == http.StatusServiceUnavailable {
		return nil // still starting
	}
	var answer struct {
		Error string
		Data  struct {
			Result []struct{ Metric map[string]string }
		}
	}
	check(p.t, json.NewDecoder(resp.Body).Decode(&answer))
	if answer.Error != "" {
		p.t.Fatalf("%s: %s", query, answer.Error)
	}
	for _, result := range answer.Data.Result {
		results = append(results, result.Metric)
	}
	return results
}
