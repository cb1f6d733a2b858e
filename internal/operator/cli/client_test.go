package cli

import (
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"math/big"
	"net"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// echoRegistry lists one step, named after the credentials that it was shown.
type echoRegistry struct{ pb.UnimplementedRegistryServer }

func (echoRegistry) ListSteps(ctx context.Context, _ *pb.ListStepsRequest) (*pb.ListStepsResponse, error) {
	shown := "[" + strings.Join(metadata.ValueFromIncomingContext(ctx, "authorization"), ",") + "]"
	return &pb.ListStepsResponse{Agreements: []*pb.Agreement{{Step: shown}}}, nil
}

func serveStub(t *testing.T, register func(*grpc.Server), options ...grpc.ServerOption) string {
	listener, s := loopbackListener(t), grpc.NewServer(options...)
	register(s)
	go s.Serve(listener) //nolint:errcheck // it ends when the test stops it
	t.Cleanup(s.Stop)
	return listener.Addr().String()
}

func registerEcho(s *grpc.Server) { pb.RegisterRegistryServer(s, echoRegistry{}) }

func TestFlagsOutrankTheEnvironment(t *testing.T) {
	address := serveStub(t, registerEcho)
	t.Setenv("RETRYLEDGER_SERVER", address)
	t.Setenv("RETRYLEDGER_TOKEN", "")
	run := func(args ...string) printed {
		return runLine(t.Context(), t, "", append([]string{"steps"}, args...)...)
	}
	run().want(exitOK, "[]")

	t.Setenv("RETRYLEDGER_TOKEN", "from-env")
	run().want(exitOK, "[Bearer from-env]")
	run("--token", "from-flag").want(exitOK, "[Bearer from-flag]")
	run("--token-file", scratchFile(t, "token", "\ufefffrom-file\r\n")).want(exitOK, "[Bearer from-file]")
	run("--token-file", scratchFile(t, "token", "\n")).want(exitFailure, "is empty")
	run("--token-file", scratchFile(t, "token", "secret\nmore")).want(exitFailure, "one word").without("secret")

	t.Setenv("RETRYLEDGER_SERVER", "no port")
	run().want(exitWrongCall, "HOST:PORT")
	run("--server", address).want(exitOK)
}

// Only the decision is tested here: nothing is dialled.
func TestTokenLeavesTheMachineOnlyUnderTLSOrInsecure(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		flags   clientFlags
		allowed bool
	}{
		{clientFlags{server: "127.0.0.1:1"}, true},
		{clientFlags{server: "[::1]:1"}, true},
		{clientFlags{server: "LocalHost:1"}, true},
		{clientFlags{server: "ledger.invalid:1"}, false},
		{clientFlags{server: "localhost.invalid:1"}, false},
		{clientFlags{server: "192.0.2.1:1"}, false},
		{clientFlags{server: "ledger.invalid:1", tls: true}, true},
		{clientFlags{server: "ledger.invalid:1", insecure: true}, true},
	} {
		c.flags.token = "secret"
		if _, _, err := c.flags.transport(); (err == nil) != c.allowed {
			t.Errorf("%+v: error %v, want allowed %v", c.flags, err, c.allowed)
		}
	}
}

func TestACertificateForAnotherHostIsNotBlamedOnItsAuthority(t *testing.T) {
	t.Parallel()
	named := &x509.Certificate{DNSNames: []string{"ledger.internal"}}
	for _, err := range []error{
		named.VerifyHostname("127.0.0.1"),
		named.VerifyHostname("localhost"),
		new(x509.Certificate).VerifyHostname("localhost"),
	} {
		st := status.Newf(codes.Unavailable, "connection error: desc = %q", "transport: authentication handshake failed: "+err.Error())
		if words := new(clientFlags).describe(st); !strings.Contains(words, "Give --server the host name") {
			t.Errorf("no hint at the host name in: %s", words)
		}
	}
}

func TestClientSpeaksMutualTLS(t *testing.T) {
	t.Parallel()
	must := func(data []byte, err error) []byte {
		if err != nil {
			t.Fatal(err)
		}
		return data
	}
	key := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	template := &x509.Certificate{SerialNumber: big.NewInt(1), NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	der := must(x509.CreateCertificate(nil, template, template, key.Public(), key))
	certPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	certFile := scratchFile(t, "cert.pem", string(certPEM))
	keyFile := scratchFile(t, "key.pem", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(key))})))
	config := &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}},
		ClientAuth:   tls.RequireAndVerifyClientCert,
		ClientCAs:    x509.NewCertPool(),
	}
	config.ClientCAs.AppendCertsFromPEM(certPEM)
	address := serveStub(t, registerEcho, grpc.Creds(credentials.NewTLS(config)))

	run := func(args ...string) printed {
		return runLine(t.Context(), t, "", append([]string{"steps", "--server", address, "--token", "t"}, args...)...)
	}
	run("--tls-ca", certFile, "--tls-cert", certFile, "--tls-key", keyFile).want(exitOK, "[Bearer t]")
	run("--tls").want(exitFailure, "cannot reach the server at "+address, "--tls-ca")
	run("--tls-ca", certFile).want(exitFailure, address)
	run("--tls-ca", keyFile).want(exitFailure, "no PEM certificate")
	run("--tls-cert", certFile).want(exitWrongCall, "go together")
}

func TestServerThatHangsUpOrStaysSilentIsNamed(t *testing.T) {
	t.Parallel()
	rude := loopbackListener(t)
	go func() {
		for conn, err := rude.Accept(); err == nil; conn, err = rude.Accept() {
			conn.Close()
		}
	}()
	runLine(t.Context(), t, "", "steps", "--server", rude.Addr().String()).want(exitFailure, "the server at "+rude.Addr().String())

	silent := loopbackListener(t).Addr().String()
	runLine(t.Context(), t, "", "steps", "--server", silent, "--timeout", "20ms").want(exitFailure, silent+" did not answer within 20ms")
}
