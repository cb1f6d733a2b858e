package registry

import (
	"fmt"
	"strings"
)

// Anyone is the sender of a step whose callers have no SDK and bring only an ID.
const Anyone = "*"

const maxName = 64

// Workflow returns the workflow of a step that is named "workflow/name".
func Workflow(step string) string {
	workflow, _, _ := strings.Cut(step, "/")
	return workflow
}

// CheckName says why name cannot be that of a workflow, a step within one, or
// a service. A name is 1 to 64 of a-z, A-Z, 0-9, "_", "-" and ".".
func CheckName(name string) error {
	valid := name != "" && len(name) <= maxName
	for i := 0; valid && i < len(name); i++ {
		c := name[i]
		valid = 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' || c == '_' || c == '-' || c == '.'
	}
	if !valid {
		return fmt.Errorf(`%s is not a name: use 1 to %d of a-z, A-Z, 0-9, "_", "-" and "."`, quote(name), maxName)
	}
	if name == "." || name == ".." {
		return fmt.Errorf("%q is not a name: it could not be part of a URL", name)
	}
	return nil
}

// CheckStep says why step is not of the form "workflow/name".
func CheckStep(step string) error {
	workflow, name, ok := strings.Cut(step, "/")
	if !ok {
		return fmt.Errorf("%s is not of the form workflow/name, such as checkout/charge", quote(step))
	}
	if err := CheckName(workflow); err != nil {
		return err
	}
	return CheckName(name)
}
