package httpwire

import (
	"encoding/json"
	"net/http"
	"slices"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

type statusBody struct {
	Step      string    `json:"step"`
	ID        string    `json:"id"`
	State     string    `json:"state"`
	Outcome   string    `json:"outcome"`
	Successor string    `json:"successor,omitempty"`
	CreatedAt time.Time `json:"created_at"`
	UpdatedAt time.Time `json:"updated_at"`
}

// StatusHandler tells callers where an operation of their own scope stands, on the Router's steps.
func (r *Router) StatusHandler() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		op, problem := r.status(req)
		if op == nil {
			if problem.Status == http.StatusMethodNotAllowed {
				w.Header().Set("Allow", "GET, HEAD")
			}
			problem.Write(w, req)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Cache-Control", "no-store")
		// A client that has left needs no reply.
		_ = json.NewEncoder(w).Encode(statusBody{
			Step:      op.GetKey().GetStep(),
			ID:        op.GetKey().GetId(),
			State:     enum.Word(op.GetState()),
			Outcome:   guard.FormatOutcome(guard.OutcomeOfRecord(op)),
			Successor: op.GetSuccessor(),
			CreatedAt: op.GetCreatedAt().AsTime(),
			UpdatedAt: op.GetUpdatedAt().AsTime(),
		})
	})
}

func (r *Router) status(req *http.Request) (*pb.Operation, Problem) {
	refuse := func(status int, reason pb.Reason, message string) (*pb.Operation, Problem) {
		problem := ProblemOf(guard.Refusal(reason, "%s", message))
		problem.Status = status
		return nil, problem
	}
	query := req.URL.Query()
	a := r.guard.Steps().Current(query.Get("step"))
	served := func(b protocol.Binding) bool {
		return b.Agreement.GetStep() == a.GetStep() && b.HTTP != "" && r.part(b) != ""
	}
	switch {
	case req.Method != http.MethodGet && req.Method != http.MethodHead:
		return refuse(http.StatusMethodNotAllowed, pb.Reason_REASON_BAD_REQUEST, "the status route only reads: use GET")
	case len(query["step"]) != 1 || len(query["id"]) != 1:
		return refuse(http.StatusBadRequest, pb.Reason_REASON_BAD_REQUEST, "name one operation, as in ?step=workflow/name&id=ID")
	case !slices.ContainsFunc(r.guard.Steps().Bindings(), served):
		return refuse(http.StatusNotFound, pb.Reason_REASON_UNKNOWN_STEP, "no HTTP step of that name is served here")
	}
	op, _, err := r.guard.Status(req.Context(), a.GetStep(), query.Get("id"), nil)
	problem, _ := ProblemFrom(err)
	if problem.Reason == pb.Reason_REASON_UNKNOWN_OPERATION {
		problem.Status = http.StatusNotFound
	}
	return op, problem
}
