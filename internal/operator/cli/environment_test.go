package cli

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

func setVariables(t *testing.T, variables map[string]string) {
	for name, value := range variables {
		t.Setenv("RETRYLEDGER_"+name, value)
	}
}

func TestProxyTakesItsSettingsFromVariablesUnlessAFlagIsGiven(t *testing.T) {
	f := newFixture(t)
	operator := strings.TrimSpace(tokenLine(t, "create", "--server", f.address, "oncall", "--role=operator").want(exitOK).stdout)
	token := tokenLine(t, "create", "--server", f.address, "--token", operator, "orders", "--role=service").want(exitOK).stdout
	setVariables(t, map[string]string{
		"LISTEN": "", "UPSTREAM": countingUpstream(t) + "\n", "AS": "orders", "SCOPE_HEADER": "none", "MAX_BODY": "1KiB",
		"METRICS": "127.0.0.1:0", "TOKEN_FILE": scratchFile(t, "token", token), "ALLOW_ORIGIN": "https://a.example, https://b.example",
		"PORT": "tcp://" + f.address, "SERVICE_HOST": "127.0.0.1", "TOKEN": "",
	})
	listen, metrics, _ := f.runProxy()
	for _, c := range [][4]string{
		{"POST", listen + "/orders", "x", "200 effect 1"},
		{"POST", listen + "/orders", "x", "200 effect 1"},
		{"POST", listen + "/orders", strings.Repeat("x", 1025), "limit of 1024 bytes"},
		{"GET", metrics + "/readyz", "", "200 ok"},
		{"GET", listen + "/readyz", "", "200 effect 2"},
	} {
		if got := f.throughProxy(c[0], c[1], c[2]); !strings.Contains(got, c[3]) {
			t.Errorf("%s %s: got %q, want %q", c[0], c[1], got, c[3])
		}
	}

	proxy := []string{"proxy", "--listen=127.0.0.1:0"}
	f.run(append(proxy, "--token", operator)...).want(exitFailure, "act as orders")
	t.Setenv("RETRYLEDGER_TOKEN", operator)
	f.run(proxy...).want(exitWrongCall, "set RETRYLEDGER_TOKEN or RETRYLEDGER_TOKEN_FILE, not both")
	t.Setenv("RETRYLEDGER_OUTGOING", "perhaps")
	f.run(proxy...).want(exitWrongCall, "RETRYLEDGER_OUTGOING is not a valid bool")
}

func TestReleasedProxyCommandLineWorksInAServersEnvironment(t *testing.T) {
	f := newFixture(t)
	setVariables(t, map[string]string{
		"LISTEN": f.address, "TLS_CERT": "server.pem", "TLS_KEY": "server.key", "AGREEMENTS": "server.yaml", "INSECURE": "", "LOG_LEVEL": "error",
		"LOG_FORMAT": "json", "METRICS": "127.0.0.1:0",
	})
	listen, metrics, log := f.runProxy("--upstream", countingUpstream(t), "--as", "orders", "--scope-header", "none")
	printed{t, exitOK, f.throughProxy("POST", listen+"/orders", "x") + f.throughProxy("GET", metrics+"/readyz", ""), log}.
		want(exitOK, "200 effect 1", "200 ok", "variable=RETRYLEDGER_TLS_CERT give=--tls-cert")
}

func eachFlag(cmd *cobra.Command, visit func(*pflag.Flag)) {
	cmd.Flags().VisitAll(visit)
	cmd.PersistentFlags().VisitAll(visit)
}

func TestProxyRefusesEachEmptyVariableByName(t *testing.T) {
	eachFlag(newProxyCommand(), func(flag *pflag.Flag) {
		if slices.Contains(readElsewhere, flag.Name) {
			return
		}
		t.Run(flag.Name, func(t *testing.T) {
			for _, value := range emptyValues {
				t.Setenv(flagVariable(flag.Name), value)
				refusedAsEmpty(t, flagVariable(flag.Name)+" is set but empty", "proxy")
			}
		})
	})
}

func TestServeTakesAnEmptyVariableAsUnsetButNotABlankOne(t *testing.T) {
	setVariables(t, map[string]string{"LOG_LEVEL": "", "TLS_CLIENT_CA": " "})
	refusedAsEmpty(t, "RETRYLEDGER_TLS_CLIENT_CA is set but empty", serveAnywhere...)
	t.Setenv("RETRYLEDGER_TLS_CLIENT_CA", "")
	serveLine(t, "--listen=127.0.0.1:0", "--http=off", "--log-format=json", "--db", scratchFile(t, "ledger.db", ""))
}

func TestNoVariableIsOneThatKubernetesSetsForAService(t *testing.T) {
	t.Parallel()
	ofService := regexp.MustCompile(`_(PORT|SERVICE_HOST)(_|$)`)
	for _, cmd := range []*cobra.Command{newServeCommand(), newProxyCommand()} {
		eachFlag(cmd, func(flag *pflag.Flag) {
			if name := flagVariable(flag.Name); ofService.MatchString(name) {
				t.Errorf("a service's name could set %s, and so %s --%s", name, cmd.Name(), flag.Name)
			}
		})
	}
}
