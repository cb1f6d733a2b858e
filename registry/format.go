package registry

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Format writes agreements as a YAML file, which Parse reads back equal but for
// the fields that the server sets. A new document starts wherever the workflow
// changes.
func Format(agreements ...*pb.Agreement) []byte {
	var out []byte
	for i, a := range agreements {
		workflow, name, _ := strings.Cut(a.GetStep(), "/")
		switch {
		case i == 0:
			out = fmt.Appendf(out, "workflow: %s\nsteps:", yamlText(workflow))
		case workflow != Workflow(agreements[i-1].GetStep()):
			out = fmt.Appendf(out, "---\nworkflow: %s\nsteps:", yamlText(workflow))
		}
		out = fmt.Appendf(out, "\n  %s:", yamlText(name))
		if a.GetRetired() {
			out = append(out, " # retired"...)
		}
		if a.GetPaused() {
			out = append(out, " # paused"...)
		}
		out = appendFields(append(out, '\n'), a)
	}
	return out
}

func appendFields(out []byte, a *pb.Agreement) []byte {
	var open string // the nested mapping being written
	for _, f := range fields {
		value := f.stated(a)
		if value == "" {
			continue
		}
		if f.text {
			value = yamlText(value)
		}
		key := f.name
		if outer, inner, nested := strings.Cut(key, "."); nested {
			if outer != open {
				out, open = fmt.Appendf(out, "    %s:\n", outer), outer
			}
			key = "  " + inner
		}
		out = fmt.Appendf(out, "    %s: %s\n", key, value)
	}
	return out
}

var (
	plainText = regexp.MustCompile(`^[A-Za-z/]([\w ./-]*[\w./-])?$`)
	yamlWord  = regexp.MustCompile(`(?i)^(null|true|false|yes|no|on|off|y|n)$`)
)

// yamlText quotes text unless every YAML reader would take it as it is. Go's
// escapes are a subset of YAML's.
func yamlText(text string) string {
	if plainText.MatchString(text) && !yamlWord.MatchString(text) {
		return text
	}
	return strconv.Quote(text)
}
