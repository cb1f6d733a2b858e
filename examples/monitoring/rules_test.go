package monitoring_test

import (
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, file string) string {
	t.Helper()
	data, err := os.ReadFile(file)
	check(t, err)
	return string(data)
}

// write puts a value in a new YAML file.
func write(t *testing.T, value any) (path string) {
	t.Helper()
	data, err := yaml.Marshal(value)
	check(t, err)
	path = filepath.Join(t.TempDir(), "test.yml")
	check(t, os.WriteFile(path, data, 0o600))
	return path
}

func promtool(t *testing.T, args ...string) {
	t.Helper()
	if out, err := exec.CommandContext(t.Context(), pgtest.Need(t, "promtool"), args...).CombinedOutput(); err != nil {
		t.Errorf("promtool %s: %v\n%s", strings.Join(args, " "), err, out)
	}
}

type rule struct {
	Alert, Record, Expr string
	Annotations         map[string]string
}

func rules(t *testing.T) (all []rule) {
	t.Helper()
	var file struct{ Groups []struct{ Rules []rule } }
	check(t, yaml.Unmarshal([]byte(read(t, "alerts.yml")), &file))
	for _, group := range file.Groups {
		all = append(all, group.Rules...)
	}
	return all
}

func TestPromtoolAcceptsTheRulesAndEveryAlertIsTestedAndListed(t *testing.T) {
	t.Parallel()
	promtool(t, "check", "config", "prometheus.yml")
	promtool(t, "check", "rules", "--lint-fatal", "alerts.yml")
	promtool(t, "test", "rules", "alerts_test.yml")
	for _, r := range rules(t) {
		if r.Alert == "" {
			continue
		}
		if !strings.Contains(read(t, "alerts_test.yml"), "alertname: "+r.Alert+"\n") {
			t.Errorf("no test makes %s fire", r.Alert)
		}
		if !strings.Contains(read(t, "../../docs/runbook.md"), "`"+r.Alert+"`") {
			t.Errorf("the manual does not list %s", r.Alert)
		}
	}
}

type object = map[string]any

// script is one of promtool's tests, with a sample a minute.
type script struct{ series, checks []object }

// add takes a series that ends with its labels in braces, and more labels.
func (s *script) add(series, labels, values string) {
	s.series = append(s.series, object{"series": strings.Replace(series, "{", "{"+labels+",", 1), "values": values})
}

// expect checks which values a label has in the results of a query.
func (s *script) expect(at, label, query string, values ...string) {
	var samples []object
	for _, value := range values {
		samples = append(samples, object{"labels": fmt.Sprintf("{%s=%q}", label, value), "value": 1})
	}
	s.checks = append(s.checks, object{"eval_time": at, "expr": fmt.Sprintf("group by (%s) (%s)", label, query), "exp_samples": samples})
}

func (s *script) play(t *testing.T) {
	t.Helper()
	alerts, err := filepath.Abs("alerts.yml")
	check(t, err)
	promtool(t, "test", "rules", write(t, object{
		"rule_files": []string{alerts},
		"tests":      []object{{"interval": "1m", "input_series": s.series, "promql_expr_test": s.checks}},
	}))
}

// causes has, for each alert, a series with values that raise it and values that do not.
var causes = map[string]struct{ series, bad, good string }{
	"RetryledgerOperationUncertain": {`retryledger_uncertain_oldest_age_seconds{step="a"}`, "1000x40", "0x40"},
	"RetryledgerContradiction":      {`retryledger_findings_total{step="a",kind="contradiction",mode="enforce"}`, "0+1x40", "7x40"},
	"RetryledgerAgreementBreached":  {`retryledger_findings_total{step="a",kind="no_permit",mode="enforce"}`, "0+1x40", "7x40"},
	"RetryledgerRoundsFailing":      {`retryledger_rounds_ended_total{step="a",reason="budget_spent"}`, "0+1x40", "7x40"},
	"RetryledgerUnavailable":        {`retryledger_ready{}`, "0x40", "1x40"},
	"RetryledgerDatabaseErrors":     {`retryledger_database_errors_total{}`, "0+1x40", "7x40"},
	"RetryledgerOverloaded":         {`retryledger_overload_refusals_total{}`, "0+1x40", "7x40"},
	"RetryledgerCannotSweep":        {`retryledger_unswept_operations{}`, "1x40", "0x40"},
	"RetryledgerClientCutOff":       {`retryledger_sdk_outcomes_total{reason="ledger_unavailable"}`, "0+1x40", "7x40"},
	"RetryledgerClientRefused":      {`retryledger_sdk_outcomes_total{reason="forbidden"}`, "0+1x40", "7x40"},
	"RetryledgerReportsWaiting":     {`retryledger_sdk_backlog_bytes{}`, "2000000x40", "0x40"},
	"RetryledgerReportsDropped":     {`retryledger_sdk_reports_shed_total{kind="outcome"}`, "0+1x40", "7x40"},
	"RetryledgerRequestsUnguarded":  {`retryledger_sdk_unbound_requests_total{side="sender"}`, "0+1x40", "7x40"},
	"RetryledgerOutboxParked":       {`retryledger_outbox_messages{state="parked"}`, "1x40", "0x40"},
	"RetryledgerOutboxStuck":        {`retryledger_outbox_oldest_age_seconds{state="pending"}`, "1000x40", "0x40"},
	"RetryledgerOutboxUnread":       {`retryledger_outbox_readable{}`, "0x40", "1x40"},
}

func TestInstallationsNeitherMixNorMaskEachOther(t *testing.T) {
	t.Parallel()
	var s script
	for _, label := range []string{"installation", "namespace", "job"} {
		of := func(value string) string { return fmt.Sprintf("%s=%q", label, value) }
		s.add(`retryledger_rounds_ended_total{step="a",reason="settled"}`, of("well"), "0+1000x40")
		for _, r := range rules(t) {
			if r.Alert == "" {
				continue
			}
			cause, known := causes[r.Alert]
			if !known {
				t.Fatalf("%s has no cause in this test", r.Alert)
			}
			s.add(cause.series, of("ill"), cause.bad)
			s.add(cause.series, of("also ill"), cause.bad)
			s.add(cause.series, of("well"), cause.good)
			s.expect("40m", label, fmt.Sprintf(`ALERTS{alertname=%q,alertstate="firing",%s!=""}`, r.Alert, label), "ill", "also ill")
		}
	}
	s.play(t)
}

func TestFirstEventAfterARestartRaisesItsAlertAndARestartAloneDoesNot(t *testing.T) {
	t.Parallel()
	// An event, if there is one, first shows at minute 30. Each history plays in an installation of its name.
	const old, young = "3600+60x", " 5+60x30"
	histories := map[string]struct {
		counter, age string
		event        bool
	}{
		"a step that was just registered":            {"_x30 1x30", "_x30" + young, true},
		"an event between a restart and its scrape":  {"1x60", old + "29" + young, true},
		"the same, after a higher count":             {"5x29 1x30", old + "29" + young, true},
		"an event some time after a restart":         {"1x19 stale _x9 1x30", old + "19 stale _x9" + young, true},
		"an event whose process then ends":           {"_x30 1 stale", "_x30 5 stale", true},
		"a second event":                             {"1x29 2x30", old + "60", true},
		"a restart after which the series is absent": {"1x29 stale", old + "29 stale", false},
		"a restart after which it is 0":              {"5x29 0x30", old + "29" + young, false},
		"scrapes that fail for a while":              {"1x14 stale _x14 1x30", old + "14 stale _x14 5400+60x30", false},
		"a new Prometheus, and an old event":         {"_x30 1x30", "_x30 " + old + "30", false},
	}
	raising := slices.DeleteFunc(slices.Sorted(maps.Keys(histories)), func(name string) bool { return !histories[name].event })

	var s script
	counters := map[string]bool{}
	for alert, cause := range causes {
		name, labels, isCounter := strings.Cut(cause.series, "_total")
		if !isCounter {
			continue
		}
		counters[name+"_total"] = true
		for story, h := range histories {
			installation := fmt.Sprintf("installation=%q", story)
			s.add(cause.series, installation, h.counter)
			s.add(name+"_counter_age_seconds"+labels, installation, h.age)
		}
		// An alert that waits for lasting trouble is pending.
		active := fmt.Sprintf("ALERTS{alertname=%q}", alert)
		s.expect("29m", "installation", "max_over_time("+active+"[1h])")
		s.expect("30m", "installation", active, raising...)
		s.expect("31m", "installation", active, raising...)
		s.expect("45m", "installation", active)
		s.expect("60m", "installation", "max_over_time("+active+"[1h])", raising...)
	}
	for _, name := range regexp.MustCompile(`\w+_total`).FindAllString(read(t, "alerts.yml"), -1) {
		if !counters[name] {
			t.Errorf("a rule reads %s, which this test leaves out", name)
		}
	}
	s.play(t)
}
