package cli

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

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

	f.run("ops", "show", "shop/charge", "order-1", sender).want(exitFailure, "needs an operator's token").without("step is missing")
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
