package lint

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/textfile"
	"github.com/retryledger/retryledger/internal/protocol/yamldoc"
	"github.com/retryledger/retryledger/registry"
)

// MaxFileSize is the most that lint reads of a file.
const MaxFileSize = 16 << 20

// input is what the files hold.
type input struct {
	steps []*step
	named map[string]*step
	contents
	passedOver int
	problems   registry.Problems
}

// contents is what was found of other layers.
type contents struct {
	configs       []serviceConfig
	routers       []router
	istioGateways []string
	settings      []setting
	unread        []Finding
}

func (c *contents) add(more contents) {
	c.configs = append(c.configs, more.configs...)
	c.routers = append(c.routers, more.routers...)
	c.istioGateways = append(c.istioGateways, more.istioGateways...)
	c.settings = append(c.settings, more.settings...)
	c.unread = append(c.unread, more.unread...)
}

func (c *contents) empty() bool {
	return len(c.configs)+len(c.routers)+len(c.istioGateways)+len(c.settings)+len(c.unread) == 0
}

// Lint parses the first of these, and searches the others for a mention of retries.
var (
	parsedTypes   = []string{".yaml", ".yml", ".json"}
	searchedTypes = []string{
		".tpl", ".tmpl", ".gotmpl", ".template", ".j2", ".jinja", ".erb", ".tftpl",
		".jsonnet", ".libsonnet", ".cue", ".hcl", ".tf", ".toml", ".conf",
		".in", ".cfg", ".ini", ".properties", ".caddyfile",
	}
)

func hasType(name string, types []string) bool {
	return slices.Contains(types, strings.ToLower(filepath.Ext(name)))
}

// searched also knows the files that Caddy and nginx keep without a type in their names.
func searched(name string) bool {
	folder := filepath.Base(filepath.Dir(name))
	nginxSite := (folder == "sites-enabled" || folder == "sites-available") && !hasType(name, parsedTypes)
	return hasType(name, searchedTypes) || filepath.Base(name) == "Caddyfile" || nginxSite
}

// Opens reports whether a file in a folder is configuration, going by its name.
func Opens(name string) bool { return hasType(name, parsedTypes) || searched(name) }

var (
	// placeholder starts a part that Helm, Jinja, envsubst or Kustomize fills in.
	placeholder = regexp.MustCompile(`\{\{|\{%|\$[{(][A-Za-z_]`)
	// mention also finds a VirtualService, which retries without saying so, and an agreement.
	mention = regexp.MustCompile(`(?im)retry|retries|hedg(e|ing)_?policy|next.upstream|request_?mirror|(^|[\s{,"])(mirror(s|ing)?|shadow(ing)?)"?\s*[:=]|` +
		`kind"?\s*[:=]\s*["']?VirtualService|^workflow:`)
	kindLine = regexp.MustCompile(`(?m)^kind:\s*["']?(\S*)`)
)

func (in *input) read(file File) {
	r := &reader{file: file.Name}
	if len(file.Data) > MaxFileSize {
		r.refuse(0, "the file is larger than %d MiB", MaxFileSize>>20)
		in.cannotRead(file, r.problems)
		return
	}
	if file.InFolder && searched(file.Name) {
		in.search(file)
		return
	}
	docs, fault := yamldoc.Read(file.Data)
	switch {
	case fault != nil:
		r.refuse(fault.Line, "%s", fault.Message)
	case slices.ContainsFunc(docs, file.isAgreement):
		in.readAgreements(file, docs)
		return
	// Such a file is more likely the output of a command that failed than a sign that nothing retries.
	case !file.InFolder && !slices.ContainsFunc(docs, func(doc *yaml.Node) bool { return slices.ContainsFunc(yamldoc.Items(doc), yamldoc.IsMapping) }):
		r.refuse(0, "the file holds no agreement, gRPC service config or manifest")
	default:
		r.readDocuments(docs)
	}

	switch {
	case len(r.problems) > 0 && placeholder.Match(file.Data) && (file.InFolder || mentionLine(file.Data) == 0):
		in.search(file)
	case len(r.problems) > 0:
		in.cannotRead(file, r.problems)
	case r.empty():
		in.passedOver++
	default:
		in.add(r.contents)
	}
}

// isAgreement is stricter in a folder, where CI pipelines have a workflow or steps of another shape.
func (f File) isAgreement(doc *yaml.Node) bool {
	fields := pairs(doc)
	if !f.InFolder {
		return hasKey(doc, "workflow", "steps")
	}
	steps := pairs(fields.get("steps").Value)
	return fields.scalar("workflow") != "" && !fields.has("kind") ||
		slices.ContainsFunc(steps, func(e yamldoc.Entry) bool { return hasKey(e.Value, "sender", "receiver") })
}

// search is for a template, or a file in a language that lint does not parse.
func (in *input) search(file File) {
	line := mentionLine(file.Data)
	if line == 0 {
		in.passedOver++
		return
	}
	in.unread = append(in.unread, Finding{
		File: file.Name, Line: line, Rule: Unread,
		Message: "this may set retries, but the file is a template, or is not YAML or JSON",
		Fix:     "give lint the rendered manifests in its place, or check it yourself",
	})
}

// mentionLine returns the first line that mentions retries, or 0. What is not text might, from line 1.
func mentionLine(data []byte) int {
	text, err := textfile.Decode(data)
	if err != nil {
		return 1
	}
	text = textfile.LF(text)
	// A chart's CRDs only describe the fields.
	kinds := kindLine.FindAllStringSubmatch(text, -1)
	if len(kinds) > 0 && !slices.ContainsFunc(kinds, func(kind []string) bool { return !strings.HasPrefix(kind[1], "CustomResourceDefinition") }) {
		return 0
	}
	if at := mention.FindStringIndex(text); at != nil {
		return 1 + strings.Count(text[:at[0]], "\n")
	}
	return 0
}

func (in *input) cannotRead(file File, problems registry.Problems) {
	if !file.InFolder {
		in.problems = append(in.problems, problems...)
		return
	}
	in.unread = append(in.unread, Finding{
		File: file.Name, Line: cmp.Or(problems[0].Line, 1), Rule: Unread,
		Message: "the file was not checked: " + problems[0].Message,
		Fix:     "correct the file, or keep it out of the folders that lint is given",
	})
}

func (in *input) readAgreements(file File, docs []*yaml.Node) {
	agreements, err := registry.Parse(file.Name, file.Data)
	if err != nil {
		in.problems = append(in.problems, problemsIn(err)...)
		return
	}
	// Parse has accepted the file, so its steps are these entries, in order.
	var entries []yamldoc.Entry
	for _, doc := range docs {
		steps, _ := yamldoc.Entries(yamldoc.Get(doc, "steps").Value)
		entries = append(entries, steps...)
	}
	for i, a := range agreements {
		s := &step{a, file.Name, entries[i]}
		if earlier := in.named[a.GetStep()]; earlier != nil {
			in.problems = append(in.problems, registry.Problem{
				File: s.file, Line: s.line(), Step: a.GetStep(),
				Message: fmt.Sprintf("the step is given twice, first at %s:%d", earlier.file, earlier.line()),
			})
			continue
		}
		in.steps, in.named[a.GetStep()] = append(in.steps, s), s
	}
}

// checkTogether finds what registration would refuse of the files as a whole.
func (in *input) checkTogether() {
	if len(in.steps) == 0 && len(in.problems) == 0 {
		in.problems = append(in.problems, registry.Problem{Message: "none of the files holds an agreement, so there is nothing to check against"})
		for _, f := range in.unread { // one of these may have been meant as the agreement
			in.problems = append(in.problems, registry.Problem{File: f.File, Line: f.Line, Message: f.Message})
		}
	}
	agreements := make([]*pb.Agreement, len(in.steps))
	for i, s := range in.steps {
		agreements[i] = s.Agreement
	}
	for _, p := range problemsIn(registry.Conflicts(agreements)) {
		if s := in.named[p.Step]; s != nil {
			p.File, p.Line = s.file, s.line(p.Field)
		}
		in.problems = append(in.problems, p)
	}
}

// problemsIn opens an error of the registry, which returns no other kind.
func problemsIn(err error) registry.Problems {
	problems, _ := errors.AsType[registry.Problems](err)
	return problems
}
