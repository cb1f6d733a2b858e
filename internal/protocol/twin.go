package protocol

import pb "github.com/retryledger/retryledger/gen/retryledger/v1"

// TwinKey names the operation of which op was found to be a duplicate. op must have a duplicate_of.
func TwinKey(op *pb.Operation) *pb.OperationKey {
	return &pb.OperationKey{Step: op.GetKey().GetStep(), Scope: op.GetKey().GetScope(), Id: op.GetDuplicateOf()}
}
