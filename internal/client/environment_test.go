package client_test

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/sdk"
)

func (w *world) file(text string) string {
	name := filepath.Join(w.TempDir(), "file")
	w.must(os.WriteFile(name, []byte(text), 0o600))
	return name
}

// setEnvironment leaves no other variable of ours set.
func setEnvironment(t *testing.T, variables map[string]string) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "RETRYLEDGER_") {
			t.Setenv(name, "") // This restores it afterwards.
			os.Unsetenv(name)
		}
	}
	for name, value := range variables {
		t.Setenv("RETRYLEDGER_"+name, value)
	}
}

// behindTLS puts a front before the ledger that wants a client certificate. It returns its address and PEM files.
func (w *world) behindTLS() (addr, cert, key string) {
	plain := &http.Transport{Protocols: new(http.Protocols)}
	plain.Protocols.SetUnencryptedHTTP2(true)
	w.Cleanup(plain.CloseIdleConnections)
	front := httptest.NewUnstartedServer(&httputil.ReverseProxy{Transport: plain, Rewrite: func(r *httputil.ProxyRequest) {
		r.Out.URL.Scheme, r.Out.URL.Host = "http", w.ledger.Addr()
	}})
	front.EnableHTTP2, front.TLS = true, &tls.Config{ClientAuth: tls.RequireAnyClientCert}
	front.StartTLS()
	w.Cleanup(front.Close)
	private, err := x509.MarshalPKCS8PrivateKey(front.TLS.Certificates[0].PrivateKey)
	w.must(err)
	file := func(kind string, der []byte) string {
		return w.file(string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})))
	}
	return front.Listener.Addr().String(), file("CERTIFICATE", front.Certificate().Raw), file("PRIVATE KEY", private)
}

func TestDialWithNoTargetTakesAllFromTheEnvironment(t *testing.T) {
	w := newWorld(t, kinds[0], kinds[0].agreements(enforced))
	token := w.tokens("payments")["payments"]
	addr, cert, key := w.behindTLS()
	setEnvironment(t, map[string]string{
		"SERVER": addr, "TLS_CA": cert, "TLS_CERT": cert, "TLS_KEY": key, "TOKEN_FILE": w.file("\ufeff" + token + "\r\n"),
		"KEY_RING": w.file("one=" + base64.StdEncoding.EncodeToString(make([]byte, 32))),
	})
	rl, err := sdk.Dial(t.Context(), "", sdk.AsService("payments"))
	w.must(err)
	defer rl.Close()
	w.wantReply("charge 1")(w.start(w, rl)("a"))

	// A client with a target reads none of them, and so lacks the key of that result.
	w.wantRefusal("key ring lacks")(w.start(w, w.dial(sdk.WithToken(token)))("a"))
	w.wantEffects(1)
}

func TestOptionOutranksItsVariable(t *testing.T) {
	w := newWorld(t, kinds[0], kinds[0].agreements(enforced))
	setEnvironment(t, map[string]string{"SERVER": w.ledger.Addr(), "TOKEN": "wrong"})
	rl, err := sdk.Dial(t.Context(), "", sdk.AsService("payments"), sdk.WithToken(w.tokens("payments")["payments"]))
	w.must(err)
	defer rl.Close()
	w.wantReply("charge 1")(w.start(w, rl)("a"))
}

func TestDialNamesTheVariableThatIsWrong(t *testing.T) {
	w := newWorld(t, kinds[0], otherStep)
	missing, text := filepath.Join(t.TempDir(), "missing"), w.file("text")
	cases := map[string]map[string]string{
		"RETRYLEDGER_TOKEN_FILE: open":                   {"TOKEN_FILE": missing},
		"file is empty":                                  {"TOKEN_FILE": w.file("\n")},
		"not both":                                       {"TOKEN": "t", "TOKEN_FILE": text},
		"RETRYLEDGER_TLS must be true or false":          {"TLS": "please"},
		"holds no PEM certificate":                       {"TLS_CA": text},
		"go together":                                    {"TLS_KEY": text},
		"RETRYLEDGER_TLS_CERT and RETRYLEDGER_TLS_KEY: ": {"TLS_CERT": text, "TLS_KEY": text},
		"RETRYLEDGER_KEY_RING: " + text:                  {"KEY_RING": text},
	}
	for _, name := range []string{"SERVER", "TOKEN", "TOKEN_FILE", "TLS", "TLS_CA", "TLS_CERT", "TLS_KEY", "INSECURE", "KEY_RING"} {
		cases["RETRYLEDGER_"+name+" is set but empty"] = map[string]string{name: " "}
	}
	for want, variables := range cases {
		setEnvironment(t, variables)
		if _, set := variables["SERVER"]; !set {
			t.Setenv("RETRYLEDGER_SERVER", w.ledger.Addr())
		}
		_, err := sdk.Dial(t.Context(), "", sdk.AsService("payments"))
		w.wantRefusal(want)("", err)
	}
	setEnvironment(t, nil)
	_, err := sdk.Dial(t.Context(), "", sdk.AsService("payments"))
	w.wantRefusal("or set RETRYLEDGER_SERVER")("", err)
}
