package server

import (
	"net/http"
	"testing"
)

func TestDrainFailsOnlyReadinessAndGoesOnServing(t *testing.T) {
	t.Parallel()
	n := openNode(t, sqliteFile(t), func(s *setup) { s.Drain = never })
	rpc := listen(t)
	n.serve(rpc, listen(t))
	equal(t, "readiness", n.code("/readyz"), http.StatusOK)
	n.stop()
	n.awaitReady(false, serving)
	n.complete(success(n.claimed("a"), "done"))

	rpc.Close()
	equal(t, "a port that fails ends the drain with an error", n.served() != nil, true)
	n.served = func() error { return nil }
}

func TestMetricsPortNeedsNoCertificateAndServesNoPage(t *testing.T) {
	t.Parallel()
	cert, metrics := newCertificate(t), listen(t)
	n := start(t, sqliteFile(t), cert.install(t, t.TempDir()), func(s *setup) { s.TLSClientCA, s.Metrics = s.TLSCert, metrics })
	equal(t, "without a certificate", n.reach(cert), neitherPort)
	n.web = metrics.Addr().String()
	for path, want := range map[string]int{
		"/healthz": http.StatusOK, "/readyz": http.StatusOK, "/metrics": http.StatusOK, "/": http.StatusNotFound, "/operations": http.StatusNotFound,
	} {
		equal(t, path, n.code(path), want)
	}
}
