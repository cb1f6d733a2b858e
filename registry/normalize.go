package registry

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/duration"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

const (
	maxList     = 64
	maxNote     = 2000
	maxDuration = 3650 * duration.Day
	// An operation's record lists every attempt.
	maxLoggedAttempts = 500
	maxRetryPercent   = 1000

	fingerprintScheme = "v1"
)

// Normalize returns a copy of a with every default filled in, every value in
// its canonical form, and the fields that the server sets cleared. For an
// agreement that cannot work it returns Problems, all of them at once.
func Normalize(a *pb.Agreement) (*pb.Agreement, error) {
	if a == nil {
		return nil, Problems{{Message: "the agreement is missing"}}
	}
	c := newCandidate(proto.CloneOf(a))
	if err := CheckStep(a.GetStep()); err != nil {
		c.refuse("step", "step: %v", err)
	}
	for _, m := range []proto.Message{a, a.GetBackoff(), a.GetRetryOn(), a.GetNotAppliedOn(), a.GetUncertainOn(), a.GetKeepLog(), a.GetRepeatable()} {
		if len(m.ProtoReflect().GetUnknown()) > 0 {
			c.refuse("", "the agreement sets a field that this release does not know; upgrade the server first")
			break
		}
	}
	if c.normalize(); len(c.problems) > 0 {
		return nil, c.problems
	}
	return c.a, nil
}

// candidate is an agreement on its way through the checks.
type candidate struct {
	a        *pb.Agreement
	problems Problems
	// broken fields have been reported, and take no part in further checks.
	broken map[string]bool
	// defaulted fields were not given.
	defaulted map[string]bool
	// line is the step's line, and lines are its fields', if it is from a file.
	line  int
	lines map[string]int
}

func newCandidate(a *pb.Agreement) *candidate {
	return &candidate{a: a, broken: map[string]bool{}, defaulted: map[string]bool{}, lines: map[string]int{}}
}

// report adds a problem with the first of the fields, on the line of the first
// that was written.
func (c *candidate) report(fields []string, format string, args ...any) {
	p := Problem{Line: c.line, Step: c.a.GetStep(), Field: fields[0], Message: fmt.Sprintf(format, args...)}
	if i := slices.IndexFunc(fields, func(f string) bool { return c.lines[f] > 0 }); i >= 0 {
		p.Line = c.lines[fields[i]]
	}
	c.problems = append(c.problems, p)
}

// refuse reports a field whose own value is wrong.
func (c *candidate) refuse(field, format string, args ...any) {
	c.broken[field] = true
	c.report([]string{field}, format, args...)
}

func (c *candidate) valid(fields ...string) bool {
	return !slices.ContainsFunc(fields, func(f string) bool { return c.broken[f] })
}

func (c *candidate) normalize() {
	c.a.Revision, c.a.Retired, c.a.Unguarded, c.a.Paused, c.a.Author, c.a.CreatedAt = 0, false, false, false, "", nil
	c.normalizeParties()
	c.normalizeBinding()
	c.normalizeIdentity()
	c.normalizeStatuses()
	c.normalizeChoices()
	c.normalizeTimes()
	c.normalizeNote()
	c.checkRoles()
	c.checkTimes()
}

func (c *candidate) normalizeParties() {
	a := c.a
	if a.Sender = strings.TrimSpace(a.GetSender()); !protocol.FromAnyone(a) {
		c.checkService("sender", a.GetSender(), `the service that calls, or "*" for callers with no SDK`)
	}
	a.Receiver = strings.TrimSpace(a.GetReceiver())
	c.checkService("receiver", a.GetReceiver(), "the service that does the work")
	a.Passive = c.canonicalList("passive", a.GetPassive(), func(name string) (string, error) {
		return name, CheckName(name)
	})

	a.Parent = c.canonicalText("parent", a.GetParent(), func(parent string) (string, error) {
		if strings.Contains(parent, "/") {
			return parent, CheckStep(parent)
		}
		return Workflow(a.GetStep()) + "/" + parent, CheckName(parent)
	})
}

func (c *candidate) checkService(field, name, meaning string) {
	switch err := CheckName(name); {
	case c.broken[field]:
	case name == "":
		c.refuse(field, "%s is required: %s", field, meaning)
	case err != nil:
		c.refuse(field, "%s: %v", field, err)
	}
}

// canonicalText converts a value that may be left out.
func (c *candidate) canonicalText(field, text string, canonical func(string) (string, error)) string {
	if text = strings.TrimSpace(text); text == "" {
		return ""
	}
	value, err := canonical(text)
	if err != nil {
		c.refuse(field, "%s: %v", field, err)
	}
	return value
}

// canonicalList converts each item and drops repeats.
func (c *candidate) canonicalList(field string, items []string, canonical func(string) (string, error)) []string {
	if len(items) > maxList {
		c.refuse(field, "%s has %d entries; the limit is %d", field, len(items), maxList)
		return nil
	}
	var list []string
	for _, item := range items {
		if value, err := canonical(strings.TrimSpace(item)); err != nil {
			c.refuse(field, "%s: %v", field, err)
		} else if !slices.Contains(list, value) {
			list = append(list, value)
		}
	}
	return list
}

func (c *candidate) normalizeBinding() {
	a := c.a
	switch {
	case a.GetGrpc() != "":
		method, err := canonicalMethod(a.GetGrpc())
		if err != nil {
			c.refuse("grpc", "grpc: %s %v", ident.Quote(a.GetGrpc()), err)
			break
		}
		a.Binding = &pb.Agreement_Grpc{Grpc: method}
	case a.GetHttp() != "":
		pattern, err := canonicalPattern(a.GetHttp())
		if err != nil {
			c.refuse("http", "http: %s %v", ident.Quote(a.GetHttp()), err)
			break
		}
		a.Binding = &pb.Agreement_Http{Http: pattern}
	case !a.GetFunction():
		if c.valid("grpc", "http", "function") {
			c.refuse("binding", `a binding is required: grpc (a method), http (a pattern) or "function: true"`)
		}
		c.broken["binding"] = true
	}
}

func (c *candidate) normalizeChoices() {
	a := c.a
	if a.Owner = cmp.Or(a.GetOwner(), pb.Owner_OWNER_SENDER); !enum.Known(a.GetOwner()) {
		c.refuse("owner", "owner: %d is not known; it must be the sender or the receiver", a.GetOwner())
	}
	if a.Mode = cmp.Or(a.GetMode(), pb.Mode_MODE_ENFORCE); !enum.Known(a.GetMode()) {
		c.refuse("mode", "mode: %d is not known; it must be enforce or observe", a.GetMode())
	}
	if a.GetMaxAttempts() == 0 {
		a.MaxAttempts, c.defaulted["max_attempts"] = 3, true
	}
	if a.GetMaxRounds() == 0 {
		a.MaxRounds, c.defaulted["max_rounds"] = 10, true
		if protocol.ReceiverOwns(a) {
			a.MaxRounds = 1
		}
	}
	if percent := a.GetRetryRatioPercent(); math.IsNaN(percent) || math.Signbit(percent) || percent > maxRetryPercent {
		c.refuse("retry_ratio", "retry_ratio must be from 0%% to %d%%, such as 20%%", maxRetryPercent)
	}
	if a.StoreResult == nil {
		a.StoreResult = new(true)
	}
	if scheme := strings.TrimSpace(a.GetFingerprintScheme()); scheme != "" && !strings.EqualFold(scheme, fingerprintScheme) {
		c.refuse("fingerprint_scheme", "fingerprint_scheme: %s is not known; the only one is %s", ident.Quote(scheme), fingerprintScheme)
	}
	a.FingerprintScheme = fingerprintScheme
}

func (c *candidate) normalizeTimes() {
	const least = time.Millisecond
	a := c.a
	a.AttemptTimeout = c.duration("attempt_timeout", a.GetAttemptTimeout(), least, 2*time.Second)
	a.Backoff = &pb.Backoff{
		Initial: c.duration("backoff.initial", a.GetBackoff().GetInitial(), 0, 100*time.Millisecond),
		Max:     c.duration("backoff.max", a.GetBackoff().GetMax(), 0, time.Second),
	}
	a.Budget = c.duration("budget", a.GetBudget(), least, 10*time.Second)
	a.Cooldown = c.duration("cooldown", a.GetCooldown(), 0, 30*time.Second)
	a.Lease = c.duration("lease", a.GetLease(), least, 15*time.Second)
	a.RunTimeout = c.duration("run_timeout", a.GetRunTimeout(), least, time.Minute)
	a.KeepResult = c.duration("keep_result", a.GetKeepResult(), least, duration.Day)
	if !a.GetKeepLog().GetForever() {
		a.KeepLog = period(c.duration("keep_log", a.GetKeepLog().GetDuration(), least, 35*duration.Day))
	}
	if window := a.GetRepeatable().GetDuration(); window != nil {
		a.Repeatable = period(c.duration("repeatable", window, least, 0))
	} else if !a.GetRepeatable().GetForever() {
		a.Repeatable = nil
	}
}

func period(d *durationpb.Duration) *pb.Period {
	return &pb.Period{Length: &pb.Period_Duration{Duration: d}}
}

// duration checks a duration, or supplies its default.
func (c *candidate) duration(field string, given *durationpb.Duration, least, fallback time.Duration) *durationpb.Duration {
	switch length := given.AsDuration(); {
	case given == nil:
		c.defaulted[field] = true
		return durationpb.New(fallback)
	case !given.IsValid():
		c.refuse(field, "%s is not a valid duration", field)
	case length < least:
		c.refuse(field, "%s (%s) must be at least %s", field, duration.Format(length), duration.Format(least))
	case length > maxDuration:
		c.refuse(field, "%s must be at most 10 years (%s)", field, duration.Format(maxDuration))
	}
	return durationpb.New(given.AsDuration())
}

func (c *candidate) normalizeNote() {
	note, err := cleanText(c.a.GetNote(), maxNote)
	if err != nil {
		c.refuse("note", "note %v", err)
	}
	c.a.Note = note
}

// cleanText trims free text and makes its line ends LF. It refuses the
// characters that could rewrite what a terminal or a page shows around it.
func cleanText(text string, limit int) (string, error) {
	text = strings.TrimSpace(strings.ReplaceAll(text, "\r\n", "\n"))
	if len(text) > limit {
		return "", fmt.Errorf("is %d bytes long; the limit is %d", len(text), limit)
	}
	if !utf8.ValidString(text) {
		return "", errors.New("is not valid UTF-8")
	}
	for _, r := range text {
		reorders := '\u202a' <= r && r <= '\u202e' || '\u2066' <= r && r <= '\u2069'
		if reorders || unicode.IsControl(r) && r != '\n' && r != '\t' {
			return "", fmt.Errorf("holds the control character %U", r)
		}
	}
	return text, nil
}
