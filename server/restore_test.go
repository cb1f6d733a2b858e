package server

import (
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
	"testing"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/auth"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/open"
	"github.com/retryledger/retryledger/internal/server/store/sqlite"
)

// replaceable is a store whose database can be replaced under a running server.
type replaceable struct {
	store.Store
	restored atomic.Pointer[spy]
}

func (r *replaceable) now() store.Store {
	if db := r.restored.Load(); db != nil {
		return db
	}
	return r.Store
}

func (r *replaceable) Skim(ctx context.Context, keys []store.Key) ([]store.Row, error) {
	return r.now().Skim(ctx, keys)
}

func (r *replaceable) Commit(ctx context.Context, writes []store.Write) ([]bool, error) {
	return r.now().Commit(ctx, writes)
}

func (r *replaceable) Read(ctx context.Context, journal string, after uint64, limit int) ([]store.Entry, error) {
	return r.now().Read(ctx, journal, after, limit)
}

// restorable starts a server. backUp starts another on a copy of its database, and
// returns that one with what puts the copy under the first.
func restorable(t *testing.T) (n *node, backUp func() (copied *node, restore func())) {
	t.Parallel()
	path := sqliteFile(t)
	n = openNode(t, path)
	db := &replaceable{Store: n.db.Store}
	n.db.Store = db
	n.serve(listen(t), listen(t))
	return n, func() (*node, func()) {
		target := sqliteFile(t)
		if err := sqlite.Backup(t.Context(), path, target); err != nil {
			t.Fatal(err)
		}
		copied := start(t, target)
		return copied, func() { db.restored.Store(copied.db) }
	}
}

func TestFollowerLearnsOfARestoreThatUsedItsPositionAgain(t *testing.T) {
	n, backUp := restorable(t)
	copied, restore := backUp()
	n.register(noted(charge, "forgotten"))
	stream := must(n.FollowSteps(t.Context(), &pb.FollowStepsRequest{History: make([]byte, 32)}))(t)
	held := must(stream.Recv())(t)
	copied.register(noted(charge, "after the restore"))
	resume := &pb.FollowStepsRequest{After: held.GetPosition(), History: held.GetHistory()}
	equal(t, "before the restore", must(must(n.FollowSteps(t.Context(), resume))(t).Recv())(t).GetCaughtUp(), true)

	restore()
	equal(t, "the server's own copy", n.step(charge).GetNote(), "after the restore")
	refused(t, errOf(stream.Recv()), pb.Reason_REASON_OUTDATED)
	for range 2 {
		refused(t, errOf(must(n.FollowSteps(t.Context(), resume))(t).Recv()), pb.Reason_REASON_OUTDATED)
	}
}

func TestFollowerOfRelease1KeepsGettingNewStepsAfterARestore(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	// It asks again from the same position, and takes only what has a later one.
	position := uint64(7)
	next := func(stream pb.Registry_FollowStepsClient) int {
		news := must(stream.Recv())(t)
		equal(t, "a later position", news.GetPosition() > position, true)
		position = news.GetPosition()
		return len(news.GetAgreements())
	}
	refused(t, errOf(n.follow(position).Recv()), pb.Reason_REASON_OUTDATED)
	stream := n.follow(position)
	equal(t, "revisions", next(stream), 3)
	n.register(noted("shop/new", ""))
	equal(t, "a new step", next(stream), 1)
	equal(t, "revisions after reconnecting", next(n.follow(position)), 4)
}

func TestServerTrustsNoCopyAfterItsDatabaseFailed(t *testing.T) {
	n, backUp := restorable(t)
	ctx, claim := t.Context(), claimRequest("a")
	must(n.Claim(ctx, claim))(t)
	copied, restore := backUp()
	n.register(noted(hook, "forgotten"))
	// Both databases take the record to one version, with different contents.
	must(n.Complete(ctx, report(claim, pb.Outcome_OUTCOME_NOT_APPLIED)))(t)
	must(copied.Complete(ctx, success(claim, "paid")))(t)

	n.db.down.Store(&errDriver)
	refused(t, errOf(n.Claim(ctx, claimRequest("during"))), pb.Reason_REASON_LEDGER_UNAVAILABLE)
	restore()
	n.db.down.Store(nil)
	equal(t, "a completed ID", must(n.Claim(ctx, claimRequest("a")))(t).GetAnswer().GetDecision(), pb.Decision_DECISION_STORED)
	equal(t, "under the restored revision", must(n.Claim(ctx, claimRequest("b")))(t).GetAnswer().GetDecision(), pb.Decision_DECISION_GRANTED)
}

func TestRestoreUnderAServerAdmitsNobodyNew(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	db := &replaceable{Store: must(open.Open(ctx, sqliteFile(t)))(t)}
	older := must(open.Open(ctx, sqliteFile(t)))(t)
	defer db.Close()
	defer older.Close()
	create := func(db store.Store) string {
		return "Bearer " + must(auth.Create(ctx, db, auth.Grant{Name: "oncall", Role: pb.Role_ROLE_OPERATOR}, auth.Identity{}))(t).GetSecret()
	}
	tokens, forgotten := auth.New(&database.DB{Store: db}, slog.Default(), never), create(db)
	find := func(authorization ...string) string {
		equal(t, "refresh", tokens.Refresh(ctx), nil)
		return fmt.Sprint(errOf(tokens.Admit(ctx, pb.Ledger_Erase_FullMethodName, authorization)))
	}
	equal(t, "before", find(forgotten), "<nil>")
	db.restored.Store(&spy{Store: older})
	equal(t, "a forgotten token", find(forgotten), "the access token is not known")
	equal(t, "no token", find(), auth.ErrNoToken.Error())
	equal(t, "required", tokens.Required(), true)
	equal(t, "a token at the forgotten one's position", find(create(older)), "<nil>")
}

func TestFeedRestartsForAReaderFromBeforeARestore(t *testing.T) {
	n, backUp := restorable(t)
	cancel := func(n *node, id string) {
		req := &pb.ResolveRequest{Key: keyOf(charge, id), Token: token(), Kind: pb.VerdictKind_VERDICT_KIND_CANCELLED, By: "oncall", Why: "void"}
		must(n.Resolve(t.Context(), req))(t)
	}
	var digest []byte
	read := func(n *node, after uint64, afterDigest []byte) string {
		req := &pb.ListSettlementsRequest{Step: charge, After: after, AfterDigest: afterDigest, Wait: durationpb.New(0)}
		page := must(n.ListSettlements(t.Context(), req))(t)
		text := fmt.Sprint(page.GetRestarted())
		for _, s := range page.GetSettlements() {
			text += " " + s.GetKey().GetId()
		}
		digest = page.GetLastDigest()
		return text
	}
	cancel(n, "kept")
	copied, _ := backUp()
	cancel(n, "forgotten")
	equal(t, "from a stored position", read(n, 2, nil), "false")
	held := digest
	equal(t, "with its digest", read(n, 2, held), "false")

	equal(t, "beyond the end", read(copied, 2, nil), "true kept")
	cancel(copied, "second")
	cancel(copied, "third")
	equal(t, "a position that was used again", read(copied, 2, held), "true kept second third")
	equal(t, "going on", read(copied, 3, digest), "false")

	copied.db.ahead.Store(int64(never * 24 * 36))
	equal(t, "sweep", copied.s.Sweep(t.Context()), nil)
	equal(t, "a position that was purged", read(copied, 3, digest), "false")
	refused(t, errOf(n.ListSettlements(t.Context(), &pb.ListSettlementsRequest{Step: charge, AfterDigest: []byte("x")})), pb.Reason_REASON_BAD_REQUEST)
}
