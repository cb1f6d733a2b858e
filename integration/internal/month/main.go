// Command month fills an empty database with a simulated month of traffic, for
// an audit to read. Every record is made by the ledger's own rules. It prints
// what it counted, as the JSON of a retryledger.v1.AuditCounts.
//
// With -plant it adds one breach of each kind to a database that it has filled.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"slices"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/duration"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/open"
	"github.com/retryledger/retryledger/ledger"
	"github.com/retryledger/retryledger/registry"
)

const (
	// The traffic stays an hour inside the 30 days that an audit reads by default.
	length     = 30*duration.Day - 2*time.Hour
	commitSize = 5000
)

func main() {
	db := flag.String("db", "", "a SQLite file or a postgres:// URL")
	operations := flag.Int("operations", 20_000, "how many operations the month has")
	planting := flag.Bool("plant", false, "add the breaches")
	losing := flag.Bool("lost", false, "make every operation one of the last hours, whose reply is lost")
	flag.Parse()

	s := must(open.Open(context.Background(), *db))
	w := &world{store: s, now: s.Now().Truncate(time.Microsecond), source: rand.NewChaCha8([32]byte{})}
	w.random = rand.New(w.source)
	switch {
	case *planting:
		w.plant()
	case *losing:
		w.loseReplies(*operations)
	default:
		w.fill(*operations)
	}
	w.flush()
	check(s.Close())
	fmt.Println(protojson.Format(&w.counts))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// world writes to the store as a server would have over the month.
type world struct {
	store   store.Store
	now     time.Time
	source  *rand.ChaCha8
	random  *rand.Rand
	pending []store.Write
	counts  pb.AuditCounts
}

// register adds the steps of an agreement file, before the month began. edit
// may change a step's post, or drop it by returning nil.
func (w *world) register(file string, edit func(head *pb.Post, a *pb.Agreement) *pb.Post) map[string]*pb.Agreement {
	steps := map[string]*pb.Agreement{}
	for _, a := range must(registry.Parse("month.yaml", []byte(file))) {
		a.Revision, a.Author, a.CreatedAt = 1, "platform", timestamppb.New(w.now.Add(-31*duration.Day))
		steps[a.Step] = a
		w.append("agreements", a)

		thread := "thread/" + registry.Workflow(a.Step)
		var head *pb.Post
		if entry := must(w.store.Last(context.Background(), thread)); entry.Position > 0 {
			head = &pb.Post{}
			check(proto.Unmarshal(entry.Data, head))
		}
		if post := edit(head, a); post != nil {
			w.append(thread, post)
		}
	}
	return steps
}

func announce(head *pb.Post, a *pb.Agreement) *pb.Post { return registry.RevisionPost(head, nil, a) }

func (w *world) append(journal string, m proto.Message) {
	position := must(w.store.Last(context.Background(), journal)).Position + 1
	check(w.store.Append(context.Background(), []store.Entry{{Journal: journal, Position: position, Data: must(proto.Marshal(m))}}))
}

// row is an operation as the sweeper would have left it by now.
func (w *world) row(c *call) store.Write {
	record := must(ledger.Advance(c.record, c.agreement, w.now))
	op := record.Operation
	row := store.Write{
		Row: store.Row{
			Key: ident.Hash(op.Key), Version: op.Version, CreatedAt: op.CreatedAt.AsTime(),
			DueAt: ledger.Due(op, c.agreement), InspectAt: ledger.InspectAt(op), Record: must(proto.Marshal(op)),
		},
		Step: op.Key.Step, State: int32(op.State),
	}
	if record.Result != nil {
		row.Result = must(proto.Marshal(record.Result))
	}
	for _, f := range op.Findings {
		row.Findings |= 1 << f.Kind
	}
	return row
}

func (w *world) keep(row store.Write) {
	if w.pending = append(w.pending, row); len(w.pending) == commitSize {
		w.flush()
	}
}

func (w *world) flush() {
	if slices.Contains(must(w.store.Commit(context.Background(), w.pending)), false) {
		log.Fatal("the database already holds one of the operations")
	}
	w.pending = nil
}
