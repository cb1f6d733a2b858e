package deploy

import (
	"os"
	"reflect"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/retryledger/retryledger/integration/internal/harness"
)

func TestChartCarriesTheAlertsAndTheDashboardUnchangedWhenAsked(t *testing.T) {
	t.Parallel()
	if o := render(t, "retryledger"); o.rules != nil || o.dashboard != nil {
		t.Error("the chart has the alerts or the dashboard by default")
	}
	read := func(name string) []byte {
		data, err := os.ReadFile("../../examples/monitoring/" + name)
		harness.Must(t, err)
		return data
	}
	var rules any
	harness.Must(t, yaml.Unmarshal(read("alerts.yml"), &rules))
	if o := render(t, "retryledger", "metrics: {rules: {enabled: true, labels: {release: prometheus}}}"); !reflect.DeepEqual(o.rules.Spec, rules) || o.rules.Labels["release"] != "prometheus" {
		t.Errorf("the PrometheusRule is %v", o.rules)
	}
	if o := render(t, "retryledger", "metrics: {dashboard: {enabled: true}}"); o.dashboard.Data["retryledger.json"] != string(read("dashboard.json")) {
		t.Errorf("the dashboard is %v", o.dashboard)
	}
}
