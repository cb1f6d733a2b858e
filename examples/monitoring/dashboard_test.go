package monitoring_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
)

type datasource struct{ UID string }

type dashboard struct {
	Templating struct {
		List []struct {
			Name, Type, Query string
			Datasource        datasource
		}
	}
	Panels []struct {
		Title, Type string
		Datasource  datasource
		Targets     []struct{ Expr, LegendFormat string }
	}
}

func readDashboard(t *testing.T) (d dashboard) {
	t.Helper()
	check(t, json.Unmarshal([]byte(read(t, "dashboard.json")), &d))
	return d
}

// interpolate fills in a query's variables, as Grafana would.
var interpolate = strings.NewReplacer("$installation", "main", "$__rate_interval", "5m").Replace

func TestPromtoolAcceptsEveryQueryOfTheDashboardAndEachIsOfOneInstallation(t *testing.T) {
	t.Parallel()
	d := readDashboard(t)
	const want = "[{datasource datasource prometheus {}} {installation query label_values(retryledger_ready, installation) {${datasource}}}]"
	if got := fmt.Sprint(d.Templating.List); got != want {
		t.Errorf("the variables are %s", got)
	}
	var queries []object
	for _, panel := range d.Panels {
		if panel.Type != "row" && (panel.Datasource.UID != "${datasource}" || len(panel.Targets) == 0) {
			t.Errorf("%s has the data source %q, and %d queries", panel.Title, panel.Datasource.UID, len(panel.Targets))
		}
		for _, target := range panel.Targets {
			queries = append(queries, object{"record": fmt.Sprint("query", len(queries)), "expr": interpolate(target.Expr)})
			for _, s := range selector.FindAllString(target.Expr, -1) {
				if !strings.Contains(s, `installation="$installation"`) {
					t.Errorf("%s reads %s of every installation", panel.Title, s)
				}
			}
		}
	}
	promtool(t, "check", "rules", write(t, object{"groups": []object{{"name": "dashboard", "rules": queries}}}))
}
