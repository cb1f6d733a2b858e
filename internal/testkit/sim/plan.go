package sim

import (
	"fmt"
	"strings"
	"time"
)

const (
	// stormy is how long faults last. What follows shows whether the work settles.
	stormy = 16 * time.Second
	// The work of a handler or a provider ends within longestWork of its start, and
	// a request is at most longestDelay late. With the lease, that keeps within run_timeout.
	longestWork  = 4 * time.Second
	longestDelay = 2500 * time.Millisecond
	lease        = 2 * time.Second
	runTimeout   = 9 * time.Second
	// longestFreeze is how long a process may stand still.
	longestFreeze = runTimeout + 3*time.Second
	// longestCooldown follows the fourth round, and an order has at most four calls before its last.
	longestCooldown = 8 * time.Second
)

// naming is how a handler tells the guard which child it is calling.
type naming string

const (
	byParent naming = "its parent"
	byName   naming = "a child name"
	byOwnID  naming = "an ID that other tenants use too"
	byKey    naming = "a stable key"
	byMadeUp naming = "a made-up key"
)

// plan is the system of one history, and the weather that it meets.
type plan struct {
	charge *step
	// authorize is nil if the charge's handler has the effect itself.
	authorize *step
	naming    naming
	tenants   []string
	// hop puts a passive gateway before the payments service.
	hop bool
	// verifiers gives each step one. It fences if fences is set, and with falseFence only says that it does.
	verifiers, fences, falseFence bool
	// guarded makes the charge's handler one for effects: guarded. With receipts it also commits work of its own.
	guarded, receipts bool
	// pauses has an operator pause a step for a while.
	pauses bool
	// overload has the ledger shed the gateway's requests for a while.
	overload bool

	// Each history has its own rates, in percent, so that some are calm and some wild.
	ledgerFaults, pathFaults, badEndings, slowWork int
}

func newPlan(d dice) plan {
	p := plan{
		tenants:      oneOf(d, []string{""}, []string{"acme", "globex"}),
		verifiers:    d.percent(60),
		fences:       d.percent(40),
		ledgerFaults: oneOf(d, 0, 3, 15),
		pathFaults:   oneOf(d, 0, 15, 40),
		badEndings:   oneOf(d, 20, 60, 90),
		slowWork:     oneOf(d, 0, 20, 60),
	}
	p.charge = newStep(d, "charge", "shop", "payments")
	if d.percent(30) {
		p.charge.anyone, p.charge.receiverOwns = true, false
		p.charge.transport = oneOf(d, overGRPC, overHTTP, asFunction)
	} else if p.hop = d.percent(30); p.hop {
		p.overload = d.percent(25)
	}
	switch {
	case d.percent(50):
		p.authorize = newStep(d, "authorize", "payments", "cards")
		p.naming = oneOf(d, byParent, byName, byOwnID, byKey, byMadeUp, byMadeUp)
		if p.authorize.external = d.percent(70); p.authorize.external {
			p.authorize.receiverOwns = false
			p.authorize.asIs = (p.naming == byKey || p.naming == byMadeUp) && d.percent(50)
		}
	case d.percent(12):
		// Only a broken assumption leads to a contradiction, and only slow work that is cut off meets it.
		p.verifiers, p.falseFence, p.slowWork, p.pathFaults = true, true, 100, 0
		p.charge.observed, p.charge.repeatable = false, false
	}
	if !p.falseFence && d.percent(35) {
		p.guarded, p.receipts = true, p.authorize == nil || d.percent(50)
		p.charge.guarded, p.charge.repeatable, p.charge.idempotent = true, false, false
	}
	p.pauses, p.charge.refusesDuplicates = d.percent(15), d.percent(20)
	if s := p.charge; !s.anyone && !s.observed && !s.receiverOwns && !s.refusesDuplicates && s.attempts >= 3 {
		s.limitsRetries = d.percent(8)
	}
	return p
}

func (p plan) steps() []*step {
	if p.authorize == nil {
		return []*step{p.charge}
	}
	return []*step{p.charge, p.authorize}
}

// step is what varies in an agreement.
type step struct {
	name, sender, receiver string
	transport              transport
	// version is in the method or route.
	version, attempts int
	anyone, external, asIs,
	receiverOwns, observed, repeatable, guarded, uncertainAs bool
	// limitsRetries gives the step a retry_ratio, which other senders then use up.
	limitsRetries, refusesDuplicates bool
	// idempotent means that the receiver deduplicates by itself, so that the step may be repeatable.
	idempotent bool
}

func newStep(d dice, name, sender, receiver string) *step {
	s := &step{
		name: name, sender: sender, receiver: receiver, transport: oneOf(d, overGRPC, overHTTP),
		version: 1, attempts: oneOf(d, 1, 3, 3, 5),
		receiverOwns: d.percent(15), observed: d.percent(10), uncertainAs: d.percent(20), idempotent: d.percent(40),
	}
	s.repeatable = s.idempotent && d.percent(85)
	return s
}

func (s *step) key() string { return "shop/" + s.name }

func (s *step) method(version int) string { return fmt.Sprintf("/sim.v%d.Shop/%s", version, s.name) }

func (s *step) route(version int) string { return fmt.Sprintf("/v%d/%s", version, s.name) }

// agreements is the plan as an agreement file.
func (p plan) agreements() string {
	var file strings.Builder
	file.WriteString("workflow: shop\nsteps:\n  noise: {sender: '*', receiver: gateway, function: true}\n")
	for _, s := range p.steps() {
		fields := s.fields()
		if s == p.charge && p.hop {
			fields = append(fields, "passive: [gateway]")
		}
		fmt.Fprintf(&file, "  %s: {%s}\n", s.name, strings.Join(fields, ", "))
	}
	return file.String()
}

func (s *step) fields() []string {
	fields := []string{"receiver: " + s.receiver, fmt.Sprint("lease: ", lease), fmt.Sprint("run_timeout: ", runTimeout)}
	add := func(wanted bool, more ...string) {
		if wanted {
			fields = append(fields, more...)
		}
	}
	add(s.anyone, "sender: '*'")
	add(!s.anyone, "sender: "+s.sender, "attempt_timeout: 1s", "budget: 4s", "cooldown: 1s", fmt.Sprint("max_attempts: ", s.attempts))
	add(s.transport == overGRPC, "grpc: "+s.method(s.version))
	add(s.transport == asFunction, "function: true")
	add(s.transport == overHTTP, "http: POST "+s.route(s.version), "uncertain_on: [400]")
	add(s.transport != overHTTP, "uncertain_on: [OUT_OF_RANGE]", "not_applied_on: [RESOURCE_EXHAUSTED]")
	add(s.uncertainAs && s.transport == overHTTP, "uncertain_as: 502")
	add(s.uncertainAs && s.transport != overHTTP, "uncertain_as: UNKNOWN")
	add(s.external, "external: true")
	add(s.external && s.asIs, "send_key: as_is")
	add(s.external && !s.asIs, "send_key: derived")
	add(s.receiverOwns, "owner: receiver")
	add(s.observed, "mode: observe")
	add(s.repeatable, "repeatable: 1h")
	add(s.guarded, "effects: guarded")
	add(s.limitsRetries && !s.anyone, "retry_ratio: 0%")
	add(s.refusesDuplicates, "refuse_duplicates: true")
	return fields
}

// change is a change of agreement. It reports false if it does not fit the step.
type change struct {
	name  string
	apply func(p plan, s *step) bool
}

var changes = []change{
	{"mode", func(_ plan, s *step) bool { s.observed = !s.observed; return true }},
	{"owner", func(_ plan, s *step) bool { s.receiverOwns = !s.receiverOwns; return !s.external && !s.anyone }},
	{"max_attempts", func(_ plan, s *step) bool { s.attempts++; return !s.anyone }},
	{"repeatable", func(_ plan, s *step) bool { s.repeatable = !s.repeatable; return s.idempotent }},
	{"effects", func(p plan, s *step) bool { s.guarded = !s.guarded; return p.guarded && s.name == "charge" }},
	{"route", func(p plan, s *step) bool { s.version = 2; return s.name == "charge" && !s.anyone && !p.hop }},
	{"sender", func(p plan, s *step) bool {
		s.anyone = !s.anyone
		return s.name == "charge" && s.transport != asFunction && s.version == 1 && !s.receiverOwns && !p.hop
	}},
	{"send_key", func(p plan, s *step) bool {
		s.asIs = !s.asIs
		return s.external && (p.naming == byKey || p.naming == byMadeUp)
	}},
}
