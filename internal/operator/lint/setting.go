package lint

import (
	"fmt"
	"slices"
	"strings"

	"github.com/retryledger/retryledger/internal/protocol/yamldoc"
)

// setting makes a product resend requests. Lint does not read that product's
// routes, so it reports the setting even if it names no step's receiver.
type setting struct {
	file string
	line int
	// what is its key, in words that can start a sentence.
	what    string
	in      *object
	product *productSetting
	sends   uint64
}

func objectTitle(kind, name string) string {
	return fmt.Sprintf("%s %.80q", printable(kind), name)
}

// printable keeps a key from the file short, and on one line.
func printable(text string) string {
	return fmt.Sprintf("%.120s", strings.Join(strings.Fields(text), " "))
}

// note records a setting, unless it is off. Several keys of one mapping can
// make up one setting, so it takes those of its mapping, and returns them.
func (r *reader) note(noted []setting, p *productSetting, e yamldoc.Entry, beside mapping, at position) []setting {
	if p.count == nil {
		return noted
	}
	s := setting{file: r.file, line: e.Line, what: printable(e.Key), in: at.object, product: p, sends: p.count(e.Value, beside)}
	if _, faults := yamldoc.Entries(e.Value); len(faults) > 0 || placeholder.MatchString(e.Value.Value) {
		s.sends = uncounted
	}
	repeats := !yamldoc.IsMapping(e.Value) && slices.ContainsFunc(noted, func(o setting) bool { return o.product.name == p.name && o.sends == s.sends })
	if s.sends == 1 || repeats {
		return noted
	}
	r.settings = append(r.settings, s)
	return append(noted, s)
}

func (r *reader) noteUnknown(line int, what string, at position) {
	r.settings = append(r.settings, setting{file: r.file, line: line, what: printable(what), in: at.object, product: &unknownProduct, sends: uncounted})
}

// concerns reports whether the setting's object names the step's receiver, host or gRPC service.
func (s setting) concerns(st *step) bool {
	if st.GetFunction() {
		return false
	}
	service := callsOf(st).service
	for name := range s.in.names {
		// A name may be in a URL, or have a port.
		host := name
		if _, rest, ok := strings.Cut(name, "://"); ok {
			host, _, _ = strings.Cut(rest, "/")
		}
		host, _, _ = strings.Cut(host, ":")
		if st.servedBy(host) || service != "" && strings.HasPrefix(strings.ReplaceAll(name, `\`, "")+"/", service+"/") {
			return true
		}
	}
	return false
}

func (s setting) finding(calls string) Finding {
	f := Finding{File: s.file, Line: s.line, Rule: "other-retry", Fix: s.product.fix}
	f.Message = fmt.Sprintf("%s in %s can make %s send %s up to %d times", s.what, s.in.title, s.product.name, calls, s.sends)
	if s.sends == uncounted {
		f.Rule = Unread
		f.Message = fmt.Sprintf("%s in %s can make %s resend %s, and lint cannot tell how often", s.what, s.in.title, s.product.name, calls)
	}
	return f
}

func (s setting) resends(st *step) []resend {
	if !s.concerns(st) {
		return nil
	}
	return []resend{{s.product.place, s.product.name, s.sends, s.sends, s.finding(st.call())}}
}

func (s setting) withoutStep() Finding {
	f := s.finding("a request")
	f.Multiplication = s.sends
	f.Message += "; it names no step's receiver, so check whose requests those are"
	return f
}
