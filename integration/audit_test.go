package integration

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

var monthOperations = flag.Int("month", 20_000, "the `number` of operations in the simulated month")

const auditMemoryLimit = 200e6

// plantedBreaches is "step kind layer example", as the month's -plant makes them.
var plantedBreaches = []string{
	"checkout/charge passive_retry gateway passive_retry",
	"checkout/charge undeclared_retry envoy undeclared_retry",
	"checkout/charge payload_changed orders payload_changed",
	"checkout/charge no_permit * no_permit",
	"checkout/charge unguarded_receiver payments unguarded_receiver",
	"checkout/charge contradiction payments contradiction",
	"checkout/charge broken_log broken_log",
	"checkout/charge id_mismatch id_mismatch",
	"edited/refund broken_thread",
	"rollout/misposted wrong_post wrong_post",
	"rollout/outdated client_too_old legacy client_too_old",
	"rollout/unposted missing_post missing_post",
	"rollout/watched overlap legacy overlap",
	"rollout/watched too_many_attempts legacy too_many_attempts",
	"rollout/watched applied_twice legacy applied_twice",
	"rollout/watched unenforced_rerun legacy unenforced_rerun",
	"rollout/watched no_id billing no_id",
	"rollout/watched bad_id billing bad_id",
	"rollout/watched bad_request billing bad_request",
}

// The stores take turns, so that neither is timed while the other works.
func TestMonthAuditsCleanAndShowsExactlyThePlantedBreaches(t *testing.T) {
	t.Parallel()
	t.Run("sqlite", func(t *testing.T) { auditMonth(t, harness.SQLite(t)) })
	t.Run("postgres", func(t *testing.T) { auditMonth(t, pgtest.DSN(t)) })
}

func TestMonthOfLostRepliesShowsEachRetryWithinTheMemoryLimit(t *testing.T) {
	t.Parallel()
	db := harness.SQLite(t)
	if result, _ := watchToEnd(harness.Start(t, harness.Program(t, "integration/internal/month"), "-db", db, "-lost", fmt.Sprint("-operations=", *monthOperations))); result.Status != 0 {
		t.Fatalf("the simulation ended with status %d", result.Status)
	}
	suspects := measuredAudit(t, harness.Serve(t, db), 3, "--strict", "--step", "checkout/charge").GetSteps()[0].GetSuspects()
	if first := suspects.GetListed()[0]; suspects.GetCount() != uint64(*monthOperations/100) || first.GetKey().GetId() != "order-0000099" || first.GetEarlier().GetId() != "order-0000000" {
		t.Errorf("there are %d suspects, and the first is %v", suspects.GetCount(), first)
	}
}

func auditMonth(t *testing.T, db string) {
	simulate := func(arg string) string {
		result, _ := watchToEnd(harness.Start(t, harness.Program(t, "integration/internal/month"), "-db", db, arg))
		if result.Status != 0 {
			t.Fatalf("the simulation ended with status %d", result.Status)
		}
		return result.Stdout
	}
	want := &pb.AuditCounts{}
	harness.Must(t, protojson.Unmarshal([]byte(simulate(fmt.Sprint("-operations=", *monthOperations))), want))
	server := harness.Serve(t, db)

	report := measuredAudit(t, server, 0, "--strict")
	if !proto.Equal(report.GetCounts(), want) || want.GetOperations() != uint64(*monthOperations) {
		t.Errorf("the audit counted %v, and the simulation %v", report.GetCounts(), want)
	}
	var inDays uint64
	for _, day := range report.GetDays() {
		inDays += day.GetCounts().GetOperations()
	}
	if report.GetResult() != pb.AuditResult_AUDIT_RESULT_CLEAN || len(report.GetDays()) < 30 || inDays != want.GetOperations() {
		t.Errorf("the month is %v, with %d operations in %d days", report.GetResult(), inDays, len(report.GetDays()))
	}

	simulate("-plant")
	var found []string
	for _, step := range measuredAudit(t, server, 3).GetSteps() {
		for _, check := range explain.AuditChecks(step) {
			for _, breach := range check.GetBreaches() {
				line := step.GetStep() + " " + enum.Word(breach.GetKind()) + " " + breach.GetLayer()
				for _, key := range breach.GetExamples() {
					line += " " + key.GetId()
				}
				found = append(found, strings.Join(strings.Fields(line), " "))
			}
		}
	}
	if !slices.Equal(found, plantedBreaches) {
		t.Errorf("found:\n%s\nplanted:\n%s", strings.Join(found, "\n"), strings.Join(plantedBreaches, "\n"))
	}
	for number := range pb.AuditKind_name {
		kind := enum.Word(pb.AuditKind(number))
		if isBreach := number > 0 && number < 400; isBreach && !strings.Contains(strings.Join(plantedBreaches, " \n")+" ", " "+kind+" ") {
			t.Errorf("no %s is planted", kind)
		}
	}
}

// measuredAudit runs the command, logs its time, and holds both processes together to the memory limit.
func measuredAudit(t *testing.T, server *harness.Server, status int, flags ...string) *pb.AuditReport {
	t.Helper()
	cmd := exec.Command(harness.Binary(t), append([]string{"audit", "--json", "--server", server.Addr}, flags...)...)
	began := time.Now()
	result, commandPeak := watchToEnd(harness.StartCommand(t, cmd))
	took, serverPeak := time.Since(began), peakMemory(server.PID())
	if result.Status != status {
		t.Fatalf("the audit's status is %d, want %d", result.Status, status)
	}
	report := &pb.AuditReport{}
	harness.Must(t, protojson.Unmarshal([]byte(result.Stdout), report))
	t.Logf("%s: %s in %s; peak memory %.0f MB in the server and %.0f MB in the command", enum.Word(report.GetResult()),
		explain.Tally(report.GetCounts().GetOperations(), "operation"), took.Round(10*time.Millisecond), serverPeak/1e6, commandPeak/1e6)
	if serverPeak == 0 {
		t.Log("memory was not measured: this system has no /proc")
	}
	if serverPeak+commandPeak > auditMemoryLimit {
		t.Errorf("that is over %.0f MB", auditMemoryLimit/1e6)
	}
	return report
}

// watchToEnd waits for a process, however long it takes, and samples its peak
// memory meanwhile. The figure that wait4 gives would include this process's own.
func watchToEnd(p *harness.Process) (_ harness.Result, peak float64) {
	for ; !p.Exited(); time.Sleep(10 * time.Millisecond) {
		peak = max(peak, peakMemory(p.PID()))
	}
	return p.Wait(), peak
}

var highWaterMark = regexp.MustCompile(`VmHWM:\s*(\d+) kB`)

// peakMemory is the most that a live process has held, in bytes, or 0 if that is not known.
func peakMemory(pid int) float64 {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	match := highWaterMark.FindSubmatch(status)
	if match == nil {
		return 0
	}
	kibibytes, _ := strconv.ParseFloat(string(match[1]), 64)
	return kibibytes * 1024
}
