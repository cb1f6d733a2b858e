package monitoring_test

import (
	"bufio"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/server"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, file string) string {
	t.Helper()
	data, err := os.ReadFile(file)
	check(t, err)
	return string(data)
}

func TestPromtoolAcceptsTheConfigurationAndEveryAlertIsTested(t *testing.T) {
	t.Parallel()
	promtool := pgtest.Need(t, "promtool")
	for _, args := range []string{"check config prometheus.yml", "test rules alerts_test.yml"} {
		if out, err := exec.CommandContext(t.Context(), promtool, strings.Fields(args)...).CombinedOutput(); err != nil {
			t.Errorf("promtool %s: %v\n%s", args, err, out)
		}
	}
	for _, alert := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(read(t, "alerts.yml"), -1) {
		if !strings.Contains(read(t, "alerts_test.yml"), "alertname: "+alert[1]) {
			t.Errorf("%s has no test", alert[1])
		}
	}
}

func TestPrometheusScrapesAServerUnderLoad(t *testing.T) {
	t.Parallel()
	program := pgtest.Need(t, "prometheus")
	ledger, target := startServer(t)
	prometheus := startPrometheus(t, program, target)
	spendRatio(t, ledger)

	// Calls go on until Prometheus has seen the count rise, and an alert fire.
	operations := 0
	callUntil := func(query string) {
		t.Helper()
		for deadline := time.Now().Add(2 * time.Minute); !holds(t, prometheus, query); {
			if time.Now().After(deadline) {
				t.Fatalf("never true: %s", query)
			}
			operations += call(t, ledger)
			time.Sleep(50 * time.Millisecond) // leaves Prometheus a share of a small machine
		}
	}
	callUntil(`changes(retryledger_attempts_total{status="OK"}[5m]) >= 2`)
	callUntil(`ALERTS{alertname="RetryledgerAgreementBreached", alertstate="firing", kind="payload_changed"}`)

	queries := []string{
		fmt.Sprintf(`sum(retryledger_attempts_total{step="shop/charge"}) == %d`, operations),
		fmt.Sprintf(`sum(retryledger_uncertain_operations) == %d`, operations/perCall),
	}
	// No alert and no line of the manual may rest on a metric that does not exist.
	named := read(t, "alerts.yml") + read(t, "../../docs/monitoring.md")
	for _, metric := range regexp.MustCompile(`retryledger_[a-z_]+`).FindAllString(named, -1) {
		queries = append(queries, fmt.Sprintf(`{__name__=~"%s(_count)?"}`, metric))
	}
	deadline := time.Now().Add(time.Minute)
	for _, query := range queries {
		for !holds(t, prometheus, query) {
			if time.Now().After(deadline) {
				t.Fatalf("never true: %s", query)
			}
			time.Sleep(50 * time.Millisecond)
		}
	}
}

func startServer(t *testing.T) (_ pb.LedgerClient, httpAddress string) {
	step := &pb.Agreement{Step: "shop/charge", Sender: "orders", Receiver: "payments", Binding: &pb.Agreement_Grpc{Grpc: "/shop.v1.Payments/Charge"}}
	limited := &pb.Agreement{
		Step: "shop/refund", Sender: "orders", Receiver: "payments", Binding: &pb.Agreement_Grpc{Grpc: "/shop.v1.Payments/Refund"},
		RetryRatioPercent: new(0.0), Backoff: &pb.Backoff{Initial: durationpb.New(0)},
	}
	now := time.Now() // no deadline passes, however slow the machine
	s, err := server.Open(t.Context(), server.Config{DB: ":memory:", Agreements: []*pb.Agreement{step, limited}, Now: func() time.Time { return now }})
	check(t, err)
	rpc, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	web, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	served := make(chan error, 1)
	go func() { served <- s.Serve(t.Context(), rpc, web) }()
	conn, err := grpc.NewClient(rpc.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(t, err)
	t.Cleanup(func() {
		conn.Close()
		check(t, <-served)
		check(t, s.Close())
	})
	return pb.NewLedgerClient(conn), web.Addr().String()
}

// spendRatio asks for more retries than a step's ratio allows.
func spendRatio(t *testing.T, ledger pb.LedgerClient) {
	for range 11 {
		req := &pb.RecordAttemptRequest{
			Key: &pb.OperationKey{Step: "shop/refund", Id: rand.Text()}, Service: "orders", Revision: 1, Token: []byte(rand.Text()),
			Intent: pb.Intent_INTENT_SEND, Fingerprint: &pb.Fingerprint{Digest: []byte("a")},
		}
		sent, err := ledger.RecordAttempt(t.Context(), req)
		check(t, err)
		req.Token, req.Round = []byte(rand.Text()), 1
		req.Ending = &pb.Ending{Permit: sent.GetAnswer().GetPermit(), Status: "UNAVAILABLE"}
		_, err = ledger.RecordAttempt(t.Context(), req)
		check(t, err)
	}
}

const perCall = 20

// call runs perCall operations. The first ends uncertain, and is then sent with another payload.
func call(t *testing.T, ledger pb.LedgerClient) int {
	var sends, work pb.BatchRequest
	send := func(key *pb.OperationKey, payload string) *pb.BatchItem {
		return &pb.BatchItem{Request: &pb.BatchItem_RecordAttempt{RecordAttempt: &pb.RecordAttemptRequest{
			Key: key, Service: "orders", Revision: 1, Token: []byte(rand.Text()),
			Intent: pb.Intent_INTENT_SEND, Fingerprint: &pb.Fingerprint{Digest: []byte(payload)},
		}}}
	}
	for range perCall {
		sends.Items = append(sends.Items, send(&pb.OperationKey{Step: "shop/charge", Id: rand.Text()}, "a"))
	}
	permits, err := ledger.Batch(t.Context(), &sends)
	check(t, err)
	for i, item := range sends.GetItems() {
		sent := item.GetRecordAttempt()
		claim := &pb.ClaimRequest{
			Key: sent.GetKey(), Service: "payments", Revision: 1, Token: []byte(rand.Text()),
			Permit: permits.GetResults()[i].GetRecordAttempt().GetAnswer().GetPermit(), Fingerprint: sent.GetFingerprint(),
		}
		report := &pb.CompleteRequest{Key: sent.GetKey(), Service: "payments", ClaimToken: claim.GetToken(), Outcome: pb.Outcome_OUTCOME_COMPLETED, Status: "OK"}
		work.Items = append(work.Items,
			&pb.BatchItem{Request: &pb.BatchItem_Claim{Claim: claim}}, &pb.BatchItem{Request: &pb.BatchItem_Complete{Complete: report}})
		if i == 0 {
			report.Outcome, report.Status = pb.Outcome_OUTCOME_UNCERTAIN, "INTERNAL"
			work.Items = append(work.Items, send(sent.GetKey(), "b"))
		}
	}
	_, err = ledger.Batch(t.Context(), &work)
	check(t, err)
	return perCall
}

// startPrometheus runs the example's configuration, faster and on the test's server, and returns its address.
func startPrometheus(t *testing.T, program, target string) string {
	dir := t.TempDir()
	config := strings.NewReplacer("127.0.0.1:7412", target, "15s", "1s").Replace(read(t, "prometheus.yml"))
	check(t, os.WriteFile(filepath.Join(dir, "prometheus.yml"), []byte(config), 0o600))
	check(t, os.WriteFile(filepath.Join(dir, "alerts.yml"), []byte(read(t, "alerts.yml")), 0o600))

	ctx, cancel := context.WithTimeout(t.Context(), 4*time.Minute)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, program, "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0")
	cmd.Dir = dir
	log, err := cmd.StderrPipe()
	check(t, err)
	check(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // killed when the test's context ends

	listening := regexp.MustCompile(`Listening on.* address=(127\.0\.0\.1:[1-9]\d*)`)
	var seen strings.Builder
	for lines := bufio.NewScanner(log); lines.Scan(); {
		if match := listening.FindStringSubmatch(lines.Text()); match != nil {
			go func() { _, _ = io.Copy(io.Discard, log) }()
			return match[1]
		}
		fmt.Fprintln(&seen, lines.Text())
	}
	t.Fatalf("Prometheus never listened:\n%s", &seen)
	return ""
}

// holds reports whether a query has any result.
func holds(t *testing.T, prometheus, query string) bool {
	t.Helper()
	resp, err := http.Get("http://" + prometheus + "/api/v1/query?query=" + url.QueryEscape(query))
	check(t, err)
	defer resp.Body.Close()
	if resp.StatusCode == http.StatusServiceUnavailable {
		return false // still starting
	}
	var answer struct {
		Error string
		Data  struct{ Result []json.RawMessage }
	}
	check(t, json.NewDecoder(resp.Body).Decode(&answer))
	if answer.Error != "" {
		t.Fatalf("%s: %s", query, answer.Error)
	}
	return len(answer.Data.Result) > 0
}
