package server

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// selfSigned is a certificate for either end of a loopback connection, and its own authority.
type selfSigned struct{ cert, key []byte }

func newCertificate(t *testing.T) selfSigned {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))(t)
	template := &x509.Certificate{NotAfter: time.Now().Add(day), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	template.Subject.CommonName = rand.Text()
	return selfSigned{
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))(t)}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(key))(t)}),
	}
}

func writeFile(t *testing.T, path string, data []byte) string {
	t.Helper()
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func (c selfSigned) install(t *testing.T, dir string) func(*setup) {
	return func(s *setup) {
		s.TLSCert, s.TLSKey = writeFile(t, filepath.Join(dir, "cert"), c.cert), writeFile(t, filepath.Join(dir, "key"), c.key)
	}
}

// reach tries new connections to both ports, trusting one certificate and showing the others.
func (n *node) reach(trusted selfSigned, shown ...selfSigned) [2]bool {
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	config.RootCAs.AppendCertsFromPEM(trusted.cert)
	for _, c := range shown {
		pair := must(tls.X509KeyPair(c.cert, c.key))(n.t)
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil }
	}
	conn := n.dial(grpc.WithTransportCredentials(credentials.NewTLS(config)))
	defer conn.Close()
	_, rpcErr := pb.NewRegistryClient(conn).ListSteps(n.t.Context(), &pb.ListStepsRequest{})
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true, ForceAttemptHTTP2: true}}
	resp, webErr := client.Get("https://" + n.web + "/healthz")
	if webErr == nil {
		resp.Body.Close()
	}
	return [2]bool{rpcErr == nil, webErr == nil}
}

var bothPorts, neitherPort = [2]bool{true, true}, [2]bool{}

func TestCertificatesReloadAndAHalfDoneRotationBreaksNothing(t *testing.T) {
	t.Parallel()
	dir, old, next := t.TempDir(), newCertificate(t), newCertificate(t)
	n := start(t, sqliteFile(t), old.install(t, dir), func(s *setup) { s.RefreshEvery = 10 * time.Millisecond })
	equal(t, "TLS", n.reach(old), bothPorts)
	equal(t, "plain gRPC fails", errOf(n.ListSteps(t.Context(), &pb.ListStepsRequest{})) != nil, true)
	equal(t, "plain HTTP", n.code("/healthz"), http.StatusBadRequest)

	writeFile(t, filepath.Join(dir, "cert"), next.cert)
	eventually(t, "the mismatch is logged", func() bool { return strings.Contains(n.log.String(), "cannot reload the certificates") })
	equal(t, "with half of the new pair", n.reach(old), bothPorts)
	writeFile(t, filepath.Join(dir, "key"), next.key)
	eventually(t, "the new pair is served", func() bool { return n.reach(next) == bothPorts })
	equal(t, "the old pair", n.reach(old), neitherPort)
}

func TestClientCertificatesAreRequiredOnBothPorts(t *testing.T) {
	t.Parallel()
	dir, own, friend, stranger := t.TempDir(), newCertificate(t), newCertificate(t), newCertificate(t)
	authority := writeFile(t, filepath.Join(dir, "ca"), friend.cert)
	n := start(t, sqliteFile(t), own.install(t, dir), func(s *setup) { s.TLSClientCA = authority })
	equal(t, "a known client", n.reach(own, friend), bothPorts)
	equal(t, "another client", n.reach(own, stranger), neitherPort)
	equal(t, "no certificate", n.reach(own), neitherPort)

	writeFile(t, authority, stranger.cert)
	equal(t, "reload", n.s.certificates.reload(t.Context()), nil)
	equal(t, "the new authority's client", n.reach(own, stranger), bothPorts)
	equal(t, "the old authority's client", n.reach(own, friend), neitherPort)
}

func TestBadCertificatesAreRefusedAtTheStart(t *testing.T) {
	t.Parallel()
	var good setup
	newCertificate(t).install(t, t.TempDir())(&good)
	for want, config := range map[string]Config{
		"both a certificate and its key": {TLSClientCA: good.TLSCert},
		"no such file":                   {TLSCert: good.TLSCert, TLSKey: good.TLSKey + ".gone"},
		"TLS certificate":                {TLSCert: good.TLSKey, TLSKey: good.TLSCert},
		"holds no PEM certificate":       {TLSCert: good.TLSCert, TLSKey: good.TLSKey, TLSClientCA: good.TLSKey},
	} {
		config.DB = ":memory:"
		if _, err := Open(t.Context(), config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// everywhere is a listener on loopback that says it is on every interface.
type everywhere struct{ net.Listener }

func (everywhere) Addr() net.Addr { return &net.TCPAddr{IP: net.IPv6unspecified, Port: 7411} }

func TestBeyondLoopbackTheServerNeedsTokensAndTLS(t *testing.T) {
	t.Parallel()
	over, cancel := context.WithCancel(t.Context())
	cancel()
	for _, c := range []struct {
		tokens, tls, insecure, webOnly bool
		want                           string
	}{
		{want: "needs access tokens (`retryledger token create --db`) and TLS"},
		{webOnly: true, want: "not a loopback address"},
		{tokens: true, want: "needs TLS"},
		{tls: true, want: "needs access tokens"},
		{tokens: true, tls: true},
		{insecure: true},
	} {
		n := openNode(t, sqliteFile(t), func(s *setup) {
			if s.Insecure = c.insecure; c.tls {
				newCertificate(t).install(t, t.TempDir())(s)
			}
		})
		if c.tokens {
			n.newToken("oncall", pb.Role_ROLE_OPERATOR)
		}
		rpc := listen(t)
		if !c.webOnly {
			rpc = everywhere{rpc}
		}
		if err := n.s.Serve(over, rpc, everywhere{listen(t)}); (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: got %v", c, err)
		}
		equal(t, "warned", strings.Contains(n.log.String(), "unprotected"), c.insecure)
	}
}

func TestNobodyMakesTheFirstTokenFromAnotherMachine(t *testing.T) {
	t.Parallel()
	n, rpc := openNode(t, sqliteFile(t), func(s *setup) { s.Insecure = true }), listen(t)
	n.address = rpc.Addr().String()
	n.serve(everywhere{rpc}, listen(t))
	n.claimed("a")
	req := &pb.CreateTokenRequest{Name: "stranger", Role: pb.Role_ROLE_OPERATOR}
	refused(t, errOf(pb.NewAccessClient(n.conn).CreateToken(t.Context(), req)), pb.Reason_REASON_FORBIDDEN)
}
