package deploy

import (
	"crypto/rand"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/retryledger/retryledger/integration/internal/harness"
)

// proxies are two replicas of the sidecar example, before one service that counts its effects.
// The first drains for longer than the test runs, and the second not at all.
type proxies struct {
	t        *testing.T
	replicas []*container
	// The charge with the key "held" says that it has arrived, and then waits for release.
	arrived, release chan struct{}

	mu      sync.Mutex
	effects map[string]int
}

// largeReply is more than the proxy keeps in memory.
const largeReply = 2 << 20

func (p *proxies) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	key := r.Header.Get("Idempotency-Key")
	p.mu.Lock()
	p.effects[key]++
	p.mu.Unlock()
	switch key {
	case "held":
		close(p.arrived)
		select {
		case <-p.release:
		case <-r.Context().Done():
		}
	case "large":
		_, _ = w.Write(make([]byte, largeReply)) // the caller counts them
		return
	}
	fmt.Fprint(w, "charged ", key)
}

func startProxies(i *installation, release objects) *proxies {
	t := i.t
	p := &proxies{t: t, effects: map[string]int{}, arrived: make(chan struct{}), release: make(chan struct{})}
	service := httptest.NewServer(p)
	t.Cleanup(service.Close)
	secret := map[string]string{"ca.crt": i.data["ledger-tls"]["tls.crt"], "token": i.mustOperate("token", "create", "payments", "--role=service")}
	maps.Copy(secret, i.data["clients"])
	i.data["payments-ledger"] = secret

	servers := release.services[slices.IndexFunc(release.services, func(s *corev1.Service) bool { return s.Spec.ClusterIP == corev1.ClusterIPNone })]
	for _, drain := range []string{"1h", "0s"} {
		o := sidecar(t)
		pod := &o.deployment.Spec.Template.Spec
		replace := func(name, from, to string) {
			env := pod.Containers[0].Env
			at := slices.Index(env, corev1.EnvVar{Name: name, Value: from})
			if at < 0 {
				t.Fatalf("the example does not set %s to %s", name, from)
			}
			env[at].Value = to
		}
		replace("RETRYLEDGER_SERVER", fmt.Sprintf("%s.default.svc:%d", servers.Name, servers.Spec.Ports[0].Port), i.address)
		replace("RETRYLEDGER_UPSTREAM", "http://"+strings.TrimPrefix(pod.InitContainers[0].Args[0], "--listen="), service.URL)
		replace("RETRYLEDGER_DRAIN", "10s", drain)
		pod.Containers[0].Env = append(pod.Containers[0].Env, corev1.EnvVar{Name: "RETRYLEDGER_TIMEOUT", Value: harness.Patience.String()})
		replica := i.startReplica(o)
		replica.awaitProbe(pod.InitContainers[0].ReadinessProbe, http.StatusOK)
		p.replicas = append(p.replicas, replica)
	}
	if reply := p.charge(p.replicas[0], "large"); len(reply) != largeReply {
		t.Errorf("a large reply arrived as %d bytes: %.200q", len(reply), reply)
	}
	return p
}

// charge returns the reply's body, or what went wrong.
func (p *proxies) charge(replica *container, key string) string {
	req, err := http.NewRequestWithContext(p.t.Context(), http.MethodPost, "http://"+replica.address("http")+"/charges", strings.NewReader("amount=100"))
	if err != nil {
		return err.Error()
	}
	req.Header, req.Close = http.Header{"Idempotency-Key": {key}, "X-Account": {"acme"}}, true
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return err.Error()
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil {
		return err.Error()
	}
	return string(body)
}

func (p *proxies) wantOnce(key string, replies ...string) {
	p.t.Helper()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.effects[key] != 1 || slices.ContainsFunc(replies, func(reply string) bool { return reply != "charged "+key }) {
		p.t.Errorf("%s had %d effects, and the replies %q", key, p.effects[key], replies)
	}
}

func (p *proxies) chargeTwice(first, second *container) {
	p.t.Helper()
	key := rand.Text()
	p.wantOnce(key, p.charge(first, key), p.charge(second, key))
}

// stop checks that a proxy that drains takes new work, and that one that stops finishes what it has.
func (p *proxies) stop() {
	draining, stopping := p.replicas[0], p.replicas[1]
	draining.beginStop()
	p.chargeTwice(draining, stopping)

	reply := make(chan string, 1)
	go func() { reply <- p.charge(stopping, "held") }()
	select {
	case <-p.arrived:
	case early := <-reply:
		p.t.Fatalf("the charge did not reach the service: %s", early)
	}
	stopping.beginStop()
	close(p.release)
	if result := stopping.Wait(); result.Status != 0 {
		p.t.Errorf("the proxy ended with status %d", result.Status)
	}
	p.wantOnce("held", <-reply, p.charge(draining, "held"))
}
