package ledger

import (
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// withReferences is the operation's references and those of refs that are new.
func (d *decision) withReferences(refs []*pb.Reference) []*pb.Reference {
	all := slices.Clip(d.op.References)
	for _, ref := range refs {
		if !slices.ContainsFunc(all, func(r *pb.Reference) bool { return r.Name == ref.Name && r.Value == ref.Value }) {
			all = append(all, ref)
		}
	}
	return all
}

// addReferences keeps as many of refs as fit, so that too many never fail the request that carries them.
func (d *decision) addReferences(refs []*pb.Reference) {
	all := d.withReferences(refs)
	all = all[:min(len(all), ident.MaxReferences)]
	if len(all) > len(d.op.References) && d.op.Erasure == nil {
		d.touch()
		d.op.References = all
	}
}
