package server

import (
	"crypto/sha256"
	"database/sql"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

const (
	authorize = "shop/authorize" // payments calls a provider
	watched   = "shop/watched"   // anyone calls payments, which only observes
	screened  = "shop/screened"  // anyone calls payments, which refuses duplicates

	traceID = "4bf92f3577b34da6a3ce929d0e0e4736"
)

func searchSteps(s *setup) {
	external, observed, twins := agreement(authorize, "payments", "cards"), agreement(watched, "*", "payments"), agreement(screened, "*", "payments")
	external.External, external.MaxRounds = true, 1
	observed.Mode, observed.KeepLog = pb.Mode_MODE_OBSERVE, &pb.Period{Length: &pb.Period_Duration{Duration: durationpb.New(40 * day)}}
	twins.RefuseDuplicates = true
	s.Agreements = append(s.Agreements, external, observed, twins)
}

func (n *node) find(text string) *pb.FindOperationsResponse {
	n.t.Helper()
	return must(n.FindOperations(n.t.Context(), &pb.FindOperationsRequest{Text: text}))(n.t)
}

// finds checks a search's matches, each as "ID by KINDS", in the order of the alphabet.
func (n *node) finds(text string, want ...string) *pb.FindOperationsResponse {
	n.t.Helper()
	resp, got := n.find(text), []string{}
	for _, m := range resp.GetMatches() {
		got = append(got, m.GetOperation().GetKey().GetId()+" by "+explain.MatchedBy(m))
	}
	if slices.Sort(got); !slices.Equal(got, want) {
		n.t.Errorf("%q finds %q, want %q", text, got, want)
	}
	return resp
}

// answers checks how the answer to a search begins, and what it goes on to say.
func (n *node) answers(text, headline string, phrases ...string) string {
	n.t.Helper()
	answer := explain.Found(n.find(text))
	words := strings.Join(answer.Paragraphs, " ")
	if answer.Headline != headline || slices.ContainsFunc(phrases, func(p string) bool { return !strings.Contains(words, p) }) {
		n.t.Errorf("%q is answered %q: %s\nwant %q: %q", text, answer.Headline, words, headline, phrases)
	}
	return words
}

// ran claims an operation of a step that needs no permit and, unless the outcome is 0, reports on it.
func (n *node) ran(key *pb.OperationKey, outcome pb.Outcome, changes ...func(*pb.ClaimRequest)) *pb.ClaimRequest {
	n.t.Helper()
	claim := claimRequest("")
	claim.Key = key
	for _, change := range changes {
		change(claim)
	}
	n.claim(claim, pb.Decision_DECISION_GRANTED)
	if outcome != 0 {
		n.declare(claim, outcome)
	}
	return claim
}

func (n *node) declare(claim *pb.ClaimRequest, outcome pb.Outcome) {
	n.t.Helper()
	req := report(claim, outcome)
	req.Explicit = true
	must(n.Complete(n.t.Context(), req))(n.t)
}

// authorized asks for a permit to call the provider and, unless the outcome is 0, uses it.
func (n *node) authorized(id string, outcome pb.Outcome, parent *pb.OperationKey, sendKey *string) {
	n.t.Helper()
	send := sendRequest(id)
	send.Key.Step, send.Service, send.Parent = authorize, "payments", parent
	permit := must(n.RecordAttempt(n.t.Context(), send))(n.t).GetAnswer().GetPermit()
	if outcome != 0 {
		n.ran(send.Key, outcome, func(c *pb.ClaimRequest) { c.Permit, c.SendKey = permit, sendKey })
	}
}

func (n *node) rule(key *pb.OperationKey, kind pb.VerdictKind) {
	n.t.Helper()
	req := &pb.ResolveRequest{Key: key, Token: token(), Kind: kind, By: "dana", Why: "looked", ExaminedVersion: n.stored(key).GetVersion()}
	req.Force = kind == pb.VerdictKind_VERDICT_KIND_FAILED
	equal(n.t, "Resolve", must(n.Resolve(n.t.Context(), req))(n.t).GetAnswer().GetDecision(), pb.Decision_DECISION_RECORDED)
}

func referring(name, value string) func(*pb.ClaimRequest) {
	return func(c *pb.ClaimRequest) { c.References = append(c.References, &pb.Reference{Name: name, Value: value}) }
}

func traced(c *pb.ClaimRequest) { c.TraceId = traceID }

func scoped(scope, id string) *pb.OperationKey {
	return &pb.OperationKey{Step: hook, Scope: scope, Id: id}
}

const (
	completed, failed  = pb.Outcome_OUTCOME_COMPLETED, pb.Outcome_OUTCOME_FAILED
	released, doubtful = pb.Outcome_OUTCOME_NOT_APPLIED, pb.Outcome_OUTCOME_UNCERTAIN
)

func TestSearchTakesWhateverIsKnownAsPasted(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db, searchSteps)
		const uuid = "0f8fad5b-d9cb-469f-a165-70867728950e"
		n.ran(keyOf(hook, "plain"), completed)
		n.ran(keyOf(hook, uuid), failed)
		n.ran(keyOf(hook, `"quoted"`), 0)
		n.ran(keyOf(hook, "paid"), completed, referring("charge", "Y2hfM0s5eDJhQg=="), referring("order", "urn:shop:a=b"))
		n.ran(keyOf(hook, "other"), doubtful, referring("invoice", "urn:shop:a=b"), traced)
		n.ran(scoped("acme", "order:1"), completed)
		n.ran(scoped(fmt.Sprintf("%x", sha256.Sum256([]byte("Bäcker & Co"))), "order:1"), released)
		n.ran(keyOf(hook, "sent"), completed, func(c *pb.ClaimRequest) {
			c.Fingerprint.ScopeDigest = ident.ScopeDigest(ident.ScopeTag(scoped("acme", "")))
		})
		n.authorized("derived", completed, nil, nil)
		n.authorized("as-is", doubtful, nil, new("own-key"))
		n.authorized("same", completed, nil, new("same"))
		n.ran(keyOf(watched, "retired"), completed)
		must(n.RetireStep(t.Context(), &pb.RetireStepRequest{Step: watched, Author: "test"}))(t)

		derived := ident.DerivedKey(keyOf(authorize, "derived"))
		for text, want := range map[string][]string{
			"plain":                 {"plain by ID"},
			" \t\"plain\"\r\n":      {"plain by ID"},
			"\u200b“ plain ”\u00a0": {"plain by ID"},
			"PLAIN":                 nil,
			`"quoted"`:              {`"quoted" by ID`},
			strings.ToUpper(uuid):   {uuid + " by ID"},
			"retired":               {"retired by ID"},
			"order:1":               {"order:1 by ID", "order:1 by ID"},

			"Y2hfM0s5eDJhQg==":          {"paid by reference"},
			"charge=Y2hfM0s5eDJhQg==":   {"paid by reference"},
			`charge="Y2hfM0s5eDJhQg=="`: {"paid by reference"},
			"invoice=Y2hfM0s5eDJhQg==":  nil,
			"urn:shop:a=b":              {"other by reference", "paid by reference"},
			"order=urn:shop:a=b":        {"paid by reference"},

			derived:                  {"derived by provider's key"},
			strings.ToUpper(derived): {"derived by provider's key"},
			"own-key":                {"as-is by provider's key"},
			"same":                   {"same by ID and provider's key"},

			strings.ToUpper(traceID):                              {"other by trace ID"},
			"00-" + traceID + "-00f067aa0ba902b7-01":              {"other by trace ID"},
			"Traceparent: 00-" + traceID + "-00F067AA0BA902B7-01": {"other by trace ID"},

			"acme":          {"order:1 by scope", "sent by scope"},
			"'Bäcker & Co'": {"order:1 by tenant"},

			// Nothing is a pattern or a statement.
			"%": nil, "pla_n": nil, ".*": nil, "' OR ''='": nil, "a\x00b": nil, "+": nil, "=": nil, strings.Repeat("x", 4096): nil,
		} {
			n.finds(text, want...)
		}
		for _, text := range []string{"", " \n\u200b", strings.Repeat("x", 4097)} {
			refused(t, errOf(n.FindOperations(t.Context(), &pb.FindOperationsRequest{Text: text})), pb.Reason_REASON_BAD_REQUEST)
		}

		for text, want := range map[string]string{"Y2hfM0s5eDJhQg==": "<h1>Applied</h1>", "own-key": "<h1>Not known</h1>", uuid: "<h1>Not applied</h1>"} {
			if code, page := n.fetch("GET", "/find?q="+url.QueryEscape(text), ""); code != http.StatusOK || !strings.Contains(page, want) {
				t.Errorf("the page for %q has status %d, and lacks %s:\n%s", text, code, want, page)
			}
		}

		must(n.Erase(t.Context(), &pb.EraseRequest{Key: keyOf(hook, "paid"), By: "dana", Why: "asked"}))(t)
		n.answers("Y2hfM0s5eDJhQg==", "Not known", "No operation matches", `does not prove "not applied"`, "erased", "kept for 35d to 40d")
		n.answers("paid", "Applied")
	})
}

func TestSearchGivesAnOrdinaryRowNoTermAndAClaimNoNewOne(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	var terms [][]int64
	n.db.onCommit(func(writes []store.Write, commit func() ([]bool, error)) ([]bool, error) {
		terms = append(terms, writes[0].Terms)
		return commit()
	})
	for want, change := range []func(*pb.RecordAttemptRequest){
		func(*pb.RecordAttemptRequest) {},
		func(r *pb.RecordAttemptRequest) { r.Key.Scope = "acme" },
		func(r *pb.RecordAttemptRequest) { r.Key.Scope, r.TraceId = "other", traceID },
	} {
		send := sendRequest("id")
		change(send)
		terms = nil
		permit := must(n.RecordAttempt(t.Context(), send))(t).GetAnswer().GetPermit()
		n.ran(send.Key, completed, func(c *pb.ClaimRequest) { c.Permit, c.TraceId = permit, send.TraceId })
		if len(terms) != 3 || len(terms[0]) != want || !slices.Equal(terms[0], terms[1]) || !slices.Equal(terms[0], terms[2]) {
			t.Errorf("%v was written with the terms %v, want the same %d each time", send, terms, want)
		}
	}
}

func TestSearchSaysOnlyWhatTheRecordProves(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db, searchSteps)
		n.freeze()
		own := func(id string) *pb.OperationKey { return keyOf(hook, id) }
		n.ran(own("completed"), completed)
		n.answers("completed", "Applied", "shop/hook completed", "recorded as completed")
		n.ran(own("failed"), failed)
		n.answers("failed", "Not applied", "rejected for good", "only what is on record")
		n.ran(own("running"), 0)
		n.answers("running", "Not known", "running now")
		n.ran(own("released"), released)
		n.answers("released", "Not known", "still may")
		n.rule(own("released"), pb.VerdictKind_VERDICT_KIND_CANCELLED)
		n.answers("released", "Not applied", "cancelled, by the verdict of dana")
		n.ran(keyOf(watched, "observed"), failed)
		n.answers("observed", "Not known", "only observed")

		// Children: one that applied, one below a forced verdict, one that failed, and calls with no record.
		parent := n.ran(own("partly"), 0)
		n.authorized("charged", completed, parent.Key, nil)
		n.declare(parent, doubtful)
		n.answers("partly", "Not known", "UNCERTAIN, but a part of the work applied: shop/authorize charged")
		n.rule(parent.Key, pb.VerdictKind_VERDICT_KIND_FAILED)
		n.answers("partly", "Not known", "FAILED, but a part of the work applied: shop/authorize charged")
		parent = n.ran(own("declined"), 0)
		n.authorized("refused", failed, parent.Key, nil)
		n.declare(parent, failed)
		n.answers("declined", "Not applied")
		parent = n.ran(own("open"), 0)
		n.authorized("lost", doubtful, parent.Key, nil)
		n.declare(parent, failed)
		n.answers("open", "Not known", "may have applied: shop/authorize lost")
		n.declare(n.ran(own("untraced"), 0, referring("retryledger.calls", "untraced")), failed)
		n.answers("untraced", "Not known", "a call that has no record")
		parent = n.ran(own("unrecorded"), 0)
		call := &pb.Call{Key: &pb.OperationKey{Step: watched}, Attempt: 1, Token: token()}
		must(n.Attach(t.Context(), &pb.AttachRequest{Key: parent.Key, Service: "payments", Call: call}))(t)
		n.declare(parent, failed)
		n.answers("unrecorded", "Not known", "a call that has no record")

		// Release 1 left only a reference, which outlasts a child's record but not an erasure.
		n.declare(n.ran(own("purged"), 0, referring("retryledger.calls", "traced")), failed)
		n.answers("purged", "Not known", "a call that has no record")
		for id, announces := range map[string]*bool{"erased-old": nil, "erased-new": new(true)} {
			n.ran(own(id), failed, func(c *pb.ClaimRequest) { c.Verifier, c.AnnouncesCalls = true, announces })
			must(n.Erase(t.Context(), &pb.EraseRequest{Key: own(id), By: "dana", Why: "asked"}))(t)
		}
		n.answers("erased-old", "Not known", "a call that has no record")
		n.answers("erased-new", "Not applied")

		// A call that needed no permit was released, and its effect shows only later.
		parent, child := n.ran(own("caller"), 0), n.ran(own("called"), released)
		call = &pb.Call{Key: child.Key, Attempt: 1, Token: token(), Failed: true, Released: true}
		must(n.Attach(t.Context(), &pb.AttachRequest{Key: parent.Key, Service: "payments", Call: call}))(t)
		n.declare(parent, failed)
		n.answers("caller", "Not applied")
		n.declare(child, completed)
		n.answers("caller", "Not known", "a part of the work applied: shop/hook called")

		// A duplicate applied nothing itself.
		like := func(c *pb.ClaimRequest) {
			c.Understands, c.Likenesses = []string{"refuse_duplicates"}, []*pb.Likeness{{Digest: []byte("0123456789abcdef")}}
		}
		first, second := n.ran(keyOf(screened, "first"), 0, like), claimRequest("second")
		second.Key.Step = screened
		like(second)
		must(n.Claim(t.Context(), second))(t)
		n.rule(second.Key, pb.VerdictKind_VERDICT_KIND_CANCELLED)
		n.answers("second", "Not known", "duplicate of first")
		n.declare(first, failed)
		n.answers("second", "Not applied")

		// Of two that were refused, one runs once the twin has applied nothing.
		like = func(c *pb.ClaimRequest) {
			c.Understands, c.Likenesses = []string{"refuse_duplicates"}, []*pb.Likeness{{Digest: []byte("fedcba9876543210")}}
		}
		first = n.ran(keyOf(screened, "original"), 0, like)
		for _, id := range []string{"left", "replacement"} {
			second.Key, second.Token = keyOf(screened, id), token()
			like(second)
			n.claim(second, pb.Decision_DECISION_UNCERTAIN)
		}
		n.declare(first, released)
		n.ran(second.Key, completed, like)
		for _, id := range []string{"original", "left"} {
			n.rule(keyOf(screened, id), pb.VerdictKind_VERDICT_KIND_CANCELLED)
			n.answers(id, "Not known", "then ran as replacement")
		}

		late := n.ran(own("late"), 0)
		n.authorized("unsent", 0, nil, nil)
		n.after(time.Hour)
		n.answers("late", "Not known", "waits for evidence")
		n.rule(late.Key, pb.VerdictKind_VERDICT_KIND_FAILED)
		n.answers("late", "Not applied", "by the verdict of dana")
		n.declare(late, completed)
		n.answers("late", "Applied", "after it had been denied")

		n.answers("unsent", "Not applied", "may still try again")
		supersede := sendRequest("unsent")
		supersede.Key.Step, supersede.Service, supersede.Intent, supersede.Round = authorize, "payments", pb.Intent_INTENT_SUPERSEDE, 1
		must(n.RecordAttempt(t.Context(), supersede))(t)
		successor := ident.SuccessorID(supersede.Key)
		n.answers("unsent", "Not known", "went on as "+successor)
		n.authorized(successor, completed, nil, nil)
		n.answers("unsent", "Applied", "went on as "+successor+", which applied")

		record := must(database.Decode(must(n.db.Load(t.Context(), []store.Key{ident.Hash(own("failed"))}))(t)[0]))(t)
		record.Operation.MinReader = 1000
		newer := must(database.Encode(ident.Hash(own("failed")), record, record, n.s.parts.Catalog.Latest().Current(hook)))(t)
		must(n.db.Commit(t.Context(), []store.Write{newer}))(t)
		n.answers("failed", "Not known", "a newer release")
	})
}

// runMany runs operations that differ only in their IDs.
func (n *node) runMany(count int, scope string, outcome pb.Outcome, changes ...func(*pb.ClaimRequest)) {
	n.t.Helper()
	var items []*pb.BatchItem
	for i := range count {
		claim := claimRequest(fmt.Sprint(scope, "-", i))
		claim.Key.Scope = scope
		for _, change := range changes {
			change(claim)
		}
		req := report(claim, outcome)
		req.Explicit = true
		items = append(items, claimItem(claim), completeItem(req))
	}
	for batch := range slices.Chunk(items, 500) {
		n.batch(batch...)
	}
}

func TestSearchWithSeveralMatchesSpeaksForAllOrForNone(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db)
		n.runMany(2, "mixed", failed)
		n.answers("mixed", "Not applied", "2 operations")
		n.ran(scoped("mixed", "paid"), completed)
		n.ran(scoped("mixed", "lost"), doubtful)
		n.answers("mixed", "1 applied, 2 not applied, 1 not known", "they differ")

		// The one that applied is the oldest, and is left out.
		n.ran(scoped("many", "paid"), completed, referring("customer", "7"))
		n.db.ahead.Add(int64(time.Second))
		n.runMany(50, "many", failed, referring("customer", "7"))
		for _, text := range []string{"many", "customer=7"} {
			n.answers(text, "Not known", "cut short", "Of those shown: 50 not applied.")
		}
	})
}

// asRelease1 leaves every row as if release 1 had inserted it, which it does with no label and no stamp.
func asRelease1(t *testing.T, db string) {
	t.Helper()
	const update = `UPDATE retryledger_operations SET terms = NULL, needs_stamp = true`
	if strings.HasPrefix(db, "postgres") {
		pgtest.Exec(t, db, update)
		return
	}
	file := must(sql.Open("sqlite", db))(t)
	defer file.Close()
	must(file.ExecContext(t.Context(), update))(t)
}

func TestSearchSaysSoUntilItHasSeenAllThatRelease1Wrote(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db)
		oldest := n.ran(scoped("acme", "oldest"), completed, traced).GetKey()
		n.ran(keyOf(hook, "rejected"), failed)
		damaged := n.ran(keyOf(hook, "damaged"), completed).GetKey()
		asRelease1(t, db)
		n.answers(traceID, "Applied")
		n.answers("absent", "Not known", "No operation matches")

		// More than one search reads.
		template := must(database.Decode(must(n.db.Load(t.Context(), []store.Key{ident.Hash(damaged)}))(t)[0]))(t)
		var fill []store.Write
		for i := range 2000 {
			template.Operation.Key.Id = fmt.Sprint("fill-", i)
			w := must(database.Encode(ident.Hash(template.Operation.Key), template, template, n.s.parts.Catalog.Latest().Current(hook)))(t)
			w.Expected, w.CreatedAt = 0, w.CreatedAt.Add(time.Second)
			fill = append(fill, w)
		}
		must(n.db.Commit(t.Context(), fill))(t)
		asRelease1(t, db)
		if words := n.answers(traceID, "Not known", "not indexed yet"); strings.Contains(words, "No operation matches") {
			t.Errorf("an incomplete search says: %s", words)
		}
		n.answers("rejected", "Not known", "not indexed yet", "rejected for good")
		n.answers("acme", "Applied", "not indexed yet")

		version := n.stored(oldest).GetVersion()
		equal(t, "Reindex", start(t, db).s.sweeper.Reindex(t.Context()), nil)
		equal(t, "indexing", n.finds(traceID, "oldest by trace ID").GetIndexing(), false)
		n.finds("oldest", "oldest by ID")
		n.answers("rejected", "Not applied")
		equal(t, "its version", n.stored(oldest).GetVersion(), version)

		// A damaged row holds up no other, and may be the one that is wanted.
		row := must(n.db.Load(t.Context(), []store.Key{ident.Hash(damaged)}))(t)[0]
		row.Record = []byte("damaged")
		must(n.db.Commit(t.Context(), []store.Write{{Row: row, Expected: row.Version, Step: hook}}))(t)
		asRelease1(t, db)
		equal(t, "Reindex", n.s.sweeper.Reindex(t.Context()), nil)
		equal(t, "rows left", len(must(n.db.List(t.Context(), store.Query{Unindexed: true}))(t)), 1)
		equal(t, "indexing", n.finds(traceID, "oldest by trace ID").GetIndexing(), true)
	})
}

func TestReindexUndoesNoWriteThatOvertakesIt(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n, indexer := start(t, db), start(t, db)
		claim := n.ran(scoped("acme", "raced"), 0)
		replayed := n.ran(scoped("acme", "idle"), completed).GetKey()
		stored := must(n.db.Load(t.Context(), []store.Key{ident.Hash(replayed)}))(t)[0]
		asRelease1(t, db)
		overtaken := false
		indexer.db.onCommit(func(_ []store.Write, commit func() ([]bool, error)) ([]bool, error) {
			n.declare(claim, completed)
			overtaken = true
			return commit()
		})
		equal(t, "Reindex", indexer.s.sweeper.Reindex(t.Context()), nil)
		equal(t, "overtaken", overtaken, true)
		equal(t, "the state", n.stored(claim.Key).GetState(), pb.State_STATE_COMPLETED)
		equal(t, "rows left", len(must(n.db.List(t.Context(), store.Query{Unindexed: true}))(t)), 0)
		after := must(n.db.Load(t.Context(), []store.Key{ident.Hash(replayed)}))(t)[0]
		equal(t, "the other's version and result", fmt.Sprintf("%d %x", after.Version, after.Result), fmt.Sprintf("%d %x", stored.Version, stored.Result))
	})
}
