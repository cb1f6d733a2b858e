package auth

import (
	"cmp"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/fault"
)

// AdmitRequest applies the rules that depend on what a request holds, and puts the token's name in it.
func (id Identity) AdmitRequest(req proto.Message) error {
	if err := id.checkOptions(req); err != nil {
		return err
	}
	return id.fillInName(req)
}

// checkOptions keeps from a role the options that make an RPC more than the role is for. Like fillInName,
// it goes by the names of the fields, so that it holds for every request there will be.
func (id Identity) checkOptions(req proto.Message) error {
	const needsOperator = "a token with the role deployer may not %s: that takes an operator's"
	switch id.role {
	case pb.Role_ROLE_VIEWER:
		if r, ok := req.(interface{ GetWithResult() bool }); ok && r.GetWithResult() {
			return forbidden("a token with the role viewer may not read stored results")
		}
	case pb.Role_ROLE_DEPLOYER:
		if r, ok := req.(interface{ GetAllowRerun() bool }); ok && r.GetAllowRerun() {
			return forbidden(needsOperator, "allow recorded IDs to run again")
		}
		if r, ok := req.(interface{ GetUnguard() bool }); ok && r.GetUnguard() {
			return forbidden(needsOperator, "unguard a step")
		}
	}
	return nil
}

// fillInName makes a request speak in the token's name, and in no other.
func (id Identity) fillInName(req proto.Message) error {
	if id.Name == "" {
		return nil
	}
	set := func(field protoreflect.Name) {
		m := req.ProtoReflect()
		m.Set(m.Descriptor().Fields().ByName(field), protoreflect.ValueOfString(id.Name))
	}
	if r, ok := req.(interface{ GetService() string }); ok {
		// An empty service is how an operator asks, so a service's is never left empty.
		switch service := r.GetService(); {
		case id.role == pb.Role_ROLE_SERVICE && service == "":
			set("service")
		case id.role == pb.Role_ROLE_SERVICE && service != id.Name:
			return forbidden("the token is that of service %s, which may not act as %.64q", id.Name, service)
		case id.role != pb.Role_ROLE_SERVICE && service != "":
			return forbidden("only a service's own token may act as service %.64q", service)
		}
	}
	if _, ok := req.(interface{ GetBy() string }); ok {
		set("by")
	}
	if _, ok := req.(interface{ GetAuthor() string }); ok {
		set("author")
	}
	return nil
}

// AdmitItem treats an item of a batch as its own RPC would be treated.
func (id Identity) AdmitItem(item *pb.BatchItem) error {
	admit := func(method string, req proto.Message) error { return cmp.Or(id.May(method), id.AdmitRequest(req)) }
	switch r := item.GetRequest().(type) {
	case *pb.BatchItem_RecordAttempt:
		return admit(pb.Ledger_RecordAttempt_FullMethodName, r.RecordAttempt)
	case *pb.BatchItem_Claim:
		return admit(pb.Ledger_Claim_FullMethodName, r.Claim)
	case *pb.BatchItem_Renew:
		return admit(pb.Ledger_Renew_FullMethodName, r.Renew)
	case *pb.BatchItem_Complete:
		return admit(pb.Ledger_Complete_FullMethodName, r.Complete)
	case *pb.BatchItem_Resolve:
		return admit(pb.Ledger_Resolve_FullMethodName, r.Resolve)
	case *pb.BatchItem_Inspect:
		return admit(pb.Ledger_Inspect_FullMethodName, r.Inspect)
	case *pb.BatchItem_Attach:
		return admit(pb.Ledger_Attach_FullMethodName, r.Attach)
	case *pb.BatchItem_Erase:
		return admit(pb.Ledger_Erase_FullMethodName, r.Erase)
	case *pb.BatchItem_Status:
		return admit(pb.Ledger_Status_FullMethodName, r.Status)
	}
	return fault.BadRequest("the item holds no request that this release knows")
}
