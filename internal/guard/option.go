// Package option is what a caller says about one call. It belongs to internal/client, but the
// released API has this path in the name of sdk.CallOption, and the compatibility check compares it.
package option

import (
	"google.golang.org/grpc"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Options is what a caller says about one call.
type Options struct {
	// ID and Scope are nil unless the caller gave them.
	ID, Scope *string
	// Name tells apart the calls that one handler makes on one step.
	Name       string
	References []*pb.Reference
	// OrderingKey is for an outbox, and nil unless the caller gave it.
	OrderingKey *string
}

// CallOption sets one of the Options. gRPC carries it and otherwise ignores it.
type CallOption struct {
	grpc.EmptyCallOption
	set func(*Options)
}

// NewCallOption makes a CallOption.
func NewCallOption(set func(*Options)) CallOption { return CallOption{set: set} }

// Collect applies those of opts that are CallOptions, in order.
func Collect[O grpc.CallOption](opts []O) Options {
	var options Options
	for _, opt := range opts {
		if own, ok := grpc.CallOption(opt).(CallOption); ok && own.set != nil {
			own.set(&options)
		}
	}
	return options
}
