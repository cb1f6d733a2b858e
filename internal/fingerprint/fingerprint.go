// Package fingerprint hashes requests so that every build, in any language,
// gets the same digest for the same request.
package fingerprint

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/retryledger/retryledger/internal/ident"
)

// Scheme names the algorithms of this package in an agreement.
const Scheme = "v1"

// maxAnyDepth stops a request from making us decode it once for each level of nesting.
const maxAnyDepth = 8

// Digest is a request's hash before any key is applied.
type Digest struct {
	Sum []byte
	// Whole also covers the ignored fields. It is nil if none are ignored.
	Whole []byte
}

// Parts hashes a request that is a list of byte strings.
func Parts(parts ...string) Digest {
	sum := ident.Sum(parts...)
	return Digest{Sum: sum[:]}
}

// Message hashes a gRPC request, leaving out the fields at the dotted paths in ignore.
func Message(method string, m proto.Message, ignore []string) Digest {
	digest := Parts("grpc", method, string(encoder{ignore: ignore}.message(nil, m.ProtoReflect())))
	if len(ignore) > 0 {
		digest.Whole = Message(method, m, nil).Sum
	}
	return digest
}

// encoder writes the wire format with nothing left to the library's choice:
// fields by number with the unknown ones among them, maps by key, and each
// known Any written the same way. A replica that lacks a new field therefore
// agrees with one that has it.
type encoder struct {
	ignore   []string
	anyDepth int
}

type field struct {
	number protowire.Number
	desc   protoreflect.FieldDescriptor
	value  protoreflect.Value
	// raw is an unknown field, with its tag.
	raw []byte
}

func (e encoder) message(b []byte, m protoreflect.Message) []byte {
	fields := make([]field, 0, 8)
	m.Range(func(desc protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		if !slices.Contains(e.ignore, string(desc.Name())) {
			fields = append(fields, field{number: desc.Number(), desc: desc, value: value})
		}
		return true
	})
	for raw := m.GetUnknown(); len(raw) > 0; {
		number, _, n := protowire.ConsumeField(raw)
		if n < 0 {
			number, n = protowire.MaxValidNumber, len(raw)
		}
		fields, raw = append(fields, field{number: number, raw: raw[:n]}), raw[n:]
	}
	slices.SortStableFunc(fields, func(a, b field) int { return cmp.Compare(a.number, b.number) })

	for _, f := range fields {
		switch {
		case f.desc == nil:
			b = append(b, f.raw...)
		case f.desc.FullName() == "google.protobuf.Any.value":
			b = e.anyValue(b, m, f)
		case f.desc.IsMap():
			b = e.below(f.desc).entries(b, f.desc, f.value.Map())
		case f.desc.IsList():
			b = e.below(f.desc).list(b, f.desc, f.value.List())
		default:
			b = e.below(f.desc).single(b, f.desc, f.value)
		}
	}
	return b
}

// below is the encoder for what lies inside a field.
func (e encoder) below(desc protoreflect.FieldDescriptor) encoder {
	inner := encoder{anyDepth: e.anyDepth}
	for _, path := range e.ignore {
		if rest, ok := strings.CutPrefix(path, string(desc.Name())+"."); ok {
			inner.ignore = append(inner.ignore, rest)
		}
	}
	return inner
}

// anyValue rewrites what an Any holds. One that cannot be read stays as it is,
// which errs toward a conflict.
func (e encoder) anyValue(b []byte, holder protoreflect.Message, f field) []byte {
	data := f.value.Bytes()
	url := holder.Get(holder.Descriptor().Fields().ByNumber(1)).String()
	if kind, err := protoregistry.GlobalTypes.FindMessageByURL(url); err == nil && e.anyDepth < maxAnyDepth {
		if inner := kind.New(); proto.Unmarshal(data, inner.Interface()) == nil {
			data = encoder{anyDepth: e.anyDepth + 1}.message(nil, inner)
		}
	}
	return appendBytes(b, f.number, data)
}

func (e encoder) entries(b []byte, desc protoreflect.FieldDescriptor, m protoreflect.Map) []byte {
	keys := make([]protoreflect.MapKey, 0, m.Len())
	m.Range(func(key protoreflect.MapKey, _ protoreflect.Value) bool {
		keys = append(keys, key)
		return true
	})
	slices.SortFunc(keys, compareKeys)
	for _, key := range keys {
		entry := e.single(nil, desc.MapKey(), key.Value())
		b = appendBytes(b, desc.Number(), e.single(entry, desc.MapValue(), m.Get(key)))
	}
	return b
}

func compareKeys(a, b protoreflect.MapKey) int {
	switch a.Interface().(type) {
	case int32, int64:
		return cmp.Compare(a.Int(), b.Int())
	case uint32, uint64:
		return cmp.Compare(a.Uint(), b.Uint())
	default: // "false" sorts before "true".
		return cmp.Compare(a.String(), b.String())
	}
}

func (e encoder) list(b []byte, desc protoreflect.FieldDescriptor, list protoreflect.List) []byte {
	if desc.IsPacked() {
		var packed []byte
		for i := range list.Len() {
			packed = appendNumber(packed, desc.Kind(), list.Get(i))
		}
		return appendBytes(b, desc.Number(), packed)
	}
	for i := range list.Len() {
		b = e.single(b, desc, list.Get(i))
	}
	return b
}

func (e encoder) single(b []byte, desc protoreflect.FieldDescriptor, v protoreflect.Value) []byte {
	number, wire := desc.Number(), protowire.VarintType
	switch desc.Kind() {
	case protoreflect.StringKind:
		return protowire.AppendString(protowire.AppendTag(b, number, protowire.BytesType), v.String())
	case protoreflect.BytesKind:
		return appendBytes(b, number, v.Bytes())
	case protoreflect.MessageKind:
		return appendBytes(b, number, e.message(nil, v.Message()))
	case protoreflect.GroupKind:
		b = e.message(protowire.AppendTag(b, number, protowire.StartGroupType), v.Message())
		return protowire.AppendTag(b, number, protowire.EndGroupType)
	case protoreflect.Fixed32Kind, protoreflect.Sfixed32Kind, protoreflect.FloatKind:
		wire = protowire.Fixed32Type
	case protoreflect.Fixed64Kind, protoreflect.Sfixed64Kind, protoreflect.DoubleKind:
		wire = protowire.Fixed64Type
	}
	return appendNumber(protowire.AppendTag(b, number, wire), desc.Kind(), v)
}

func appendBytes(b []byte, number protowire.Number, data []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(b, number, protowire.BytesType), data)
}

func appendNumber(b []byte, kind protoreflect.Kind, v protoreflect.Value) []byte {
	switch kind {
	case protoreflect.BoolKind:
		return protowire.AppendVarint(b, protowire.EncodeBool(v.Bool()))
	case protoreflect.EnumKind:
		return protowire.AppendVarint(b, uint64(v.Enum()))
	case protoreflect.Int32Kind, protoreflect.Int64Kind:
		return protowire.AppendVarint(b, uint64(v.Int()))
	case protoreflect.Sint32Kind, protoreflect.Sint64Kind:
		return protowire.AppendVarint(b, protowire.EncodeZigZag(v.Int()))
	case protoreflect.Fixed32Kind:
		return protowire.AppendFixed32(b, uint32(v.Uint()))
	case protoreflect.Sfixed32Kind:
		return protowire.AppendFixed32(b, uint32(v.Int()))
	case protoreflect.FloatKind:
		return protowire.AppendFixed32(b, math.Float32bits(float32(v.Float())))
	case protoreflect.Fixed64Kind:
		return protowire.AppendFixed64(b, v.Uint())
	case protoreflect.Sfixed64Kind:
		return protowire.AppendFixed64(b, uint64(v.Int()))
	case protoreflect.DoubleKind:
		return protowire.AppendFixed64(b, math.Float64bits(v.Float()))
	default:
		return protowire.AppendVarint(b, v.Uint())
	}
}
