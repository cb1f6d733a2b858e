package model

import (
	"encoding/binary"
	"fmt"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/permit"
)

// described prints a request on one short line. "#7" is its token.
type described struct{ item *pb.BatchItem }

func (d described) String() string {
	switch r := d.item.GetRequest().(type) {
	case *pb.BatchItem_RecordAttempt:
		req := r.RecordAttempt
		text := fmt.Sprintf("%s #%d %s", req.Service, serial(req.Token), trim(req.Intent, "INTENT_"))
		if req.ForwardPermit != "" {
			return fmt.Sprintf("%s, forwarding attempt %d", text, attemptOf(req.ForwardPermit))
		}
		text += fmt.Sprintf(" %q", req.Fingerprint.GetDigest())
		if e := req.Ending; e != nil {
			text += fmt.Sprintf(", ending attempt %d as %s", attemptOf(e.Permit), e.Status)
		}
		return text
	case *pb.BatchItem_Claim:
		return fmt.Sprintf("claim #%d of %q with permit %d", serial(r.Claim.Token), r.Claim.Fingerprint.Digest, attemptOf(r.Claim.Permit))
	case *pb.BatchItem_Renew:
		return fmt.Sprintf("claim #%d renews", serial(r.Renew.ClaimToken))
	case *pb.BatchItem_Complete:
		req := r.Complete
		return fmt.Sprintf("claim #%d reports %s, explicit: %t", serial(req.ClaimToken), trim(req.Outcome, "OUTCOME_"), req.Explicit)
	case *pb.BatchItem_Resolve:
		req := r.Resolve
		return fmt.Sprintf("verdict #%d %s on v%d, fenced %v",
			serial(req.Token), trim(req.Kind, "VERDICT_KIND_"), req.ExaminedVersion%shownVersions, req.FencedAttempts)
	case *pb.BatchItem_Inspect:
		return "inspect"
	case *pb.BatchItem_Erase:
		return "erase"
	case *pb.BatchItem_Status:
		return "status"
	}
	return "sweep"
}

// shownVersions keeps the last digits of a version, which are enough to follow it.
const shownVersions = 1000

func (s step) describe() string {
	text := described{s.item}.String()
	if a := s.answer; a != nil {
		text += " -> " + trim(a.Decision, "DECISION_")
		if a.Reason != pb.Reason_REASON_UNSPECIFIED {
			text += " (" + trim(a.Reason, "REASON_") + ")"
		}
		text += fmt.Sprintf(", attempt %d", a.Attempt)
	}
	return fmt.Sprintf("%s [%s v%d]", text, trim(s.after.Operation.GetState(), "STATE_"), s.after.Version()%shownVersions)
}

func trim(value fmt.Stringer, prefix string) string {
	return strings.TrimPrefix(value.String(), prefix)
}

func serial(token []byte) uint64 { return binary.BigEndian.Uint64(token) }

// attemptOf is the attempt that a permit names, or 0 for none.
func attemptOf(text string) uint32 {
	p, _ := permit.Parse(text)
	return p.Attempt
}
