package ident

import (
	"fmt"
	"strings"
)

// MaxName is the length of the longest name.
const MaxName = 64

// CheckName says why name cannot be that of a workflow, a step within one, or
// a service. A name is 1 to 64 of a-z, A-Z, 0-9, "_", "-" and ".".
func CheckName(name string) error {
	valid := name != "" && len(name) <= MaxName
	for i := 0; valid && i < len(name); i++ {
		c := name[i]
		valid = 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' || c == '_' || c == '-' || c == '.'
	}
	if !valid {
		return fmt.Errorf(`%s is not a name: use 1 to %d of a-z, A-Z, 0-9, "_", "-" and "."`, Quote(name), MaxName)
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
		return fmt.Errorf("%s is not of the form workflow/name, such as checkout/charge", Quote(step))
	}
	if err := CheckName(workflow); err != nil {
		return err
	}
	return CheckName(name)
}

// Quote quotes a user's text for a message, and cuts it short if it is long.
func Quote(value string) string {
	if short := fmt.Sprintf("%.80s", value); short != value {
		return fmt.Sprintf("%q...", short)
	}
	return fmt.Sprintf("%q", value)
}
