package cli

import (
	"bufio"
	"context"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

// serveLine runs `serve` with a JSON log until the test ends, and returns the addresses that it logged.
func serveLine(t *testing.T, args ...string) (addresses struct{ Msg, GRPC, HTTP string }) {
	t.Helper()
	ctx, stop := context.WithCancel(context.Background())
	log, stderr := io.Pipe()
	status := make(chan int, 1)
	go func() {
		defer stderr.Close()
		status <- Run(ctx, append([]string{"serve"}, args...), nil, io.Discard, stderr)
	}()
	t.Cleanup(func() {
		if stop(); <-status != exitOK {
			t.Error("serve did not stop cleanly")
		}
	})
	lines := bufio.NewReader(log)
	first, _ := lines.ReadString('\n')
	for strings.Contains(first, "registered with other rules") {
		first, _ = lines.ReadString('\n')
	}
	go func() { _, _ = io.Copy(io.Discard, log) }()
	if json.Unmarshal([]byte(first), &addresses) != nil || addresses.Msg != "serving" {
		t.Fatalf("serve began with %q", first)
	}
	return addresses
}

func TestServeTakesItsSettingsFromVariablesUnlessAFlagIsGiven(t *testing.T) {
	db := filepath.Join(t.TempDir(), "ledger.db")
	for name, value := range map[string]string{
		"LISTEN": "127.0.0.1:0", "HTTP": "not an address", "DB": db, "LOG_FORMAT": "JSON", "AGREEMENTS": scratchFile(t, "shop.yaml", shopAgreements),
	} {
		t.Setenv("RETRYLEDGER_"+name, value)
	}
	addresses := serveLine(t, "--http", "off")
	runLine(t.Context(), t, "", "steps", "--server", addresses.GRPC).want(exitOK, "shop/charge")
	if _, err := os.Stat(db); err != nil || addresses.HTTP != "" {
		t.Errorf("the database: %v; HTTP: %q", err, addresses.HTTP)
	}
	t.Setenv("RETRYLEDGER_INSECURE", "perhaps")
	runLine(t.Context(), t, "", "serve").want(exitWrongCall, "RETRYLEDGER_INSECURE is not a valid bool")
}

func TestServeReadsThePostgreSQLURLFromAFile(t *testing.T) {
	t.Parallel()
	file := scratchFile(t, "url", pgtest.DSN(t)+"\r\n")
	addresses := serveLine(t, "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--log-format", "json", "--db-url-file", file)
	if addresses.HTTP == "" || strings.HasSuffix(addresses.HTTP, ":0") {
		t.Errorf("the HTTP port is logged as %q", addresses.HTTP)
	}
	runLine(t.Context(), t, "", "migrate", "--db-url-file", file).want(exitOK, "up to date")
}

func TestServeWithoutMigratingStartsOnlyAfterMigrate(t *testing.T) {
	t.Parallel()
	for _, db := range []string{filepath.Join(t.TempDir(), "missing.db"), scratchFile(t, "empty.db", ""), pgtest.DSN(t)} {
		flags := []string{"--listen", "127.0.0.1:0", "--http", "off", "--log-format", "json", "--db", db, "--no-migrate"}
		runLine(t.Context(), t, "", append([]string{"serve"}, flags...)...).want(exitFailure, "at schema 0", "run `retryledger migrate`")
		runLine(t.Context(), t, "", "migrate", "--db", db).want(exitOK, "from schema 0")
		serveLine(t, flags...)
	}
}

func TestServeNamesEachMistakeAndLeavesNoDatabase(t *testing.T) {
	t.Parallel()
	db, taken := filepath.Join(t.TempDir(), "ledger.db"), loopbackListener(t).Addr().String()
	serve := func(args ...string) printed {
		return runLine(t.Context(), t, "", append([]string{"serve", "--listen", "127.0.0.1:0", "--http", "off"}, args...)...).without("hunter2")
	}
	serve("--db", db, "--listen", "7411").want(exitWrongCall, "--listen must be HOST:PORT")
	serve("--db", db, "--http", taken).want(exitFailure, "--http:", "address already in use")
	serve("--db", db, "--metrics", taken).want(exitFailure, "--metrics:", "address already in use")
	serve("--db", db, "--drain", "-1s").want(exitWrongCall, "--drain must not be negative")
	serve("--db", db, "--log-level", "loud").want(exitWrongCall, "--log-level must be")
	serve("--db", db, "--log-format", "xml").want(exitWrongCall, "--log-format must be")
	serve("--db", db, "--tls-cert", "cert.pem").want(exitWrongCall, "both --tls-cert and --tls-key")
	serve("--db", db, "--agreements", scratchFile(t, "bad.yaml", "workflow: shop\nstepz:\n")).want(exitFailure, "bad.yaml:2")
	serve("--db", db, "--db-url-file", "url").want(exitWrongCall, "not both")
	serve("--db", "").want(exitWrongCall, "empty")
	serve("--db", ":memory:").want(exitWrongCall, "would forget")
	serve("--db", "postgres://ledger:hunter2@"+taken+"/ledger?sslmode=nonsense").want(exitFailure, "PostgreSQL")
	serve("--db-url-file", "postgres://ledger:hunter2@"+taken).want(exitWrongCall, "takes the path of a file")
	serve("--db-url-file", scratchFile(t, "url", "hunter2\n")).want(exitFailure, "must hold one line")
	if _, err := os.Stat(db); err == nil {
		t.Error("a refused start left a database")
	}
}
