package registry

import (
	"strings"

	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// Anyone is the sender of a step whose callers have no SDK and bring only an ID.
const Anyone = protocol.Anyone

// Workflow returns the workflow of a step that is named "workflow/name".
func Workflow(step string) string {
	workflow, _, _ := strings.Cut(step, "/")
	return workflow
}

// CheckName says why name cannot be that of a workflow, a step within one, or
// a service. A name is 1 to 64 of a-z, A-Z, 0-9, "_", "-" and ".".
func CheckName(name string) error { return ident.CheckName(name) }

// CheckStep says why step is not of the form "workflow/name".
func CheckStep(step string) error { return ident.CheckStep(step) }
