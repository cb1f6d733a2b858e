package ledger

import (
	"fmt"
	"slices"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/registry"
)

// threadTally is a thread, as far as it has been read.
type threadTally struct {
	latest *pb.Post
	// fault is the first break in its chain.
	fault error
}

// AddPost takes the next post of a workflow's thread, or nil for one that
// cannot be read. Each audited workflow's thread must be given in full.
func (au *Audit) AddPost(workflow string, post *pb.Post) {
	thread := au.threads[workflow]
	if thread == nil {
		return
	}
	if thread.fault == nil {
		thread.fault = registry.VerifyPost(thread.latest, post)
	}
	if thread.fault == nil && post.GetWorkflow() != workflow {
		thread.fault = &registry.ThreadError{Number: post.GetNumber(), Fault: "belongs to another thread"}
	}
	thread.latest = post

	// Only the server's own posts count: a person could write anything.
	if post.GetKind() != pb.PostKind_POST_KIND_REVISION || registry.Workflow(post.GetStep()) != workflow {
		return
	}
	if revision := au.revision(post.GetStep(), post.GetRevision()); revision != nil {
		revision.named = (revision.named || !revision.posted) && namesOwner(post.GetText(), revision.agreement)
		revision.posted = true
	}
}

// namesOwner looks only at how the sentence starts, so that a release may
// reword the rest without failing the posts of earlier ones.
func namesOwner(text string, a *pb.Agreement) bool {
	switch {
	case a.GetRetired():
		return true // nobody sends under it
	case protocol.FromAnyone(a):
		return strings.Contains(text, "\nWho retries: The callers")
	}
	return strings.Contains(text, "\nWho retries: Only "+protocol.Owner(a)+",")
}

// threadBreaches lists what keeps a reader from learning who owned the step's retries.
func (s *stepTally) threadBreaches(thread *threadTally) []*pb.AuditEntry {
	var entries []*pb.AuditEntry
	for _, revision := range s.revisions {
		if revision.ran.Operations == 0 || revision.named {
			continue
		}
		kind := pb.AuditKind_AUDIT_KIND_MISSING_POST
		if revision.posted {
			kind = pb.AuditKind_AUDIT_KIND_WRONG_POST
		}
		entries = append(entries, &pb.AuditEntry{
			Kind:       kind,
			Operations: revision.ran.Operations,
			Examples:   slices.Clone(revision.ran.Examples),
			Detail:     fmt.Sprintf("revision %d", revision.agreement.GetRevision()),
		})
	}
	if thread.fault != nil {
		entries = append(entries, &pb.AuditEntry{Kind: pb.AuditKind_AUDIT_KIND_BROKEN_THREAD, Detail: thread.fault.Error()})
	}
	return entries
}
