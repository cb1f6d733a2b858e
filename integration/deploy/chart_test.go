package deploy

import (
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
)

const everything = `
image: {digest: "sha256:0123456789012345678901234567890123456789012345678901234567890123", pullSecrets: [registry]}
replicas: 5
database: {key: uri, owner: {secret: "123", key: "1"}}
firstToken: {name: "no"}
tls: {clientCA: {secret: clients}}
agreements: {shop: "workflow: shop\n", mail.yaml: "workflow: mail\n"}
drainSeconds: 0
resources: {limits: {memory: 0.5Gi}}
metrics: {installation: eu, podMonitor: {enabled: true, labels: {release: prometheus}}, rules: {enabled: true}, dashboard: {enabled: true}}
job: {deadlineSeconds: 1000000, podAnnotations: {sidecar.istio.io/inject: "false"}}
podAnnotations: {team: payments}
podLabels: {tier: "1"}
affinity: {nodeAffinity: {}}
topologySpreadConstraints: [{topologyKey: rack, maxSkew: 1, whenUnsatisfiable: DoNotSchedule}]
serviceAccountName: ledger
priorityClassName: critical
nodeSelector: {pool: ledger}
tolerations: [{key: ledger, operator: Exists}]
env: [{name: PGSSLROOTCERT, value: /etc/postgresql/ca.crt}]
volumes: [{name: database-ca, secret: {secretName: database-ca}}]
volumeMounts: [{name: database-ca, mountPath: /etc/postgresql}]
podSecurityContext: {runAsUser: null, runAsGroup: null, fsGroup: null}
`

const inMesh = `{tls: {secret: "", disabled: true}, resources: null, podLabels: null, podAnnotations: null, agreements: null, disruptionBudget: {enabled: false}, metrics: {annotations: false}}`

func TestChartPassesLintAndItsObjectsFitTogether(t *testing.T) {
	t.Parallel()
	for release, values := range map[string]string{"retryledger": "{}", strings.Repeat("x", 53): everything, "mesh": inMesh} {
		if result := helm(t, "lint --strict", required, values); result.Status != 0 || result.Stderr != "" {
			t.Errorf("helm lint: %+v", result)
		}
		o := render(t, release, values)
		servers, job := o.deployment.Spec.Template, o.job.Spec.Template
		checkPod(t, servers.Spec)
		checkPod(t, job.Spec)
		selectors, names := []map[string]string{o.deployment.Spec.Selector.MatchLabels}, []string{o.job.Name}
		for _, service := range o.services {
			selectors, names = append(selectors, service.Spec.Selector), append(names, service.Name)
			for _, port := range service.Spec.Ports {
				containerPort(t, servers.Spec.Containers[0], port.TargetPort.StrVal)
			}
		}
		if (o.budget == nil) != (values == inMesh) || (o.monitor != nil) != (values == everything) {
			t.Fatalf("%s has the budget %v and the monitor %v", release, o.budget, o.monitor)
		}
		if o.budget != nil {
			selectors = append(selectors, o.budget.Spec.Selector.MatchLabels)
		}
		if o.monitor != nil {
			selectors = append(selectors, o.monitor.Spec.Selector.MatchLabels)
			containerPort(t, servers.Spec.Containers[0], o.monitor.Spec.Endpoints[0].Port)
			if job, installation := servers.Labels[o.monitor.Spec.JobLabel], servers.Labels[o.monitor.Spec.TargetLabels[0]]; job != "retryledger" || installation != "eu" {
				t.Errorf("alerts would see the job %q and the installation %q", job, installation)
			}
		}
		for _, set := range selectors {
			if selector := labels.SelectorFromSet(set); !selector.Matches(labels.Set(servers.Labels)) || selector.Matches(labels.Set(job.Labels)) {
				t.Errorf("%v must select the servers, and not the job", set)
			}
		}
		for _, name := range names {
			if faults := validation.IsDNS1035Label(name); len(faults) > 0 {
				t.Errorf("%s: %v", name, faults)
			}
		}
	}
}

func TestSidecarIsARestrictedPod(t *testing.T) {
	t.Parallel()
	pod := sidecar(t).deployment.Spec.Template.Spec
	pod.InitContainers = nil // the user's own service
	checkPod(t, pod)
}

// checkPod holds a pod to Kubernetes' restricted profile, and its mounts to its volumes.
func checkPod(t *testing.T, pod corev1.PodSpec) {
	t.Helper()
	if s := pod.SecurityContext; !*s.RunAsNonRoot || s.SeccompProfile.Type != corev1.SeccompProfileTypeRuntimeDefault || *pod.AutomountServiceAccountToken {
		t.Errorf("the pod's security context is %v", s)
	}
	for _, c := range slices.Concat(pod.InitContainers, pod.Containers) {
		if s := c.SecurityContext; *s.AllowPrivilegeEscalation || !*s.ReadOnlyRootFilesystem || !slices.Contains(s.Capabilities.Drop, "ALL") {
			t.Errorf("%s has the security context %v", c.Name, s)
		}
		for _, mount := range c.VolumeMounts {
			volumeOf(t, pod, mount)
		}
	}
}

func TestOnlyTheJobGetsTheOwnersURLAndTheToken(t *testing.T) {
	t.Parallel()
	secrets := func(pod corev1.PodSpec) (names []string) {
		for _, volume := range pod.Volumes {
			names = append(names, volume.Secret.SecretName)
		}
		return names
	}
	for values, job := range map[string][]string{"{}": {"ledger-db", "ledger-token"}, "database: {owner: {secret: owner}}": {"owner", "ledger-token"}} {
		o := render(t, "retryledger", values)
		if got := secrets(o.job.Spec.Template.Spec); !slices.Equal(got, job) {
			t.Errorf("with %s, the job gets %v", values, got)
		}
		if got := secrets(o.deployment.Spec.Template.Spec); !slices.Equal(got, []string{"ledger-db", "ledger-tls"}) {
			t.Errorf("with %s, the servers get %v", values, got)
		}
	}
}

func TestGracePeriodOutlastsTheDrainAndTheStop(t *testing.T) {
	t.Parallel()
	pod := render(t, "retryledger", "drainSeconds: 100").deployment.Spec.Template.Spec
	if grace, args := *pod.TerminationGracePeriodSeconds, pod.Containers[0].Args; grace <= 100+20 || !slices.Contains(args, "--drain=100s") {
		t.Errorf("%v has %d s to stop", args, grace)
	}
}

func TestChartNamesWhatIsWrongWithItsValues(t *testing.T) {
	t.Parallel()
	refused := func(result string, causes ...string) {
		t.Helper()
		for _, cause := range causes {
			if !strings.Contains(result, cause) || strings.Contains(result, "hunter2") {
				t.Errorf("got %q, want %q and no password", result, cause)
			}
		}
	}
	refused(helm(t, "template a.b").Stderr, "set image.repository", "set database.secret", "set firstToken.secret", "set tls.secret", "the release's name")
	for values, causes := range map[string][]string{
		`{replica: 2, replicas: -1, drainSeconds: 10s, log: {level: loud}}`:    {"'replica' not allowed", "/replicas", "/drainSeconds", "/log/level"},
		`{database: {url: "postgres://a:hunter2@db"}, tls: {disabled: "no"}}`:  {"'url' not allowed", "/tls/disabled"},
		`{agreements: {shop: "", "a,b": x}, image: {tag: 1.10, digest: abc}}`:  {"/agreements/shop", "a,b", "/image/tag", "/image/digest"},
		`{disruptionBudget: {maxUnavailable: 0}}`:                              {"/disruptionBudget/maxUnavailable"},
		`{database: {secret: "postgres://a:hunter2@db"}, image: {tag: ""}}`:    {"database.secret takes the name", "image.tag or image.digest"},
		`{tls: {disabled: true}, resources: {limits: {memory: 255Mi}}}`:        {"tls.disabled contradicts", "256Mi or more"},
		`{tls: {disabled: true, secret: "", clientCA: {secret: ca}}}`:          {"tls.disabled contradicts"},
		`{resources: {limits: {memory: 320m}}, podLabels: {installation: x}}`:  {"in Mi or Gi", "use metrics.installation"},
		`{podLabels: {app.kubernetes.io/name: x}, firstToken: {secret: null}}`: {"podLabels may not set", "set firstToken.secret"},
	} {
		refused(helm(t, "template retryledger", required, values).Stderr, causes...)
	}
}
