package deploy

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	strictjson "sigs.k8s.io/json"
	"sigs.k8s.io/yaml"

	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

// required is the least that an installation sets.
const required = `
image: {repository: registry.example/retryledger, tag: v1}
database: {secret: ledger-db}
firstToken: {secret: ledger-token}
tls: {secret: ledger-tls}
`

// helm runs a command on the chart, with values of which the later win.
func helm(t *testing.T, command string, values ...string) harness.Result {
	t.Helper()
	args := append(strings.Fields(command), "--kube-version=1.29.0", "../../deploy/helm/retryledger")
	for _, text := range values {
		args = append(args, "--values", harness.File(t, "values.yaml", text))
	}
	var stdout, stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), pgtest.Need(t, "helm"), args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return harness.Result{Status: cmd.ProcessState.ExitCode(), Stdout: stdout.String(), Stderr: linkNotice.ReplaceAllString(stderr.String(), "")}
}

// linkNotice is what Helm says of the chart's links to the alerts and the dashboard.
var linkNotice = regexp.MustCompile(`(?m)^.*found symbolic link in path.*/examples/monitoring/.*\n`)

// objects are those of one manifest.
type objects struct {
	deployment *appsv1.Deployment
	job        *batchv1.Job
	budget     *policyv1.PodDisruptionBudget
	configMap  *corev1.ConfigMap
	dashboard  *corev1.ConfigMap
	monitor    *podMonitor
	rules      *prometheusRule
	services   []*corev1.Service
}

// podMonitor is the part of the Prometheus operator's type that the chart uses.
type podMonitor struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		JobLabel     string               `json:"jobLabel"`
		TargetLabels []string             `json:"podTargetLabels"`
		Selector     metav1.LabelSelector `json:"selector"`
		Endpoints    []struct {
			Port     string `json:"port"`
			Interval string `json:"interval"`
		} `json:"podMetricsEndpoints"`
	} `json:"spec"`
}

type prometheusRule struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              any `json:"spec"`
}

func render(t *testing.T, release string, values ...string) objects {
	t.Helper()
	result := helm(t, "template "+release, slices.Concat([]string{required}, values)...)
	if result.Status != 0 {
		t.Fatal(result.Stderr)
	}
	return decode(t, result.Stdout)
}

func sidecar(t *testing.T) objects {
	t.Helper()
	text, err := os.ReadFile("../../deploy/sidecar.yaml")
	harness.Must(t, err)
	return decode(t, string(text))
}

// decode is as strict as the API server: a field that is unknown, repeated, or of another case or type fails.
func decode(t *testing.T, manifest string) (o objects) {
	t.Helper()
	for document := range strings.SplitSeq(manifest, "\n---\n") {
		data, err := yaml.YAMLToJSONStrict([]byte(document))
		harness.Must(t, err)
		var kind metav1.TypeMeta
		harness.Must(t, json.Unmarshal(data, &kind))
		var object any
		switch kind.APIVersion + " " + kind.Kind {
		case "apps/v1 Deployment":
			object = &o.deployment
		case "batch/v1 Job":
			object = &o.job
		case "policy/v1 PodDisruptionBudget":
			object = &o.budget
		case "v1 ConfigMap":
			if object = &o.configMap; strings.Contains(document, "grafana_dashboard") {
				object = &o.dashboard
			}
		case "monitoring.coreos.com/v1 PrometheusRule":
			object = &o.rules
		case "monitoring.coreos.com/v1 PodMonitor":
			object = &o.monitor
		case "v1 Service":
			service := new(corev1.Service)
			object, o.services = service, append(o.services, service)
		default:
			t.Fatalf("an unknown object:\n%s", document)
		}
		faults, err := strictjson.UnmarshalStrict(data, object)
		if err := errors.Join(append(faults, err)...); err != nil {
			t.Fatalf("%v\n%s", err, document)
		}
	}
	return o
}
