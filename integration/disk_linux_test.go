package integration

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/integration/internal/shop"
)

func TestIdleServerIsUnreadyWhileItsFilesCannotGrow(t *testing.T) {
	t.Parallel()
	db := harness.SQLite(t)
	server := harness.Serve(t, db, shop.Agreement(t, unhurried))
	health := healthpb.NewHealthClient(harness.Conn(t, server.Addr))
	get := func(path string) int {
		resp, err := http.Get("http://" + server.HTTP + path)
		harness.Must(t, err)
		defer resp.Body.Close()
		return resp.StatusCode
	}
	await := func(code int) {
		t.Helper()
		harness.Eventually(t, func() error {
			resp, err := health.Check(t.Context(), &healthpb.HealthCheckRequest{})
			if ready, live := get("/readyz"), get("/healthz"); ready != code || live != http.StatusOK || resp.GetStatus() != healthpb.HealthCheckResponse_SERVING {
				return fmt.Errorf("/readyz is %d, /healthz %d, and gRPC's health %v", ready, live, resp)
			}
			return err
		})
	}
	var usual unix.Rlimit
	harness.Must(t, unix.Getrlimit(unix.RLIMIT_FSIZE, &usual))
	limit := func(bytes uint64) {
		harness.Must(t, unix.Prlimit(server.PID(), unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: bytes, Max: usual.Max}, nil))
	}

	await(http.StatusOK)
	log, err := os.Stat(db + "-wal")
	harness.Must(t, err)
	limit(uint64(log.Size()))
	await(http.StatusServiceUnavailable)
	limit(usual.Cur)
	await(http.StatusOK)

	payments := new(shop.Payments)
	charge, err := shop.Charge(t.Context(), shop.Orders(t, server.Addr, payments.Serve(t, server.Addr)), "a")
	payments.WantOnce(t, "a", charge, err)
	server.Terminate()
	if out := server.Output(); !strings.Contains(out, "cannot write to the database") || !strings.Contains(out, "can write to the database again") {
		t.Errorf("the log is:\n%s", out)
	}
	if left, err := filepath.Glob(db + "-space-*"); err != nil || len(left) > 0 {
		t.Errorf("the checks left %q: %v", left, err)
	}
}
