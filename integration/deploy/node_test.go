package deploy

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/retryledger/retryledger/integration/internal/harness"
)

// node stands in for a kubelet. As root, it runs each container in the image's files alone, as
// the pod's user. Otherwise it runs the image's binary as it is, with the mounts' paths moved.
type node struct {
	t     *testing.T
	image image
	// data has the secrets and the config maps, by name and key.
	data map[string]map[string]string
}

type container struct {
	*harness.Process
	t    *testing.T
	spec corev1.Container
	// addresses are where it listens, by the port that its manifest gave.
	addresses map[string]string
}

// portSetting matches an argument or a variable that names a port on every interface.
var portSetting = regexp.MustCompile(`^(?:--|RETRYLEDGER_)(\w+)=:(\d+)$`)

// start changes each port to a free one, as the containers share this machine's.
func (n node) start(pod corev1.PodSpec, spec corev1.Container) *container {
	n.t.Helper()
	var user, group uint32
	_, err := fmt.Sscanf(n.image.Config.User, "%d:%d", &user, &group)
	harness.Must(n.t, err)
	if id := pod.SecurityContext.RunAsUser; user == 0 || id != nil && *id != int64(user) {
		n.t.Fatalf("the image's user is %d, and the pod's is another", user)
	}
	root, confined := n.files(pod, spec), os.Geteuid() == 0
	ports := map[string]string{}
	adapt := func(settings []string) []string {
		for i, setting := range settings {
			if match := portSetting.FindStringSubmatch(setting); match != nil {
				ports[strings.ToLower(match[1])], settings[i] = match[2], strings.TrimSuffix(setting, match[2])+"0"
			} else if !confined {
				settings[i] = strings.Replace(setting, "=/", "="+root+"/", 1)
			}
		}
		return settings
	}
	env := append(slices.Clone(n.image.Config.Env), "TMPDIR=/tmp", "RETRYLEDGER_PORT=tcp://127.0.0.1:7411", "RETRYLEDGER_SERVICE_HOST=127.0.0.1")
	for _, v := range spec.Env {
		env = append(env, v.Name+"="+v.Value)
	}
	args := slices.Concat(n.image.Config.Entrypoint, adapt(slices.Clone(spec.Args)))
	cmd := &exec.Cmd{Path: args[0], Args: args, Env: adapt(env), Dir: n.image.Config.WorkingDir}
	if confined {
		groups := []uint32{uint32(*pod.SecurityContext.FSGroup)}
		cmd.SysProcAttr = &syscall.SysProcAttr{Chroot: root, Credential: &syscall.Credential{Uid: user, Gid: group, Groups: groups}}
	} else {
		cmd.Path, cmd.Dir = root+cmd.Path, root+cmd.Dir
	}
	c := &container{Process: harness.StartIsolated(n.t, cmd), t: n.t, spec: spec, addresses: map[string]string{}}
	for setting, port := range ports {
		// The server logs --listen as grpc.
		setting = strings.Replace(setting, "listen", "(?:listen|grpc)", 1)
		c.addresses[port] = "127.0.0.1:" + c.Await(`"msg":"serving".*"` + setting + `":"[^"]*:(\d+)"`)[1]
	}
	return c
}

// files makes a container's own copy of the image, with its volumes.
func (n node) files(pod corev1.PodSpec, spec corev1.Container) string {
	root := filepath.Join(harness.Folder(n.t), "root")
	command(n.t, ".", "cp", "-al", n.image.folder, root)
	if *spec.SecurityContext.ReadOnlyRootFilesystem {
		harness.Must(n.t, os.Chmod(root+"/tmp", 0o555))
	}
	for _, mount := range spec.VolumeMounts {
		volume, folder := volumeOf(n.t, pod, mount), root+mount.MountPath
		harness.Must(n.t, os.MkdirAll(folder, 0o755))
		write := func(name, key, path string, mode int32) {
			text, exists := n.data[name][key]
			if !exists {
				n.t.Fatalf("%s has no key %s", name, key)
			}
			path = filepath.Join(folder, path)
			harness.Must(n.t, os.WriteFile(path, []byte(text), 0o600))
			harness.Must(n.t, os.Chmod(path, os.FileMode(mode)))
			if os.Geteuid() == 0 {
				harness.Must(n.t, os.Chown(path, 0, int(*pod.SecurityContext.FSGroup)))
			}
		}
		switch secret := volume.Secret; {
		case volume.EmptyDir != nil:
			harness.Must(n.t, os.Chmod(folder, 0o777))
		case volume.ConfigMap != nil:
			for key := range n.data[volume.ConfigMap.Name] {
				write(volume.ConfigMap.Name, key, key, corev1.ConfigMapVolumeSourceDefaultMode)
			}
		case secret.Items != nil:
			for _, item := range secret.Items {
				write(secret.SecretName, item.Key, item.Path, *secret.DefaultMode)
			}
		default:
			for key := range n.data[secret.SecretName] {
				write(secret.SecretName, key, key, *secret.DefaultMode)
			}
		}
	}
	return root
}

func volumeOf(t *testing.T, pod corev1.PodSpec, mount corev1.VolumeMount) corev1.Volume {
	t.Helper()
	i := slices.IndexFunc(pod.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name })
	if i < 0 {
		t.Fatalf("there is no volume %s", mount.Name)
	}
	return pod.Volumes[i]
}

// containerPort takes a port's name or its number, and returns its number.
func containerPort(t *testing.T, c corev1.Container, port string) string {
	t.Helper()
	for _, p := range c.Ports {
		if number := fmt.Sprint(p.ContainerPort); port == p.Name || port == number {
			return number
		}
	}
	t.Fatalf("%s has no port %s", c.Name, port)
	return ""
}

// runJob returns what the containers printed.
func (n node) runJob(o objects) (log string) {
	n.t.Helper()
	pod := o.job.Spec.Template.Spec
	for _, spec := range slices.Concat(pod.InitContainers, pod.Containers) {
		result := n.start(pod, spec).Wait()
		if log += result.Stdout + result.Stderr; result.Status != 0 {
			n.t.Fatalf("the job failed: %s", log)
		}
	}
	return log
}

// startReplica starts the deployment's main container, and waits for its probes.
func (n node) startReplica(o objects) *container {
	n.t.Helper()
	if o.configMap != nil {
		n.data[o.configMap.Name] = o.configMap.Data
	}
	pod := o.deployment.Spec.Template.Spec
	c := n.start(pod, pod.Containers[0])
	for _, probe := range []*corev1.Probe{c.spec.StartupProbe, c.spec.LivenessProbe, c.spec.ReadinessProbe} {
		c.awaitProbe(probe, http.StatusOK)
	}
	return c
}

func (c *container) address(port string) string { return c.addresses[containerPort(c.t, c.spec, port)] }

// get asks as a kubelet does: on a new connection, with no certificate or token. The status is 0 after an error.
func (c *container) get(port, path string) (status int, body string) {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: harness.Patience}
	resp, err := client.Get("http://" + c.address(port) + path)
	if err != nil {
		return 0, err.Error()
	}
	defer resp.Body.Close()
	data, _ := io.ReadAll(resp.Body)
	return resp.StatusCode, string(data)
}

func (c *container) probe(p *corev1.Probe) (status int, body string) {
	return c.get(p.HTTPGet.Port.String(), p.HTTPGet.Path)
}

func (c *container) awaitProbe(p *corev1.Probe, want int) {
	c.t.Helper()
	harness.Eventually(c.t, func() error {
		if status, body := c.probe(p); status != want {
			return fmt.Errorf("%s answers %d %s, want %d", p.HTTPGet.Path, status, body, want)
		}
		return nil
	})
}

// beginStop returns once the container is unready, and alive.
func (c *container) beginStop() {
	c.t.Helper()
	c.Signal(syscall.SIGTERM)
	c.awaitProbe(c.spec.ReadinessProbe, http.StatusServiceUnavailable)
	c.awaitProbe(c.spec.LivenessProbe, http.StatusOK)
}

// balance stands in for a service's address, which it returns. A new
// connection goes to the first container that is ready, and then stays there.
func balance(t *testing.T, port string, containers func() []*container) string {
	l, err := net.Listen("tcp", harness.AnyPort)
	harness.Must(t, err)
	t.Cleanup(func() { l.Close() })
	pass := func(to, from net.Conn) {
		_, _ = io.Copy(to, from) // either end sees a failure as a close
		to.Close()
	}
	route := func(client net.Conn) {
		defer client.Close()
		for _, c := range containers() {
			if status, _ := c.probe(c.spec.ReadinessProbe); status != http.StatusOK {
				continue
			}
			if server, err := net.Dial("tcp", c.address(port)); err == nil {
				go pass(server, client)
				pass(client, server)
				return
			}
		}
	}
	go func() {
		for client, err := l.Accept(); err == nil; client, err = l.Accept() {
			go route(client)
		}
	}()
	return l.Addr().String()
}
