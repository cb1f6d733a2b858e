package cli

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func tokenLine(t *testing.T, args ...string) printed {
	return runLine(t.Context(), t, "", append([]string{"token"}, args...)...)
}

func idOfSecret(secret string) string { return fmt.Sprintf("%.6x", sha256.Sum256([]byte(secret))) }

func TestTokensAreKeptThroughAServer(t *testing.T) {
	t.Parallel()
	server := "--server=" + newFixture(t).address
	tokenLine(t, "list", server).want(exitOK, "There are no tokens")
	tokenLine(t, "create", "orders", "--role", "service", server).want(exitFailure, "must be an operator's")
	first := tokenLine(t, "create", "oncall", "--role", "Operator", server).want(exitOK, "only this once")
	operator := "--token-file=" + scratchFile(t, "token", first.stdout)
	tokenLine(t, "list", server).want(exitFailure, "needs an access token")

	secret := strings.TrimSpace(tokenLine(t, "create", "orders", "--role", "service", server, operator).want(exitOK).stdout)
	tokenLine(t, "list", server, "--token", secret).want(exitFailure, "role service may not")
	tokenLine(t, "revoke", secret, server, operator).want(exitFailure, "no token has this ID").without(secret)
	tokenLine(t, "revoke", idOfSecret(secret), server, operator).want(exitOK, "of service orders")
	tokenLine(t, "list", server, "--token", secret).want(exitFailure, "was revoked")
	tokenLine(t, "list", server, operator).
		want(exitOK, "oncall operator 2026-03-01T06:00:00Z -", idOfSecret(secret)+" orders service 2026-03-01T06:00:00Z 2026-03-01T06:00:00Z").without(secret)
	tokenLine(t, "list", server, operator, "--json").want(exitOK, `"revokedBy": "oncall"`).without("hash")
}

func TestAServiceTokenIsToldWhatItCannotDo(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	key := chargeKey("order-1")
	f.report(key, f.begin(key), pb.Outcome_OUTCOME_UNCERTAIN)
	operator := "--token-file=" + scratchFile(t, "token", f.run("token", "create", "oncall", "--role", "operator").want(exitOK).stdout)
	sender := "--token-file=" + scratchFile(t, "token", f.run("token", "create", "orders", "--role", "service", operator).want(exitOK).stdout)

	f.run("ops", "show", "shop/charge", "order-1", sender).want(exitFailure, "an operator's token").without("step is missing")
	f.run("ops", "resolve", "shop/charge", "order-1", "--as", "failed", "--why", "absent", sender).
		want(exitFailure, "nothing was recorded").without("To see whether")
	f.run("ops", "list", "--step", "shop/charge", "--json", sender).want(exitOK, "order-1", "STATE_UNCERTAIN")
}

func TestTokensAreKeptStraightInTheDatabase(t *testing.T) {
	t.Parallel()
	db := filepath.Join(t.TempDir(), "ledger.db")
	tokenLine(t, "list", "--db", db).want(exitFailure, "neither a file that exists")
	tokenLine(t, "create", "orders", "--db", db).want(exitWrongCall, "--role must be")
	tokenLine(t, "list", "--db", db, "--server", "127.0.0.1:0").want(exitWrongCall, "not both")
	if _, err := os.Stat(db); err == nil {
		t.Error("a refused command left a database")
	}

	secret := strings.TrimSpace(tokenLine(t, "create", "oncall", "--role", "operator", "--db", db).want(exitOK).stdout)
	server := "--server=" + serveLine(t, "--listen", "127.0.0.1:0", "--http", "off", "--log-format", "json", "--db", db).GRPC
	runLine(t.Context(), t, "", "ops", "list", server).want(exitFailure, "needs an access token")
	runLine(t.Context(), t, "", "ops", "list", server, "--token", secret).want(exitOK)
	tokenLine(t, "revoke", idOfSecret(secret), "--db", db, "--json").want(exitOK, "revokedAt")
	tokenLine(t, "list", "--db", db).want(exitOK, idOfSecret(secret)+" oncall operator")
}

func TestTokenThatExpiresIsListedAndToldSo(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for value, why := range map[string]string{"": "not a duration", "30": "no unit", "0s": "above zero", "-1h": "negative", "1M": "minutes or months"} {
		f.run("token", "create", "oncall", "--role", "operator", "--expires="+value).want(exitWrongCall, "--expires", why)
	}
	operator := "--token=" + f.run("token", "create", "oncall", "--role", "operator").want(exitOK).without("expires").stdout
	viewer := "--token=" + f.run("token", "create", "support", "--role", "viewer", "--expires", "30d", operator).want(exitOK, "It expires at 2026-03-31T06:00:00Z").stdout
	f.run("ops", "list", viewer).want(exitOK)
	f.pass(30 * 24 * time.Hour)
	f.run("ops", "list", viewer).want(exitFailure, "the access token expired at 2026-03-31T06:00:00Z")
	f.run("token", "list", operator).want(exitOK, "oncall operator 2026-03-01T06:00:00Z - -", "support viewer 2026-03-01T06:00:00Z - 2026-03-31T06:00:00Z")
	f.run("token", "list", operator, "--json").want(exitOK, `"expiresAt": "2026-03-31T06:00:00Z"`)

	db := "--db=" + filepath.Join(t.TempDir(), "ledger.db")
	tokenLine(t, "create", "ci", "--role", "deployer", "--expires", "100d", db).want(exitOK)
	tokenLine(t, "list", db).want(exitOK, "ci deployer").without("(expired)")
	tokenLine(t, "create", "ci", "--role", "deployer", "--expires", "1us", db).want(exitOK)
	tokenLine(t, "list", db).want(exitOK, "(expired)")
}

func TestTokenFromAFileIsMadeOnceAndNeverComesBack(t *testing.T) {
	t.Parallel()
	const secret = "9f2c41d7b08e53a6c1f47e90d3b85a26"
	db, file := filepath.Join(t.TempDir(), "ledger.db"), scratchFile(t, "secret", "\ufeff"+secret+"\r\n")
	create := func(name, role string, more ...string) printed {
		return tokenLine(t, append([]string{"create", name, "--role", role, "--db", db, "--from-file", file}, more...)...).without(secret)
	}
	tokenLine(t, "create", "oncall", "--role", "operator", "--from-file", file).want(exitWrongCall, "needs --db")
	create("oncall", "operator", "--from-file=").want(exitWrongCall, "--from-file is empty")
	create("oncall", "operator", "--from-file", scratchFile(t, "weak", "hunter2\n")).want(exitFailure, "too weak", "openssl rand").without("hunter2")
	if _, err := os.Stat(db); err == nil {
		t.Error("a refused command left a database")
	}

	create("oncall", "operator").want(exitOK, "Created token "+idOfSecret(secret))
	create("oncall", "operator").want(exitOK, "Nothing to change")
	create("other", "operator").want(exitFailure, "already that of token", "operator oncall")
	create("oncall", "viewer").want(exitFailure, "already that of token")
	create("oncall", "operator", "--expires", "1d").want(exitFailure, "whether a token expires cannot change")
	server := "--server=" + serveLine(t, "--listen", "127.0.0.1:0", "--http", "off", "--log-format", "json", "--db", db).GRPC
	if list := tokenLine(t, "list", server, "--token-file", file).want(exitOK).stdout; strings.Count(list, "oncall") != 1 {
		t.Errorf("the tokens:\n%s", list)
	}

	tokenLine(t, "revoke", idOfSecret(secret), server, "--token-file", file).want(exitOK)
	create("oncall", "operator").want(exitOK, "It was revoked at", "put a new secret")
	tokenLine(t, "list", server, "--token-file", file).want(exitFailure, "was revoked")

	file = scratchFile(t, "next", "5be07a93c6d1482fe9a07c3d61b84f05")
	create("oncall", "operator", "--expires", "1us").want(exitOK, "It expires at")
	create("oncall", "operator", "--expires", "1d").want(exitOK, "It expired at", "put a new secret")
	tokenLine(t, "list", server, "--token-file", file).want(exitFailure, "expired at")
}

func TestLongRunningCommandsOutliveTheirTokens(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	operator := "--token=" + f.run("token", "create", "oncall", "--role", "operator").want(exitOK).stdout
	file := scratchFile(t, "to,ken", "")
	renew := func() {
		f.must(os.WriteFile(file, []byte(f.run("token", "create", "orders", "--role", "service", "--expires", "1h", operator).want(exitOK).stdout), 0o600))
	}
	renew()
	flags := []string{"--upstream", countingUpstream(t), "--as", "orders", "--scope-header", "none"}
	listen, _, _ := f.runProxy(append(flags, "--token-file", file)...)
	replays := func() {
		if got := f.throughProxy("POST", listen+"/orders", "x"); got != "200 effect 1" {
			t.Errorf("the proxy answered %q", got)
		}
	}
	replays()

	cancel := func(id string) {
		f.run("ops", "resolve", "shop/charge", id, "--as", "cancelled", "--why", "withdrawn", operator).want(exitOK)
	}
	cancel("first")
	first, err := os.ReadFile(file)
	f.must(err)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var stderr strings.Builder
	follower := writerFunc(func(line string) {
		if strings.Contains(line, "second") {
			stop()
			return
		}
		f.pass(time.Hour)
		renew()
		replays()
		cancel("second")
	})
	status := Run(ctx, []string{"ops", "settlements", "shop/charge", "--follow", "--server", f.address, "--token-file", file}, nil, follower, &stderr)
	printed{t, status, "", stderr.String()}.want(exitOK)
	f.run(append([]string{"proxy", "--listen", "127.0.0.1:0", "--token", string(first)}, flags...)...).want(exitFailure, "(the access token expired at 2026-03-01T07:00:00Z)")
}
