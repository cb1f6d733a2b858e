package web

import (
	"bytes"
	"cmp"
	"fmt"
	"html/template"
	"net/http"
	"strings"
	"sync"
	"unicode"

	"github.com/dustin/go-humanize"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/duration"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/registry"
)

// sections names each page's template, with its place in the navigation.
var sections = map[string]string{
	"workflows": "workflows", "thread": "workflows", "queue": "operations", "operation": "operations", "audit": "audit",
	"unknown": "operations", "find": "", "signin": "", "problem": "",
}

// templates are parsed at the first visit, so that no other command pays for them.
var templates = sync.OnceValue(func() map[string]*template.Template {
	parsed := map[string]*template.Template{}
	for name := range sections {
		parsed[name] = template.Must(template.New("layout.html").Funcs(functions).
			ParseFS(files, "templates/layout.html", "templates/graph.html", "templates/verdict.html", "templates/"+name+".html"))
	}
	return parsed
})

// render writes nothing if it fails.
func (v *visit) render(status int, name string, page any) error {
	v.Section, v.Page = sections[name], page
	var html bytes.Buffer
	if err := templates()[name].Execute(&html, v); err != nil {
		return fmt.Errorf("the page could not be drawn: %w", err)
	}
	v.w.Header().Set("Content-Type", "text/html; charset=utf-8")
	if status == http.StatusUnauthorized {
		v.w.Header().Set("WWW-Authenticate", "Bearer")
	}
	v.w.WriteHeader(status)
	_, _ = v.w.Write(bytes.Map(visible, html.Bytes())) // a visitor who has left needs no word
	return nil
}

// visible replaces the characters with which stored text could reorder the text around it.
func visible(r rune) rune {
	if '\u202a' <= r && r <= '\u202e' || '\u2066' <= r && r <= '\u2069' {
		return unicode.ReplacementChar
	}
	return r
}

var functions = template.FuncMap{
	"asset":          func(name string) string { return assets[name] },
	"address":        address,
	"operationURL":   operationURL,
	"workflow":       registry.Workflow,
	"postURL":        postURL,
	"stepName":       stepName,
	"service":        serviceName,
	"binding":        binding,
	"owner":          explain.Owner,
	"fromAnyone":     protocol.FromAnyone,
	"contradicted":   protocol.Contradicted,
	"observed":       protocol.Observed,
	"state":          enum.Name[pb.State],
	"successor":      protocol.SuccessorKey,
	"lower":          strings.ToLower,
	"attempts":       explain.Attempts,
	"findings":       explain.Findings,
	"references":     explain.References,
	"body":           explain.Body,
	"number":         explain.Number,
	"comma":          humanize.Comma,
	"tally":          explain.Tally,
	"count":          explain.Count[int],
	"result":         enum.Word[pb.AuditResult],
	"auditKind":      enum.Word[pb.AuditKind],
	"auditEntry":     explain.AuditEntry,
	"auditChecks":    explain.AuditChecks,
	"deliveries":     explain.AuditDeliveries,
	"meanDeliveries": explain.AuditMeanDeliveries,
	"auditGaps":      explain.AuditGaps,
	"auditSuspects":  explain.AuditSuspects,
	"auditSummary":   explain.AuditSummary,
	"percent":        func(share float64) string { return fmt.Sprintf("%.3f%%", 100*share) },
	"duration":       func(d *durationpb.Duration) string { return duration.Format(d.AsDuration()) },
	"time":           func(t *timestamppb.Timestamp) string { return explain.Time(t.AsTime()) },
	"timestamp":      timestamppb.New,
	"age":            func(now, since *timestamppb.Timestamp) string { return explain.Age(now.AsTime(), since.AsTime()) },
}

func stepName(step string) string { return strings.TrimPrefix(step, registry.Workflow(step)+"/") }

func serviceName(name string) string {
	if name == registry.Anyone {
		return "any caller"
	}
	return name
}

func binding(a *pb.Agreement) string { return cmp.Or(a.GetGrpc(), a.GetHttp(), "a guarded function") }

// choice is an option of a list or of a group of radio buttons.
type choice struct {
	Value, Label, Hint string
	Chosen             bool
}
