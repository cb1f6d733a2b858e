package sdk

import (
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	option "github.com/retryledger/retryledger/internal/guard"
)

// CallOption describes one operation. It is a grpc.CallOption.
type CallOption = option.CallOption

// OperationID names the business action that a call performs, in 1 to 255
// printable ASCII characters. Every call for that action must give the same ID.
// Without it the ID comes from the step's id_field, the idempotency key that the
// request carries, or the parent operation.
func OperationID(id string) CallOption {
	return option.NewCallOption(func(o *option.Options) { o.ID = &id })
}

// Scope gives the operation's tenant or end user, in place of [WithScope]'s.
func Scope(scope string) CallOption {
	return option.NewCallOption(func(o *option.Options) { o.Scope = &scope })
}

// ChildName tells apart the calls that one guarded handler makes on one step.
// The name must be the same when the handler runs again.
func ChildName(name string) CallOption {
	return option.NewCallOption(func(o *option.Options) { o.Name = name })
}

// Reference labels the operation with something that leads back to the work,
// such as an invoice number. Operators can search for it; it must not be secret.
// The name is 1 to 32 of a-z, 0-9, "_", "-" and ".", and the value 1 to 255
// printable ASCII characters. An operation keeps its first 16. The ledger adds
// "instance", from [WithInstance], when an operation becomes uncertain.
func Reference(name, value string) CallOption {
	return option.NewCallOption(func(o *option.Options) {
		o.References = append(o.References, &pb.Reference{Name: name, Value: value})
	})
}
