package connectguard

import (
	"fmt"

	"google.golang.org/protobuf/proto"

	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
)

// orderedCodec writes a request in the order in which it is hashed. Connect's own writes a map in a
// new order each time, and a receiver whose schema lacks that map would take each attempt for another request.
type orderedCodec struct{}

func (orderedCodec) Name() string { return "proto" }

// Marshal lets the library reject what it would, such as invalid UTF-8, and changes only the order.
func (orderedCodec) Marshal(v any) ([]byte, error) {
	m, ok := v.(proto.Message)
	if !ok {
		return nil, fmt.Errorf("%T is no protobuf message", v)
	}
	data, err := proto.Marshal(m)
	if wire := fingerprint.Wire(m); err == nil && len(wire) == len(data) {
		return wire, nil
	}
	return data, err
}

func (orderedCodec) Unmarshal(data []byte, v any) error {
	m, ok := v.(proto.Message)
	if !ok {
		return fmt.Errorf("%T is no protobuf message", v)
	}
	return proto.Unmarshal(data, m)
}

// MarshalStable and IsBinary let Connect put a request in the URL of a GET.
func (c orderedCodec) MarshalStable(v any) ([]byte, error) { return c.Marshal(v) }
func (orderedCodec) IsBinary() bool                        { return true }
