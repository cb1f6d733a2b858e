package grpcwire

import (
	"fmt"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// IDFromField is the value of a request's field, or empty if that is not set.
func IDFromField(request proto.Message, whole string) (string, error) {
	m := request.ProtoReflect()
	for path := whole; ; {
		name, rest, nested := strings.Cut(path, ".")
		field := m.Descriptor().Fields().ByName(protoreflect.Name(name))
		if field != nil && field.Cardinality() != protoreflect.Repeated {
			if nested && field.Message() != nil {
				m, path = m.Get(field).Message(), rest
				continue
			}
			switch value := m.Get(field).Interface().(type) {
			case string, int32, int64, uint32, uint64:
				if nested {
					break
				}
				if !m.Has(field) {
					return "", nil
				}
				return fmt.Sprint(value), nil
			}
		}
		return "", fmt.Errorf("id_field is %s, but %s has no string or integer field of that name", whole, proto.MessageName(request))
	}
}
