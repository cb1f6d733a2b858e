package server

import (
	"crypto/rand"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
)

const day = 24 * time.Hour

func TestOnlyFinishedOperationsAge(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db)
		done, running, unsent := n.claimed("done"), n.claimed("running"), sendRequest("unsent")
		n.complete(success(done, "receipt"))
		must(n.RecordAttempt(t.Context(), unsent))(t)

		n.after(time.Hour)
		equal(t, "a lapsed lease", n.stored(running.GetKey()).GetState(), pb.State_STATE_UNCERTAIN)
		equal(t, "an abandoned round", n.stored(unsent.GetKey()).GetState(), pb.State_STATE_NOT_APPLIED)
		equal(t, "a young result", n.stored(done.GetKey()).GetBody(), pb.Body_BODY_STORED)

		n.after(day)
		row := must(n.db.Load(t.Context(), []store.Key{ident.Hash(done.GetKey())}))(t)[0]
		equal(t, "an old result's bytes", len(row.Result), 0)
		equal(t, "its replay", n.claim(claimRequest("done"), pb.Decision_DECISION_STORED).GetBody(), pb.Body_BODY_EXPIRED)

		n.after(1000 * day)
		equal(t, "a completed record", n.stored(done.GetKey()), nil)
		equal(t, "a sealed record", n.stored(unsent.GetKey()), nil)
		equal(t, "an uncertain record", n.stored(running.GetKey()).GetState(), pb.State_STATE_UNCERTAIN)
		equal(t, "errors logged", strings.Contains(n.log.String(), "cannot"), false)
	})
}

func TestServeSweepsAndEmptiesItsCacheByItself(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t), func(s *setup) { s.SweepEvery = 5 * time.Millisecond })
	wait := n.waitFor(n.claimed("a").GetKey())
	n.db.ahead.Store(int64(time.Hour))
	equal(t, "state", promptly(t, wait).GetOperation().GetState(), pb.State_STATE_UNCERTAIN)

	n = start(t, sqliteFile(t), func(s *setup) { s.CacheFor = 5 * time.Millisecond })
	var claims []*pb.ClaimRequest
	eventually(t, "a report finds its record gone from the cache", func() bool {
		// Two are claimed for each that is reported, so the oldest grows ever older.
		claims = append(claims, n.claimed(rand.Text()), n.claimed(rand.Text()))
		n.complete(success(claims[0], "receipt"))
		claims = claims[1:]
		return n.db.loads.Load() > 0
	})
}

func TestTwoServersSweepAtOnceAndWriteEachRowOnce(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		a, b := start(t, db), start(t, db)
		var claims []*pb.BatchItem
		for i := range limits.SweepPage + 20 {
			claims = append(claims, claimItem(claimRequest(fmt.Sprint(i))))
		}
		granted := a.batch(claims...)
		b.db.ahead.Store(int64(time.Hour))
		other := later(func() (struct{}, error) { return struct{}{}, b.s.Sweep(t.Context()) })
		a.after(time.Hour)
		must(other())(t)
		for _, op := range a.listAll(&pb.ListOperationsRequest{}) {
			i := must(strconv.Atoi(op.GetKey().GetId()))(t)
			equal(t, "version", op.GetVersion(), granted[i].GetClaim().GetAnswer().GetVersion()+1)
		}
		a.s.parts.Committer.Wait()
		b.s.parts.Committer.Wait()
		log := a.log.String() + b.log.String()
		equal(t, "escalations logged", strings.Count(log, "operation is uncertain"), len(claims))
		equal(t, "other lines", strings.Count(log, "\n"), len(claims))
	})
}

func TestRowsThatCannotBeSweptBlockNoOthers(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db)
		long := time.Now().Add(-day)
		var writes []store.Write
		for i := range limits.SweepPage + 3 {
			op := &pb.Operation{Key: keyOf(hook, fmt.Sprint(i)), Revision: 1, Version: 1, State: pb.State_STATE_UNCERTAIN}
			switch i {
			case 0: // due by its row alone
			case 1:
				op.Revision = 9
			case 2:
				op.Version = 2
			default:
				op.MinReader = 99
			}
			row := store.Row{Key: ident.Hash(op.GetKey()), Version: 1, CreatedAt: long, DueAt: long, Record: must(proto.Marshal(op))(t)}
			writes = append(writes, store.Write{Row: row, Step: hook, State: int32(op.GetState())})
		}
		must(n.db.Commit(t.Context(), writes))(t)
		sound := n.claimed("sound")
		n.after(time.Hour)
		equal(t, "the sound row", n.stored(sound.GetKey()).GetState(), pb.State_STATE_UNCERTAIN)
		equal(t, "logged", strings.Contains(n.log.String(), "cannot sweep some operations"), true)

		loads := n.db.loads.Load()
		n.after(0)
		equal(t, "loads in the next sweep", n.db.loads.Load(), loads)
		refused(t, errOf(n.Claim(t.Context(), claimRequest("3"))), pb.Reason_REASON_NEWER_RECORD)
	})
}
