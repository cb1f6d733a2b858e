package schema

import (
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
)

const (
	// ValueSize is about what a decoded value takes in memory, apart from its own bytes.
	ValueSize = 56
	// messageValues is what a nested message or a map's entry counts as.
	messageValues = 10
)

// Values counts what decoding data would make. Two bytes can stand for a message, so its size says little of that.
func Values(m protoreflect.MessageDescriptor, data []byte) int64 {
	return values(m, data, protowire.DefaultRecursionLimit)
}

// values stops where the decoder would fail.
func values(m protoreflect.MessageDescriptor, data []byte, depth int) (count int64) {
	var url, packed []byte
	for len(data) > 0 && depth > 0 {
		number, wire, size := protowire.ConsumeField(data)
		if size < 0 {
			break
		}
		_, _, tag := protowire.ConsumeTag(data)
		field, content := m.Fields().ByNumber(number), data[tag:size]
		if data = data[size:]; wire == protowire.BytesType {
			content, _ = protowire.ConsumeBytes(content)
		}
		switch {
		case field == nil:
		case field.Message() != nil:
			count += messageValues + values(field.Message(), content, depth-1)
		case field.FullName() == "google.protobuf.Any.type_url":
			url = content
		case field.FullName() == "google.protobuf.Any.value":
			packed = content
		case wire == protowire.BytesType && field.IsList():
			count += elements(field.Kind(), content)
		default:
			count++
		}
	}
	if packed != nil {
		// The fingerprint decodes what an Any holds, if it knows the type.
		if kind, err := protoregistry.GlobalTypes.FindMessageByURL(string(url)); err == nil {
			count += values(kind.Descriptor(), packed, depth-1)
		}
	}
	return count
}

// elements counts the values of a list in one field of the wire format.
func elements(kind protoreflect.Kind, content []byte) (count int64) {
	switch kind {
	case protoreflect.StringKind, protoreflect.BytesKind:
		return 1
	case protoreflect.FloatKind, protoreflect.Fixed32Kind, protoreflect.Sfixed32Kind:
		return int64(len(content) / 4)
	case protoreflect.DoubleKind, protoreflect.Fixed64Kind, protoreflect.Sfixed64Kind:
		return int64(len(content) / 8)
	}
	for _, b := range content {
		if b < 0x80 { // The last byte of a varint.
			count++
		}
	}
	return count
}

// Opaque is a message with m's name and no required field, so any bytes can be its unknown fields.
func Opaque(m protoreflect.MessageDescriptor) (*dynamicpb.Message, error) {
	if m.RequiredNumbers().Len() == 0 {
		return dynamicpb.NewMessage(m), nil
	}
	file, err := protodesc.NewFile(&descriptorpb.FileDescriptorProto{
		Name: new("opaque.proto"), Package: new(string(m.FullName().Parent())),
		MessageType: []*descriptorpb.DescriptorProto{{Name: new(string(m.Name()))}},
	}, nil)
	if err != nil {
		return nil, err
	}
	return dynamicpb.NewMessage(file.Messages().Get(0)), nil
}
