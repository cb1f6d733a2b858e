package protocol

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// GeneratedPrefix starts every ID that a guard made up.
const GeneratedPrefix = "generated-"

// ErrNoID is the cause of a [NameError] for a request that gives no ID at all.
var ErrNoID = errors.New("the operation ID is missing")

// NameError says why a request names no operation.
type NameError struct {
	Reason pb.Reason
	Cause  error
}

func (e *NameError) Error() string { return e.Cause.Error() }

// Unwrap returns the cause, which may be the scope hook's own error.
func (e *NameError) Unwrap() error { return e.Cause }

// Clues is all that a request and its surroundings say of which operation it is.
// Any of its functions may be nil.
type Clues struct {
	// ID and Scope are nil unless the caller gave them as options.
	ID, Scope *string
	ChildName string
	// Field reads a field of the request. It returns "" if that is not set.
	Field func(path string) (string, error)
	// Keys reads all the keys in a header of the request.
	Keys func(header string) ([]string, error)
	// Hook is the service's own idea of the scope.
	Hook func() (string, error)
	// Parent is the operation whose handler makes the request, and ParentKeys
	// the keys that came with that handler's own request.
	Parent     *pb.OperationKey
	ParentKeys []string
	// Arrived means that the request is being received.
	Arrived bool
}

// Name is the operation that a request is.
type Name struct {
	Key    *pb.OperationKey
	Source pb.IdSource
	// Inherited means that a child with an ID of its own took its parent's scope.
	Inherited bool
}

// Name names a request's operation on step a, for every transport and both sides.
// Its errors are of type [*NameError].
func (c Clues) Name(a *pb.Agreement) (Name, error) {
	id, source, err := c.id(a)
	if err = cmp.Or(err, ident.CheckID(id)); err != nil {
		return Name{}, &NameError{pb.Reason_REASON_BAD_ID, err}
	}
	name := Name{Key: &pb.OperationKey{Step: a.GetStep(), Id: id}, Source: source}
	switch derived := c.Parent != nil && id == ident.ChildID(c.Parent, a.GetStep(), c.ChildName); {
	case derived && c.Scope == nil:
		// A rerun may come by another path, where the hook answers otherwise.
		name.Key.Scope = c.Parent.GetScope()
	default:
		if name.Key.Scope, err = c.OwnScope(); err != nil {
			return Name{}, err
		}
		if name.Inherited = c.Scope == nil && name.Key.Scope == "" && c.Parent.GetScope() != ""; name.Inherited {
			name.Key.Scope = c.Parent.GetScope()
		}
	}
	return name, nil
}

// OwnScope is the scope from the option, or else the hook. Its errors are of type [*NameError].
func (c Clues) OwnScope() (scope string, err error) {
	if c.Scope != nil {
		scope = *c.Scope
	} else if c.Hook != nil {
		scope, err = c.Hook()
	}
	if err = cmp.Or(err, ident.CheckText("the scope", scope)); err != nil {
		return "", &NameError{pb.Reason_REASON_BAD_REQUEST, fmt.Errorf("no scope for the operation: %w", err)}
	}
	return scope, nil
}

// id takes the first of: an option, id_field, the request's key, the parent, and chance.
func (c Clues) id(a *pb.Agreement) (string, pb.IdSource, error) {
	if c.ID != nil {
		return *c.ID, pb.IdSource_ID_SOURCE_GIVEN, nil
	}
	key, carried, keyErr := c.Key(IDHeader(a))
	// A gRPC sender's option arrives as the key, so there the key outranks the field.
	if optional := c.Arrived && a.GetGrpc() != "" && (carried || keyErr != nil); !optional && a.GetIdField() != "" && c.Field != nil {
		if id, err := c.Field(a.GetIdField()); id != "" || err != nil {
			return id, pb.IdSource_ID_SOURCE_GIVEN, err
		}
	}
	// A handler that copies its own request's headers passes on its own key. That is not unique among its children, so it is ignored.
	copied := c.Parent != nil && (key == c.Parent.GetId() || slices.Contains(c.ParentKeys, key))
	switch {
	case c.Parent != nil && c.ChildName != "":
		return ident.ChildID(c.Parent, a.GetStep(), c.ChildName), pb.IdSource_ID_SOURCE_GIVEN, nil
	case keyErr != nil, carried && !copied:
		return key, pb.IdSource_ID_SOURCE_CARRIED, keyErr
	case c.Parent != nil:
		return ident.ChildID(c.Parent, a.GetStep(), ""), pb.IdSource_ID_SOURCE_PARENT, nil
	case a.GetGenerateId():
		return Generate(a.GetStep(), "").Key.Id, pb.IdSource_ID_SOURCE_GENERATED, nil
	}
	return "", pb.IdSource_ID_SOURCE_UNSPECIFIED, ErrNoID
}

// Key is the one key in a header of the request, if it has any.
func (c Clues) Key(header string) (key string, carried bool, err error) {
	var keys []string
	if c.Keys != nil {
		keys, err = c.Keys(header)
	}
	if err == nil && len(keys) > 1 {
		err = fmt.Errorf("the request has more than one %s", header)
	}
	if err != nil || len(keys) == 0 {
		return "", false, err
	}
	return keys[0], true, nil
}

// Generate names an operation that no other request will ever reach.
func Generate(step, scope string) Name {
	return Name{Key: &pb.OperationKey{Step: step, Scope: scope, Id: GeneratedPrefix + rand.Text()}, Source: pb.IdSource_ID_SOURCE_GENERATED}
}
