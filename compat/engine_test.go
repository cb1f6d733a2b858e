package compat

import (
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/server"
)

// engine is a new database, whose clock a test can set.
type engine interface {
	// at configures a server whose clock runs on from start.
	at(start time.Time) server.Config
	// save and load need the server stopped.
	save(folder string)
	load(folder string)
}

func eachEngine(t *testing.T, test func(t *testing.T, name string, db engine)) {
	t.Run("sqlite", func(t *testing.T) {
		t.Parallel()
		test(t, "sqlite", sqliteEngine{t, filepath.Join(t.TempDir(), "ledger.db")})
	})
	t.Run("postgres", func(t *testing.T) {
		t.Parallel()
		test(t, "postgres", postgresEngine{t, pgtest.DSN(t), pgtest.DSN(t)})
	})
}

type sqliteEngine struct {
	t    *testing.T
	file string
}

func (e sqliteEngine) at(start time.Time) server.Config {
	began := time.Now()
	return server.Config{DB: e.file, Now: func() time.Time { return start.Add(time.Since(began)) }}
}

func (e sqliteEngine) save(folder string) {
	write(e.t, filepath.Join(folder, "ledger.sqlite"), read(e.t, e.file))
}

func (e sqliteEngine) load(folder string) {
	write(e.t, e.file, read(e.t, filepath.Join(folder, "ledger.sqlite")))
}

// dumpedSchema stands for the ledger's schema in a dump.
const dumpedSchema = "recorded_ledger"

// postgresEngine has one schema for the ledger, and one for a function that hides PostgreSQL's clock.
type postgresEngine struct {
	t             *testing.T
	ledger, clock string
}

func (e postgresEngine) schema(dsn string) string {
	_, name, _ := strings.Cut(must(url.Parse(dsn))(e.t).Query().Get("options"), "=")
	return name
}

func (e postgresEngine) at(start time.Time) server.Config {
	pgtest.Exec(e.t, e.clock, fmt.Sprintf(`CREATE OR REPLACE FUNCTION clock_timestamp() RETURNS timestamptz
		LANGUAGE sql AS $$ SELECT pg_catalog.clock_timestamp() + interval '%d seconds' $$`, start.Unix()-time.Now().Unix()))
	schema := e.schema(e.ledger)
	return server.Config{DB: strings.Replace(e.ledger, schema, schema+","+e.schema(e.clock)+",pg_catalog", 1)}
}

// dumpNoise is what would tie a dump to one version of PostgreSQL or of psql.
var dumpNoise = regexp.MustCompile(`(?m)^(--|\\(un)?restrict |SET transaction_timeout ).*\n|^\n`)

func (e postgresEngine) save(folder string) {
	write(e.t, filepath.Join(folder, "ledger.sql"), e.dump())
}

func (e postgresEngine) load(folder string) {
	e.restore(read(e.t, filepath.Join(folder, "ledger.sql")))
}

func (e postgresEngine) dump() string {
	dump := e.run("", "pg_dump", "--no-owner", "--no-privileges", "--schema", e.schema(e.ledger))
	return strings.ReplaceAll(dumpNoise.ReplaceAllString(dump, ""), e.schema(e.ledger), dumpedSchema)
}

func (e postgresEngine) restore(dump string) {
	script := "DROP SCHEMA " + dumpedSchema + ";\n" + dump
	e.run(strings.ReplaceAll(script, dumpedSchema, e.schema(e.ledger)), "psql", "--no-psqlrc", "--single-transaction", "--set=ON_ERROR_STOP=1", "--file=-")
}

func (e postgresEngine) run(stdin, program string, args ...string) string {
	var stderr strings.Builder
	cmd := exec.CommandContext(e.t.Context(), pgtest.Need(e.t, program), append(args, e.ledger)...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(stdin), &stderr
	output, err := cmd.Output()
	if err != nil {
		e.t.Fatalf("%s: %v\n%s", program, err, &stderr)
	}
	return string(output)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		check(t, err)
		return value
	}
}

func read(t *testing.T, file string) string {
	t.Helper()
	return string(must(os.ReadFile(file))(t))
}

func write(t *testing.T, file, text string) {
	t.Helper()
	check(t, os.WriteFile(file, []byte(text), 0o666))
}
