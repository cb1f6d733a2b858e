package integration

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/integration/internal/harness"
)

const outsideProgram = `package main

import (
	"context"
	"fmt"
	"net/http"
	"os"

	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

func main() {
	rl, err := sdk.Dial(context.Background(), os.Args[1], sdk.AsService("mailer"))
	if err != nil {
		panic(err)
	}
	defer rl.Close()
	http.DefaultClient.Transport = httpguard.Transport(rl, http.DefaultTransport)
	for run := range 2 {
		result, err := rl.Do(context.Background(), "mail/send", "mail-1", nil, func(context.Context) ([]byte, error) {
			return fmt.Append(nil, "run ", run), nil
		})
		fmt.Println(string(result), sdk.OutcomeOf(err))
	}
}
`

func TestProgramInAnotherModuleLinksNoServerOrDatabase(t *testing.T) {
	t.Parallel()
	root, err := filepath.Abs("..")
	harness.Must(t, err)
	folder := filepath.Dir(harness.File(t, "main.go", outsideProgram))
	// With our requirements, it builds from the module cache alone.
	for _, name := range []string{"go.mod", "go.sum"} {
		data, err := os.ReadFile(filepath.Join(root, name))
		harness.Must(t, err)
		if strings.Contains(string(data), "=>") {
			t.Errorf("%s has a replacement, which other modules would ignore", name)
		}
		harness.Must(t, os.WriteFile(filepath.Join(folder, name), data, 0o600))
	}
	goTool := func(args ...string) string {
		t.Helper()
		cmd := exec.CommandContext(t.Context(), "go", args...)
		cmd.Dir, cmd.Env = folder, append(os.Environ(), "GOWORK=off", "GOPROXY=off")
		output, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("%s: %v\n%s", cmd, err, output)
		}
		return string(output)
	}
	goTool("mod", "edit", "-module=example.com/mailer", "-require="+harness.Module+"@v0.0.0", "-replace="+harness.Module+"="+root)
	goTool("build", "-ldflags=-s -w", "-o=mailer", ".")

	linked, elsewhere := goTool("list", "-deps", "."), goTool("list", "-deps", harness.Module+"/server", harness.Module+"/sdk/connectguard")
	withSQL := goTool("list", "-deps", harness.Module+"/sdk/sqltx/...")
	for _, driver := range []string{"github.com/jackc/", "github.com/go-sql-driver/", "modernc.org/"} {
		if strings.Contains(linked+withSQL, "\n"+driver) {
			t.Errorf("sdk or sqltx links %s", driver)
		}
	}
	for _, prefix := range []string{"github.com/jackc/", "modernc.org/", "connectrpc.com/", harness.Module + "/server", harness.Module + "/internal/server/store", harness.Module + "/migrations"} {
		if strings.Contains(linked, "\n"+prefix) {
			t.Errorf("the program links %s", prefix)
		}
		if !strings.Contains(elsewhere, "\n"+prefix) {
			t.Errorf("not even the server or connectguard links %s, so its absence proves nothing", prefix)
		}
	}

	server := harness.Serve(t, harness.SQLite(t), harness.Agreements(t, `{workflow: mail, steps: {send: {sender: "*", receiver: mailer, function: true}}}`))
	if got := harness.Start(t, filepath.Join(folder, "mailer"), server.Addr).Wait(); got.Stdout != strings.Repeat("run 0 completed\n", 2) {
		t.Errorf("the program ended as %+v, want the first run's result twice", got)
	}
}
