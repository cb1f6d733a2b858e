package protocol

import pb "github.com/retryledger/retryledger/gen/retryledger/v1"

// Superseded reports an operation that never ran, and whose work goes on under another ID.
func Superseded(op *pb.Operation) bool {
	return op.GetSuccessor() != "" && op.GetState() == pb.State_STATE_NOT_APPLIED
}

// SuccessorKey names op's successor. It is nil if there is none.
func SuccessorKey(op *pb.Operation) *pb.OperationKey {
	if op.GetSuccessor() == "" {
		return nil
	}
	return &pb.OperationKey{Step: op.GetKey().GetStep(), Scope: op.GetKey().GetScope(), Id: op.GetSuccessor()}
}

// MissesSuccessor reports the request of a service that would take a superseded operation
// for one that is not applied. An operator sees the successor in the operation's log.
func MissesSuccessor(req interface {
	GetService() string
	GetReadsSuccessor() bool
}) bool {
	return req.GetService() != "" && !req.GetReadsSuccessor()
}
