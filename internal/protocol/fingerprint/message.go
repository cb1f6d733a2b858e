package fingerprint

import (
	"bytes"
	"cmp"
	"math"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// maxAnyDepth stops a request from making us decode it once for each level of nesting.
const maxAnyDepth = 8

// oneNaN stands for every NaN, because languages differ in the NaN they make. As a float it is 0x7fc00000.
const oneNaN = 0x7ff8000000000000

// GRPC is a gRPC request.
type GRPC struct {
	Method  string
	Header  Header
	Message proto.Message
}

// Digest hashes the request as step a compares it.
func (r GRPC) Digest(a *pb.Agreement) Digest {
	headers, ignore := r.Header.matched(a), a.GetIgnoreFields()
	hash := func(out *output) []byte {
		return sum(append([]string{"grpc", r.Method, string(out.bytes())}, headers...)...)
	}
	m := r.Message.ProtoReflect()
	out := encoder{ignore: ignore}.write(m)
	digest := Digest{Sum: hash(out)}
	if out.rewritten {
		digest.Canonical = hash(encoder{ignore: ignore, style: verbatim}.write(m))
	}
	if len(ignore) > 0 {
		digest.Whole = hash(encoder{}.write(m))
	}
	return digest
}

// Wire marshals m in the order in which it is hashed. A receiver cannot sort what
// its schema lacks, such as a new map, so a sender has to.
func Wire(m proto.Message) []byte { return encoder{style: forSending}.write(m.ProtoReflect()).bytes() }

// style is how far an encoder departs from what it was given.
type style int

const (
	// normalized writes one NaN for all, and rewrites what each Any holds.
	normalized style = iota
	// verbatim changes no value, just as a replica that lacks the field would not.
	verbatim
	// forSending is verbatim, but leaves unknown fields last, as the last member of a oneof on the wire wins.
	forSending
)

// encoder writes the wire format with nothing left to the library's choice:
// fields by number with the unknown ones among them, maps by key, and each
// known Any written the same way. A replica that lacks a new field therefore
// agrees with one that has it.
type encoder struct {
	*output
	open     *openFields
	ignore   []string
	style    style
	anyDepth int
}

func (e encoder) write(m protoreflect.Message) *output {
	e.output = &output{data: make([]byte, 0, proto.Size(m.Interface()))}
	e.open = &openFields{fields: make([]field, 0, 8)}
	e.open.add = func(desc protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		e.open.fields = append(e.open.fields, field{desc, value})
		return true
	}
	e.message(m)
	return e.output
}

type field struct {
	desc  protoreflect.FieldDescriptor
	value protoreflect.Value
}

// openFields is a stack of the fields of the messages that are being written. It is
// shared, as a request may hold a message for every two of its bytes.
type openFields struct {
	fields []field
	add    func(protoreflect.FieldDescriptor, protoreflect.Value) bool
}

func (e encoder) message(m protoreflect.Message) {
	outer := len(e.open.fields)
	m.Range(e.open.add)
	fields := e.open.fields[outer:]
	slices.SortFunc(fields, func(a, b field) int { return cmp.Compare(a.desc.Number(), b.desc.Number()) })
	raw := m.GetUnknown()
	unknown := e.sortUnknown(raw)
	writeUnknown := func(before int64) {
		for ; len(unknown) > 0 && int64(unknown[0].number) < before; unknown = unknown[1:] {
			e.data = append(e.data, raw[unknown[0].start:unknown[0].end]...)
		}
	}
	for _, f := range fields {
		switch writeUnknown(int64(f.desc.Number())); {
		case !f.desc.IsExtension() && slices.Contains(e.ignore, string(f.desc.Name())):
		case f.desc.FullName() == "google.protobuf.Any.value" && e.style == normalized:
			e.anyValue(m, f)
		case f.desc.IsMap():
			e.below(f.desc).entries(f.desc, f.value.Map())
		case f.desc.IsList():
			e.below(f.desc).list(f.desc, f.value.List())
		default:
			e.below(f.desc).single(f.desc, f.value)
		}
	}
	writeUnknown(math.MaxInt64)
	e.open.fields = e.open.fields[:outer]
}

// unknownField is a place among a message's unknown bytes.
type unknownField struct {
	number     protowire.Number
	start, end int32
}

func (e encoder) sortUnknown(raw []byte) []unknownField {
	if len(raw) == 0 {
		return nil
	}
	each := func(see func(unknownField)) {
		for at := 0; at < len(raw); {
			number, _, n := protowire.ConsumeField(raw[at:])
			if n < 0 || e.style == forSending {
				number, n = protowire.MaxValidNumber, len(raw)-at
			}
			see(unknownField{number, int32(at), int32(at + n)})
			at += n
		}
	}
	count := 0
	each(func(unknownField) { count++ })
	fields := make([]unknownField, 0, count)
	each(func(f unknownField) { fields = append(fields, f) })
	slices.SortFunc(fields, func(a, b unknownField) int {
		return cmp.Or(cmp.Compare(a.number, b.number), cmp.Compare(a.start, b.start))
	})
	return fields
}

// below is the encoder for what lies inside a field.
func (e encoder) below(desc protoreflect.FieldDescriptor) encoder {
	if e.ignore = below(e.ignore, string(desc.Name())); desc.IsExtension() {
		e.ignore = nil
	}
	return e
}

// anyValue rewrites what an Any holds. One that cannot be read stays as it is,
// which errs toward a conflict.
func (e encoder) anyValue(holder protoreflect.Message, f field) {
	data := f.value.Bytes()
	url := holder.Get(holder.Descriptor().Fields().ByNumber(1)).String()
	if kind, err := protoregistry.GlobalTypes.FindMessageByURL(url); err == nil && e.anyDepth < maxAnyDepth {
		if inner := kind.New(); Decodes(data, inner.Interface()) {
			data = encoder{anyDepth: e.anyDepth + 1}.write(inner).bytes()
			e.rewritten = e.rewritten || !bytes.Equal(data, f.value.Bytes())
		}
	}
	if len(data) > 0 {
		e.single(f.desc, protoreflect.ValueOfBytes(data))
	}
}

// Decodes reports whether data could be read into m. For a dynamic type, the
// library panics on a map entry that repeats its key with the wrong wire type.
func Decodes(data []byte, m proto.Message) (ok bool) {
	defer func() { _ = recover() }()
	return proto.Unmarshal(data, m) == nil
}

func (e encoder) entries(desc protoreflect.FieldDescriptor, m protoreflect.Map) {
	keys := make([]protoreflect.MapKey, 0, m.Len())
	m.Range(func(key protoreflect.MapKey, _ protoreflect.Value) bool {
		keys = append(keys, key)
		return true
	})
	kind := desc.MapKey().Kind()
	slices.SortFunc(keys, func(a, b protoreflect.MapKey) int { return compareKeys(kind, a, b) })
	for _, key := range keys {
		e.delimited(desc.Number(), func() {
			e.single(desc.MapKey(), key.Value())
			e.single(desc.MapValue(), m.Get(key))
		})
	}
}

func compareKeys(kind protoreflect.Kind, a, b protoreflect.MapKey) int {
	switch kind {
	case protoreflect.StringKind:
		return cmp.Compare(a.String(), b.String())
	case protoreflect.BoolKind:
		return cmp.Compare(protowire.EncodeBool(a.Bool()), protowire.EncodeBool(b.Bool()))
	case protoreflect.Uint32Kind, protoreflect.Uint64Kind, protoreflect.Fixed32Kind, protoreflect.Fixed64Kind:
		return cmp.Compare(a.Uint(), b.Uint())
	default:
		return cmp.Compare(a.Int(), b.Int())
	}
}

func (e encoder) list(desc protoreflect.FieldDescriptor, list protoreflect.List) {
	if desc.IsPacked() {
		e.delimited(desc.Number(), func() {
			for i := range list.Len() {
				e.number(desc.Kind(), list.Get(i))
			}
		})
		return
	}
	for i := range list.Len() {
		e.single(desc, list.Get(i))
	}
}

func (e encoder) single(desc protoreflect.FieldDescriptor, v protoreflect.Value) {
	switch number, kind := desc.Number(), desc.Kind(); kind {
	case protoreflect.StringKind:
		e.tag(number, protowire.BytesType)
		e.data = protowire.AppendString(e.data, v.String())
	case protoreflect.BytesKind:
		e.tag(number, protowire.BytesType)
		e.data = protowire.AppendBytes(e.data, v.Bytes())
	case protoreflect.MessageKind:
		e.delimited(number, func() { e.message(v.Message()) })
	case protoreflect.GroupKind:
		e.tag(number, protowire.StartGroupType)
		e.message(v.Message())
		e.tag(number, protowire.EndGroupType)
	default:
		e.tag(number, numberType(kind))
		e.number(kind, v)
	}
}

func numberType(kind protoreflect.Kind) protowire.Type {
	switch kind {
	case protoreflect.Fixed32Kind, protoreflect.Sfixed32Kind, protoreflect.FloatKind:
		return protowire.Fixed32Type
	case protoreflect.Fixed64Kind, protoreflect.Sfixed64Kind, protoreflect.DoubleKind:
		return protowire.Fixed64Type
	default:
		return protowire.VarintType
	}
}

func (e encoder) number(kind protoreflect.Kind, v protoreflect.Value) {
	if (kind == protoreflect.FloatKind || kind == protoreflect.DoubleKind) && math.IsNaN(v.Float()) && e.style == normalized {
		e.rewritten = e.rewritten || math.Float64bits(v.Float()) != oneNaN
		v = protoreflect.ValueOfFloat64(math.Float64frombits(oneNaN))
	}
	e.data = appendNumber(e.data, kind, v)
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
