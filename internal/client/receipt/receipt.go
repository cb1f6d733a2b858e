package receipt

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/appdb"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// This file is what the rows of retryledger_receipts mean, whatever driver reads
// them. appdb's postgres.sql describes the three kinds.
//
// The first release knows only claims' rows, and removes one once its operation
// is settled. Each commit still writes one, with the reply, so that release's
// verifier can run beside this one.

// No hash starts like these, so each kind of row has a range of the primary key.
const (
	replyPrefix   = "\xff\xff\xff\xff\xff\xff\xff\x01"
	receiptPrefix = "\xff\xff\xff\xff\xff\xff\xff\x02"
)

// Why a receipt may settle nothing.
const (
	otherRequest   = "the ID has committed with a different payload, in work that the ledger has forgotten"
	partialWork    = "the handler's transaction did not end as a whole, so a part of its writes may have committed: a person must look"
	unfinishedWork = "the handler committed its receipt, but a call that it made afterwards did not complete: a person must look"
)

// rowKey names the rows of the claims in a record.
func rowKey(record *pb.Operation) []byte {
	key, created := record.GetKey(), record.GetCreatedAt().AsTime().UnixNano()
	sum := ident.Sum("receipt", key.GetStep(), key.GetScope(), key.GetId(), strconv.FormatInt(created, 10))
	return sum[:16]
}

func receiptKey(key *pb.OperationKey) []byte { return prefixed(receiptPrefix, key) }
func replyKey(key *pb.OperationKey) []byte   { return prefixed(replyPrefix, key) }

func prefixed(prefix string, key *pb.OperationKey) []byte {
	hash := ident.Hash(key)
	return append([]byte(prefix), hash[:]...)
}

// row is any row but a marker.
type row struct {
	key       []byte
	attempt   int64
	result    []byte
	writtenAt time.Time
}

// receipt is the proof that one attempt committed.
type receipt struct {
	*pb.Receipt
	attempt int64
	// result is nil if no reply is kept.
	result []byte
	// implied means that only a claim's row was found, which has no time of its grant.
	implied bool
}

// receipt reads a receipt's own row.
func (r row) receipt() (*receipt, error) {
	read := &receipt{Receipt: &pb.Receipt{}, attempt: r.attempt}
	if err := proto.Unmarshal(r.result, read.Receipt); err != nil {
		return nil, fmt.Errorf("the receipt of attempt %d is damaged: %w", r.attempt, err)
	}
	return read, nil
}

// impliedReceipt is the receipt that a claim's row stands for. The record, which
// may be nil or another one, tells the rest if it is the row's own.
func (r row) impliedReceipt(record *pb.Operation, keepLog *pb.Period) *receipt {
	implied := &pb.Receipt{Record: r.key, GrantedAt: timestamppb.New(r.writtenAt), KeepLog: keepLog}
	if bytes.Equal(r.key, rowKey(record)) {
		implied.GrantedAt = cmp.Or(grantedAt(record, r.attempt), implied.GrantedAt)
		implied.Fingerprint = record.GetReceiverFingerprint()
	}
	return &receipt{Receipt: implied, attempt: r.attempt, result: r.result, implied: true}
}

// expiredBefore reports whether record is a new operation's, which uses r's ID
// again after keep_log. The ledger purges no record sooner, so it can only have
// made one before then by forgetting r's.
func (r *receipt) expiredBefore(record *pb.Operation) bool {
	age := record.GetCreatedAt().AsTime().Sub(r.GetGrantedAt().AsTime())
	return !bytes.Equal(r.GetRecord(), rowKey(record)) && outlasts(age, r.GetKeepLog())
}

func outlasts(age time.Duration, keep *pb.Period) bool {
	return !keep.GetForever() && age >= keep.GetDuration().AsDuration()
}

// listedIn reports whether the record has the claim that wrote r. Its number alone
// may mislead, since a restored ledger uses numbers again.
func (r *receipt) listedIn(record *pb.Operation) bool {
	granted := grantedAt(record, r.attempt)
	return bytes.Equal(r.GetRecord(), rowKey(record)) && granted != nil && (r.implied || proto.Equal(r.GetGrantedAt(), granted))
}

// operation is the ledger's record of one, with what it takes to read its rows.
type operation struct {
	guard     *guard.Guard
	db        appdb.DB
	record    *pb.Operation
	agreement *pb.Agreement
}

func (o operation) errorf(format string, args ...any) error {
	return appdb.Errorf(o.db, format, args...)
}

func (o operation) observed() bool { return protocol.Observed(o.agreement) }

// receiptAmong finds the operation's receipt among the rows of its ID, or returns nil.
func (o operation) receiptAmong(rows []row) (*receipt, error) {
	var (
		own    *receipt
		reply  []byte
		claims []row
	)
	for _, r := range rows {
		switch {
		case bytes.HasPrefix(r.key, []byte(receiptPrefix)):
			var err error
			if own, err = r.receipt(); err != nil {
				return nil, o.errorf("%w", err)
			}
		case bytes.HasPrefix(r.key, []byte(replyPrefix)):
			reply = r.result
		default:
			claims = append(claims, r)
		}
	}
	var implied *receipt
	for _, claim := range claims {
		if own != nil && bytes.Equal(claim.key, own.GetRecord()) {
			// An unsettled operation's reply outlasts keep_result here.
			own.result = claim.result
		} else if r := claim.impliedReceipt(o.record, o.agreement.GetKeepLog()); !r.expiredBefore(o.record) {
			implied = r
		}
	}
	if own == nil || own.expiredBefore(o.record) {
		return implied, nil
	}
	if own.result == nil {
		own.result = reply
	}
	return own, nil
}

// otherRequest reports whether r is known to be for another payload. Fingerprints
// under different keys cannot be compared.
func (o operation) otherRequest(r *receipt) bool {
	was, is := r.GetFingerprint(), o.record.GetReceiverFingerprint()
	if was == nil || is == nil || was.GetScheme() != is.GetScheme() || was.GetKeyId() != is.GetKeyId() {
		return false
	}
	// The two revisions may ignore different fields.
	whole := func(a, b *pb.Fingerprint) bool {
		return len(a.GetWholeDigest()) > 0 && (bytes.Equal(a.GetWholeDigest(), b.GetDigest()) || bytes.Equal(a.GetWholeDigest(), b.GetCanonicalDigest()))
	}
	return protocol.Differs(was, is) && !whole(was, is) && !whole(is, was)
}

// reply is what r holds, or nil if none is kept.
func (o operation) reply(r *receipt) (*pb.Reply, error) {
	if r.result == nil || o.record.GetErasure() != nil {
		return nil, nil
	}
	result := &pb.Result{}
	if err := proto.Unmarshal(r.result, result); err != nil {
		return nil, o.errorf("the receipt of attempt %d is damaged: %w", r.attempt, err)
	}
	reply, err := o.guard.Decode(o.record.GetKey(), result)
	if err != nil {
		return nil, o.errorf("read the receipt of attempt %d: %w", r.attempt, err)
	}
	return reply, nil
}

// proof is the content of an attempt's receipt.
func (o operation) proof(attempt int64, partial bool) []byte {
	proof, _ := proto.Marshal(&pb.Receipt{ // Its strings came out of a message.
		Record:      rowKey(o.record),
		GrantedAt:   cmp.Or(grantedAt(o.record, attempt), o.record.GetUpdatedAt()),
		KeepLog:     o.agreement.GetKeepLog(),
		Fingerprint: o.record.GetReceiverFingerprint(),
		Partial:     partial,
	})
	return proof
}

// result is a reply as the rows hold it, or nil if the ledger would keep none.
func (o operation) result(reply *pb.Reply) ([]byte, error) {
	result := o.guard.Encode(o.record.GetKey(), o.agreement, reply)
	if result == nil {
		return nil, nil
	}
	stored, err := proto.Marshal(result)
	if err != nil {
		return nil, o.errorf("the reply cannot be stored: %w", err)
	}
	return stored, nil
}

// grantedAt is when an attempt got its claim, or nil if the record lists no such claim.
func grantedAt(record *pb.Operation, attempt int64) *timestamppb.Timestamp {
	all := record.GetAttempts()
	if i := slices.IndexFunc(all, func(a *pb.Attempt) bool { return int64(a.GetNumber()) == attempt }); i >= 0 {
		return all[i].GetClaim().GetGrantedAt()
	}
	return nil
}

// attempts numbers the record's claims that match.
func attempts(record *pb.Operation, match func(*pb.Claim) bool) []uint32 {
	var numbers []uint32
	for _, attempt := range record.GetAttempts() {
		if c := attempt.GetClaim(); c != nil && match(c) {
			numbers = append(numbers, attempt.GetNumber())
		}
	}
	return numbers
}

// mayCommit reports whether a claim has yet to say how its transaction ended.
// A verdict does not count: it may rest on a timeout, and not on a marker.
func mayCommit(c *pb.Claim) bool {
	for _, report := range c.GetReports() {
		if report.GetOutcome() != pb.Outcome_OUTCOME_UNCERTAIN {
			return false
		}
	}
	return true
}

// unfinished reports whether a claim has said that its receipt is not the whole work.
func unfinished(c *pb.Claim) bool {
	return slices.ContainsFunc(c.GetReports(), func(r *pb.Report) bool { return r.GetStatus() == protocol.Unfinished })
}
